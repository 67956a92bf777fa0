//! Reads a column of numbers, in any locale's marks and with Grafana's units.

use super::{
    cell::{self, Cell, Column, Conflicts, CsvError, quoted},
    options::DecimalMark,
};

const GAPS: [&str; 11] =
    ["", "-", "–", "—", "null", "nan", "na", "n/a", "#n/a", "none", "undefined"];

/// An exabyte. Sums and squares of such values are still finite.
const VALUE_MAX: f64 = 1e18;

const BYTES: &str = "B";

const CONFLICTS: Conflicts = Conflicts {
    with_option: "is no number with the mark that --decimal gives",
    with_line: |line| format!("has another decimal mark than line {line}; use one for all"),
};

pub(super) fn is_gap(text: &str) -> bool {
    GAPS.iter().any(|gap| gap.eq_ignore_ascii_case(text))
}

pub(super) fn is_number(text: &str) -> bool {
    readings(split(text).0) != [None; 2]
}

pub(super) fn is_bytes(column: &Column<'_>) -> bool {
    column.cells.iter().any(|cell| unit_of(cell) == BYTES) || byte_scale(column).is_some()
}

pub(super) fn read(
    column: &Column<'_>,
    mark: Option<DecimalMark>,
    delimiter: u8,
) -> Result<Vec<f64>, CsvError> {
    let cells = &column.cells;
    // A unit on a few values only is a slip of the finger.
    let has_unit = |cell: &Cell<'_>| !unit_of(cell).is_empty();
    let are_bare = 2 * cells.iter().filter(|cell| has_unit(cell)).count() < cells.len();
    if let Some(cell) = cells.iter().find(|it| !is_number(it.text) || (are_bare && has_unit(it))) {
        return Err(cell.error("is no number; correct it, or leave the cell empty"));
    }
    let readings: Vec<_> = cells.iter().map(|cell| readings(split(cell.text).0)).collect();
    let way = cell::settle(cells, &readings, mark.map(|it| it as usize), &CONFLICTS)?;
    let mut values = Vec::new();
    let mut first_unit = None;
    let bare_scale = byte_scale(column).unwrap_or(1.0);
    for (cell, reading) in cells.iter().zip(readings) {
        // Those who write decimal commas do not part their fields with commas.
        let is_plain = delimiter == b',' && !cell.text.contains(',');
        if way.is_none() && reading[0] != reading[1] && !is_plain {
            return Err(
                cell.error("can be read in two ways; give --decimal point or --decimal comma")
            );
        }
        let (scale, unit) = match split(cell.text).1 {
            "" => (bare_scale, ""),
            suffix => unit(suffix),
        };
        if !unit.is_empty() && *first_unit.get_or_insert(unit) != unit {
            let earlier = quoted(first_unit.unwrap_or(unit));
            return Err(cell.error(format!("is not in {earlier}; export plain numbers")));
        }
        let value = reading[way.unwrap_or(0)].unwrap_or(f64::NAN) * scale;
        if !(0.0..=VALUE_MAX).contains(&value) {
            return Err(cell.error("is not from 0 to 1e18; correct it, or leave the cell empty"));
        }
        values.push(value.abs());
    }
    Ok(values)
}

/// The number, and what follows it.
fn split(text: &str) -> (&str, &str) {
    let text = text.trim_matches(['"', '\'']);
    let (number, rest) =
        text.split_at(text.rfind(|c: char| c.is_ascii_digit()).map_or(0, |at| at + 1));
    (number, rest.trim())
}

/// With a decimal point, and with a decimal comma.
fn readings(text: &str) -> [Option<f64>; 2] {
    [('.', ','), (',', '.')].map(|(decimal, grouping)| {
        let (whole, fraction) = text.split_once(decimal).unwrap_or((text, ""));
        let parts_groups = |c: char| c == grouping || c.is_whitespace() || "'’".contains(c);
        let groups: Vec<_> = whole.split(parts_groups).collect();
        if let [first, middle @ .., last] = &groups[..] {
            let first = first.trim_start_matches(['+', '-']);
            // India has groups of two.
            let are_whole = last.len() == 3 && middle.iter().all(|it| (2..=3).contains(&it.len()));
            if !are_whole || !(1..=3).contains(&first.len()) || first.starts_with('0') {
                return None;
            }
        }
        let point = if fraction.is_empty() { "" } else { "." };
        format!("{}{point}{fraction}", groups.concat()).parse().ok()
    })
}

fn unit_of<'a>(cell: &Cell<'a>) -> &'a str {
    let (_, suffix) = split(cell.text);
    let (_, unit) = unit(suffix);
    unit
}

/// The factor that a suffix begins with, and the unit that is left: `K req/s`, `MiB`.
fn unit(suffix: &str) -> (f64, &str) {
    let (word, rest) = suffix.split_once(char::is_whitespace).unwrap_or((suffix, ""));
    match (word, bytes(word)) {
        (_, Some(scale)) => (scale, BYTES),
        ("k" | "K", _) => (1e3, rest.trim()),
        ("M" | "Mil", _) => (1e6, rest.trim()),
        ("G" | "Bil", _) => (1e9, rest.trim()),
        ("T" | "Tri", _) => (1e12, rest.trim()),
        ("%", _) => (0.01, suffix),
        _ => (1.0, suffix),
    }
}

fn bytes(word: &str) -> Option<f64> {
    let prefix = word.strip_suffix(BYTES)?;
    let (prefix, base) = prefix.strip_suffix('i').map_or((prefix, 1000.0), |it| (it, 1024.0));
    let power =
        ["", "K", "M", "G", "T", "P"].iter().position(|it| it.eq_ignore_ascii_case(prefix))?;
    Some(f64::powi(base, power as i32))
}

/// From a heading such as `memory (MiB)`.
fn byte_scale(column: &Column<'_>) -> Option<f64> {
    let words = column.name.split(|c: char| !c.is_alphanumeric());
    words.filter(|word| *word != BYTES).find_map(bytes)
}
