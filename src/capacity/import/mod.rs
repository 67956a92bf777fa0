//! Reads a history from CSV, as spreadsheets and Grafana export it.
//!
//! What one value leaves open, the rest of its column settles. What the whole column leaves open
//! is an error that names an option.

mod numbers;
mod sheet;
#[cfg(test)]
mod tests;
mod times;

use std::{collections::BTreeMap, fmt};

use self::sheet::{Cell, Column, Sheet};
use super::{
    History,
    forecast::stats::median,
    history::{DAY, HOUR, Sample, date},
    measure::{self, LOAD, MEASURES_MAX, MEMORY},
};

/// The steps that divide a day.
const STEP_HOURS: [i64; 8] = [1, 2, 3, 4, 6, 8, 12, 24];

/// A longer gap is taken for a slip in a year, which would push the real history out.
const GAP_DAYS_MAX: i64 = 300;

const NO_VALUES: &str = "the file has times, but no values beside them";

/// What a file does not say of itself. The default serves most files.
#[derive(Debug, Clone, Default)]
#[must_use]
pub(crate) struct CsvOptions {
    time: Option<String>,
    /// Measures, each with a column.
    columns: Vec<(String, String)>,
    dates: Option<DateOrder>,
    decimal: Option<DecimalMark>,
}

/// How to read `01/02/2024`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum DateOrder {
    /// The first of February.
    DayFirst,
    /// The second of January.
    MonthFirst,
}

/// What comes before a number's fraction. The other mark groups thousands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum DecimalMark {
    /// As in `1,234.5`.
    Point,
    /// As in `1.234,5`.
    Comma,
}

/// Why a file was not read. It names the line, the value and the fix, as the command's option.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}{problem}", .line.map_or(String::new(), |line| format!("line {line}: ")))]
pub(crate) struct CsvError {
    line: Option<u64>,
    problem: String,
}

impl CsvOptions {
    /// The column with the times, by its heading or its number from 1.
    pub(crate) fn time(mut self, column: &str) -> Self {
        self.time = Some(column.to_owned());
        self
    }

    /// Reads a column, by its heading or its number from 1, as a [measure](super). Columns of one
    /// measure are added up. Once any is given, the others are left out.
    pub(crate) fn column(mut self, measure: &str, column: &str) -> Self {
        self.columns.push((measure.to_owned(), column.to_owned()));
        self
    }

    /// For dates that can be read both ways.
    pub(crate) fn dates(mut self, order: DateOrder) -> Self {
        self.dates = Some(order);
        self
    }

    /// For numbers that can be read both ways.
    pub(crate) fn decimal(mut self, mark: DecimalMark) -> Self {
        self.decimal = Some(mark);
        self
    }
}

impl CsvError {
    fn new(problem: impl Into<String>) -> Self {
        Self { line: None, problem: problem.into() }
    }

    /// `problem` follows the value.
    fn at(cell: &Cell<'_>, problem: impl fmt::Display) -> Self {
        Self { line: Some(cell.line), problem: format!("{} {problem}", quoted(cell.text)) }
    }
}

impl History {
    /// Reads one column of times and one or more of values. A column headed by a
    /// [measure's](super) name is that measure, and a file's only column is `load`.
    ///
    /// # Errors
    /// If a value cannot be read, or can be read in two ways.
    pub(crate) fn from_csv(bytes: &[u8], options: &CsvOptions) -> Result<Self, CsvError> {
        let (text, _, is_garbled) = encoding_rs::UTF_8.decode(bytes);
        // Another encoding does no harm as long as only titles and unused headings show it.
        Self::from_text(&text, options).map_err(|mut error| {
            if is_garbled {
                error.problem += "; the file is not UTF-8 text, so first save it as \"CSV UTF-8\"";
            }
            error
        })
    }

    fn from_text(text: &str, options: &CsvOptions) -> Result<Self, CsvError> {
        let mut notes = Vec::new();
        let sheet = Sheet::read(text, options.time.as_deref(), &mut notes)?;
        let time_cells = sheet.times();
        let times = times::read(&time_cells, options.dates)?;
        let step = step(&time_cells, &times)?;
        let columns = sheet.columns(&times);
        let mut sources = Vec::new();
        for (measure, column) in choose(&columns, options, &mut notes)? {
            let values = numbers::read(column, options.decimal, sheet.delimiter)?;
            let rows = column.cells.iter().zip(values);
            let rows = rows.map(|(cell, value)| (cell, times[cell.row], value));
            sources.push((measure, samples(rows, &mut notes)?));
        }
        if sources.iter().all(|(_, samples)| samples.is_empty()) {
            return Err(CsvError::new(NO_VALUES));
        }
        Ok(Self::new(step, &sources, notes))
    }
}

