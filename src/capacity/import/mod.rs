//! Reads a history from CSV, as spreadsheets and Grafana export it.
//!
//! What one value leaves open, the rest of its column settles. What the whole column leaves open
//! is an error that names an option.

mod cell;
mod numbers;
mod options;
mod table;
#[cfg(test)]
mod tests;
mod times;

use std::collections::BTreeMap;

pub(crate) use self::options::CsvOptions;
use self::{
    cell::{Cell, Column, CsvError, NO_VALUES, quoted},
    table::{Table, is_numeric},
};
use super::{
    History,
    history::{DAY, HOUR, Sample, date},
    measure::{self, LOAD, MEASURES_MAX, MEMORY},
    stats::median,
};
use crate::codec::text::{self, NotText};

/// The steps that divide a day.
const STEP_HOURS: [i64; 8] = [1, 2, 3, 4, 6, 8, 12, 24];

/// A longer gap is taken for a slip in a year, which would push the real history out.
const GAP_DAYS_MAX: i64 = 300;

impl History {
    /// Reads one column of times and one or more of values. A column headed by a
    /// [measure's](super) name is that measure, and a file's only column is `load`.
    ///
    /// # Errors
    /// If a value cannot be read, or can be read in two ways.
    pub(crate) fn from_csv(bytes: &[u8], options: &CsvOptions) -> Result<Self, CsvError> {
        let text = text::decode(bytes).map_err(|NotText { line, cause }| {
            CsvError(format!("line {line}: {cause}; save it as \"CSV UTF-8\""))
        })?;
        let mut notes = Vec::new();
        let table = Table::read(&text, options.time.as_deref(), &mut notes)?;
        let time_cells = table.times();
        let times = times::read(&time_cells, options.dates)?;
        let step = step(&time_cells, &times)?;
        let columns = table.columns(&times);
        let mut sources = Vec::new();
        for (measure, column) in choose(&columns, options, &mut notes)? {
            let values = numbers::read(column, options.decimal, table.delimiter)?;
            let rows = column.cells.iter().zip(values);
            let rows = rows.map(|(cell, value)| (cell, times[cell.row], value));
            sources.push((measure, samples(rows, &mut notes)?));
        }
        if sources.iter().all(|(_, samples)| samples.is_empty()) {
            return Err(CsvError(NO_VALUES.into()));
        }
        Ok(Self::new(step, &sources, notes))
    }
}

/// The shortest step that is no shorter than the usual distance of two rows.
fn step(cells: &[Cell<'_>], times: &[i64]) -> Result<i64, CsvError> {
    let order = times::distinct(times);
    let distances = || order.windows(2).map(|two| two[1] - two[0]);
    if let Some(at) = distances().position(|distance| distance > GAP_DAYS_MAX * DAY) {
        // The side with fewer rows is the odd one.
        let (odd, usual) = if 2 * (at + 1) < order.len() { (at, at + 1) } else { (at + 1, at) };
        let row = times.iter().position(|&time| time == order[odd]).unwrap_or_default();
        let next = date(order[usual] * 1000);
        return Err(cells[row]
            .error(format!("is over {GAP_DAYS_MAX} days from {next}; correct or remove it")));
    }
    let usual = median(distances().map(|distance| distance as f64));
    let fits = |step: &i64| usual.is_nan() || *step as f64 >= 0.95 * usual;
    STEP_HOURS.map(|hours| hours * HOUR).into_iter().find(fits).ok_or_else(|| {
        let days = usual / DAY as f64;
        CsvError(format!("the rows are {days:.1} days apart; export at least one for each day"))
    })
}

/// The columns to read, each with its measure.
fn choose<'a>(
    columns: &'a [Column<'a>],
    options: &CsvOptions,
    notes: &mut Vec<String>,
) -> Result<Vec<(String, &'a Column<'a>)>, CsvError> {
    let find = |measure: &str, name: &String| {
        let by_number = || columns.iter().find(|it| name.parse() == Ok(it.number));
        let mut named = columns.iter().filter(|it| it.name.to_lowercase() == name.to_lowercase());
        let problem = match (named.next().or_else(by_number), named.next()) {
            (Some(column), None) => return Ok((measure.to_owned(), column)),
            (Some(_), Some(_)) => format!("two columns are headed {name:?}; give a number"),
            (None, _) => format!("there is no column {name:?}; there are {}", list(columns)),
        };
        Err(CsvError(problem))
    };
    let numeric: Vec<_> = columns.iter().filter(|column| is_numeric(column)).collect();
    let known = |column: &&'a Column<'a>| {
        let names = [column.name.to_owned(), column.name.to_lowercase()];
        names.into_iter().find(|name| measure::is_known(name)).map(|measure| (measure, *column))
    };
    let all: Vec<_> = columns.iter().collect();
    let mut chosen: Vec<_> = all.iter().filter_map(known).collect();
    // A lone column is read even if it is not numeric, so that its first bad value is named.
    let candidates = if numeric.is_empty() { &all } else { &numeric };
    if !options.load.is_empty() || !options.memory.is_empty() {
        let load = options.load.iter().map(|name| find(LOAD, name));
        let memory = options.memory.iter().map(|name| find(MEMORY, name));
        chosen = load.chain(memory).collect::<Result<_, _>>()?;
    } else if !chosen.is_empty() {
        let others = numeric.iter().filter(|column| known(column).is_none());
        notes.extend(others.map(|it| format!("the column {} is left out", quoted(it.name))));
    } else if let [only] = candidates[..] {
        chosen.push((if numbers::is_bytes(only) { MEMORY } else { LOAD }.to_owned(), only));
    } else if candidates.is_empty() {
        return Err(CsvError(NO_VALUES.into()));
    } else {
        return Err(CsvError(format!(
            "there are several columns of values: {}; choose with --load COLUMN, which can be \
             repeated to add columns up, and --memory COLUMN",
            list(candidates.iter().copied())
        )));
    }
    let is_first = |at: &usize| chosen[..*at].iter().all(|(measure, _)| *measure != chosen[*at].0);
    if (0..chosen.len()).filter(is_first).nth(MEASURES_MAX).is_some() {
        return Err(CsvError(format!("there are over {MEASURES_MAX} measures; choose fewer")));
    }
    Ok(chosen)
}

/// A time may come twice with one value, as where two exports overlap. With two values it may do so
/// only seldom, as where the clocks go back: more would be series that the file does not tell apart.
fn samples<'a>(
    rows: impl Iterator<Item = (&'a Cell<'a>, i64, f64)>,
    notes: &mut Vec<String>,
) -> Result<Vec<Sample>, CsvError> {
    let mut seen = BTreeMap::new();
    let mut samples = Vec::new();
    let mut clashes = Vec::new();
    for (cell, time, value) in rows {
        match seen.insert(time, (cell.line, value)) {
            Some((_, earlier)) if earlier == value => continue,
            Some((line, _)) => clashes.push((cell, line)),
            None => {}
        }
        samples.push((time, value));
    }
    if let Some((cell, other)) = clashes.first() {
        if clashes.len() > (samples.len() / 100).max(2) {
            let fix = "export one series, or give each a column, and times to the second";
            return Err(cell.error(format!("is for the same time as line {other}; {fix}")));
        }
        let lines = format!("as on lines {other} and {}", cell.line);
        notes.push(format!("values for one time, {lines}, are averaged"));
    }
    Ok(samples)
}

fn list<'a>(columns: impl IntoIterator<Item = &'a Column<'a>>) -> String {
    let named =
        columns.into_iter().take(20).map(|it| format!("{} ({})", quoted(it.name), it.number));
    named.collect::<Vec<_>>().join(", ")
}