/// The shortest step that is no shorter than the usual distance of two rows.
fn step(cells: &[Cell<'_>], times: &[i64]) -> Result<i64, CsvError> {
    let mut order: Vec<_> = times.iter().copied().zip(cells).collect();
    order.sort_by_key(|(time, _)| *time);
    order.dedup_by_key(|(time, _)| *time);
    let distances = || order.windows(2).map(|two| two[1].0 - two[0].0);
    if let Some(at) = distances().position(|distance| distance > GAP_DAYS_MAX * DAY) {
        // The side with fewer rows is the odd one.
        let (odd, usual) = if 2 * (at + 1) < order.len() { (at, at + 1) } else { (at + 1, at) };
        let next = date(order[usual].0 * 1000);
        let problem = format!("is over {GAP_DAYS_MAX} days from {next}; correct or remove it");
        return Err(CsvError::at(order[odd].1, problem));
    }
    let usual = median(distances().map(|distance| distance as f64));
    let fits = |step: &i64| usual.is_nan() || *step as f64 >= 0.95 * usual;
    STEP_HOURS.map(|hours| hours * HOUR).into_iter().find(fits).ok_or_else(|| {
        let days = usual / DAY as f64;
        CsvError::new(format!(
            "the rows are {days:.1} days apart; export at least one for each day"
        ))
    })
}

fn choose<'a>(
    columns: &'a [Column<'a>],
    options: &CsvOptions,
    notes: &mut Vec<String>,
) -> Result<Vec<(String, &'a Column<'a>)>, CsvError> {
    let find = |(measure, name): &(String, String)| {
        let by_number = || columns.iter().find(|it| name.parse() == Ok(it.number));
        let mut named = columns.iter().filter(|it| it.name.to_lowercase() == name.to_lowercase());
        let problem = match (named.next().or_else(by_number), named.next()) {
            (Some(column), None) => return Ok((measure.clone(), column)),
            (Some(_), Some(_)) => format!("two columns are headed {name:?}; give a number"),
            (None, _) => format!("there is no column {name:?}; there are {}", list(columns)),
        };
        Err(CsvError::new(problem))
    };
    let numeric: Vec<_> = columns.iter().filter(|column| column.is_numeric()).collect();
    let known = |column: &&'a Column<'a>| {
        let names = [column.name.to_owned(), column.name.to_lowercase()];
        names.into_iter().find(|name| measure::is_known(name)).map(|measure| (measure, *column))
    };
    let all: Vec<_> = columns.iter().collect();
    let mut chosen: Vec<_> = all.iter().filter_map(known).collect();
    // A lone column is read even if it is not numeric, so that its first bad value is named.
    let candidates = if numeric.is_empty() { &all } else { &numeric };
    if !options.columns.is_empty() {
        chosen = options.columns.iter().map(find).collect::<Result<_, _>>()?;
    } else if !chosen.is_empty() {
        let others = numeric.iter().filter(|column| known(column).is_none());
        notes.extend(others.map(|it| format!("the column {} is left out", quoted(it.name))));
    } else if let [only] = candidates[..] {
        chosen.push((if numbers::is_bytes(only) { MEMORY } else { LOAD }.to_owned(), only));
    } else if candidates.is_empty() {
        return Err(CsvError::new(NO_VALUES));
    } else {
        return Err(CsvError::new(format!(
            "there are several columns of values: {}; choose with --load COLUMN, which can be \
             repeated to add columns up, and --memory COLUMN",
            list(candidates.iter().copied())
        )));
    }
    let mut measures: Vec<_> = chosen.iter().map(|(measure, _)| measure).collect();
    measures.sort();
    measures.dedup();
    match measures.len() {
        ..=MEASURES_MAX => Ok(chosen),
        _ => Err(CsvError::new(format!("there are over {MEASURES_MAX} measures; choose fewer"))),
    }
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
            return Err(CsvError::at(cell, format!("is for the same time as line {other}; {fix}")));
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

/// A cell can be as long as the file.
fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(60).collect::<String>())
}
