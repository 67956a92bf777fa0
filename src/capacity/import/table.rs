//! Finds the table in a file: its delimiter, its heading, its times and its columns.

use std::collections::BTreeMap;

use csv::{ReaderBuilder, StringRecord};

use super::{
    cell::{Cell, Column, CsvError, NO_VALUES, quoted},
    numbers, times,
};

/// The comma comes last, since it may be part of the numbers.
const DELIMITERS: [u8; 4] = *b"\t;|,";

/// The rows that show how a file is laid out.
const ROWS_SURVEYED: usize = 200;

/// A file with more is no export of a few series, and would take long to survey.
const COLUMNS_MAX: usize = 1000;

pub(super) struct Table {
    pub(super) delimiter: u8,
    heading: StringRecord,
    rows: Vec<Row>,
    /// The columns that say when: one, or one for the date and one for the time of day.
    time_columns: Vec<usize>,
}

struct Row {
    line: u64,
    fields: StringRecord,
    /// Set if it has date and time apart.
    joined: Option<String>,
}

impl Table {
    pub(super) fn read(
        text: &str,
        time: Option<&str>,
        notes: &mut Vec<String>,
    ) -> Result<Self, CsvError> {
        let timed_rows = |&delimiter: &u8| {
            let surveyed = rows(text, delimiter).take(ROWS_SURVEYED);
            surveyed.filter(|row| row.fields.len() > 1 && row.cells().any(times::is_time)).count()
        };
        let likeliest = || DELIMITERS.into_iter().rev().max_by_key(timed_rows).unwrap_or(b',');
        let delimiter = declared(text).unwrap_or_else(likeliest);
        let mut rows: Vec<_> = rows(text, delimiter).collect();
        if let Some(row) = rows.iter().find(|row| row.width() > COLUMNS_MAX) {
            return Err(row.cell(0, 0).error(format!("begins over {COLUMNS_MAX} columns")));
        }
        let time = time_column(&rows[..rows.len().min(ROWS_SURVEYED)], time)?;

        // A row that looks like data is data, so that a bad time in it is an error.
        let is_data = |row: &Row| {
            let text = row.get(time);
            times::is_time(text)
                || (text.starts_with(|c: char| c.is_ascii_digit()) && row.has_number())
        };
        let first = rows.iter().position(|row| is_data(row) && row.width() > 1);
        let first = first.ok_or_else(|| CsvError(NO_VALUES.into()))?;
        let footer = rows.split_off(rows.iter().rposition(is_data).unwrap_or(first) + 1);
        if let Some(Row { line, .. }) = footer.first() {
            notes.push(format!("from line {line} on, rows have no time and are left out"));
        }
        // The heading has more words than a title, and comes after it.
        let words = |at: &usize| {
            rows[*at].cells().filter(|it| !it.is_empty() && !numbers::is_number(it)).count()
        };
        let heading = (0..first).filter(|&at| rows[at].width() > 1).max_by_key(words);
        let start =
            heading.and_then(|heading| (heading + 1..first).find(|&at| rows[at].has_number()));
        let mut above = rows.drain(..start.unwrap_or(first));
        let heading = heading.and_then(|at| above.nth(at));
        drop(above);
        let width = heading.as_ref().map(Row::width);
        let heading = heading.map(|row| row.fields).unwrap_or_default();
        rows.retain(|row| row.fields != heading);
        if let Some(row) = rows.iter().find(|row| width.is_some_and(|width| row.width() > width)) {
            let fix = "has no heading; if it is part of the number before it, put that in quotes";
            return Err(row.cell(row.width() - 1, 0).error(fix));
        }

        let mut time_columns = vec![time];
        if !rows[0].get(time).contains(':') && !numbers::is_number(rows[0].get(time)) {
            time_columns.extend(rows[0].cells().position(times::is_time_of_day));
        }
        if let [date, clock] = time_columns[..] {
            for row in &mut rows {
                row.joined = Some(format!("{} {}", row.get(date), row.get(clock)));
            }
        }
        Ok(Self { delimiter, heading, rows, time_columns })
    }

    pub(super) fn times(&self) -> Vec<Cell<'_>> {
        let cells = self.rows.iter().enumerate().map(|(at, row)| {
            let cell = row.cell(self.time_columns[0], at);
            Cell { text: row.joined.as_deref().unwrap_or(cell.text), ..cell }
        });
        cells.collect()
    }

    /// Where the series follow each other, with their names in a column, each becomes a column.
    pub(super) fn columns(&self, times: &[i64]) -> Vec<Column<'_>> {
        let width = self.rows.iter().map(Row::width).max().unwrap_or(0);
        let columns = (0..width).filter(|at| !self.time_columns.contains(at)).map(|at| {
            let cells = self.rows.iter().enumerate().map(|(index, row)| row.cell(at, index));
            Column {
                name: self.heading.get(at).unwrap_or("").trim(),
                number: at + 1,
                cells: cells.filter(|cell| !numbers::is_gap(cell.text)).collect(),
            }
        });
        // An unnamed first column under a heading numbers the rows.
        let is_index =
            |it: &Column<'_>| it.number == 1 && it.name.is_empty() && !self.heading.is_empty();
        let mut columns: Vec<_> = columns.filter(|column| !is_index(column)).collect();

        let times_repeat = times::distinct(times).len() * 10 < times.len() * 9;
        let numeric: Vec<_> = (0..columns.len()).filter(|&at| is_numeric(&columns[at])).collect();
        let names = columns.iter().find(|it| {
            !is_numeric(it) && it.cells.iter().any(|cell| cell.text != it.cells[0].text)
        });
        let (true, &[values], Some(names)) =
            (times_repeat, &numeric[..], names.map(|it| it.number - 1))
        else {
            return columns;
        };
        let mut series = BTreeMap::<&str, Vec<Cell<'_>>>::new();
        for cell in columns.swap_remove(values).cells {
            series.entry(self.rows[cell.row].get(names)).or_default().push(cell);
        }
        series
            .into_iter()
            .zip(1..)
            .map(|((name, cells), number)| Column { name, number, cells })
            .collect()
    }
}

pub(super) fn is_numeric(column: &Column<'_>) -> bool {
    let surveyed = &column.cells[..column.cells.len().min(ROWS_SURVEYED)];
    2 * surveyed.iter().filter(|cell| numbers::is_number(cell.text)).count() > surveyed.len()
}

impl Row {
    fn get(&self, column: usize) -> &str {
        self.fields.get(column).unwrap_or("").trim()
    }

    fn cell(&self, column: usize, row: usize) -> Cell<'_> {
        Cell { text: self.get(column), line: self.line, row }
    }

    fn cells(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(str::trim)
    }

    fn has_number(&self) -> bool {
        self.cells().any(numbers::is_number)
    }

    /// Without the empty cells at its end.
    fn width(&self) -> usize {
        (0..self.fields.len()).rfind(|&at| !self.get(at).is_empty()).map_or(0, |at| at + 1)
    }
}

/// Excel's `sep=;` on the first line.
fn declared(text: &str) -> Option<u8> {
    match text.trim_start_matches('"').as_bytes() {
        [s, e, p, b'=', delimiter, ..] if [*s, *e, *p].eq_ignore_ascii_case(b"sep") => {
            Some(*delimiter)
        }
        _ => None,
    }
}

/// Without empty rows and comments.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row> {
    let mut reader = ReaderBuilder::new();
    reader.has_headers(false).flexible(true).delimiter(delimiter);
    let records = reader.from_reader(text.as_bytes()).into_records().flatten();
    let rows = records.filter_map(move |fields| {
        // A record's position is that of the empty lines before it.
        let position = fields.position()?;
        let rest = &text.as_bytes()[position.byte() as usize..];
        let line = position.line() + rest.iter().take_while(|&&byte| byte == b'\n').count() as u64;
        Some(Row { line, fields, joined: None })
    });
    rows.filter(|row| {
        row.width() > 0
            && !row.get(0).starts_with('#')
            && declared(row.get(0)).is_none()
            && !row.get(0).eq_ignore_ascii_case("sep=")
    })
}

/// A count can look like a time since 1970, so dates go first, and then a column headed as times.
fn time_column(rows: &[Row], wanted: Option<&str>) -> Result<usize, CsvError> {
    let headed = |column: usize, is_it: &dyn Fn(&str) -> bool| {
        rows.iter().any(|row| is_it(&row.get(column).to_lowercase()))
    };
    let columns = 0..rows.iter().map(Row::width).max().unwrap_or(0);
    if let Some(wanted) = wanted {
        let by_number =
            || wanted.parse::<usize>().ok()?.checked_sub(1).filter(|it| columns.contains(it));
        let by_name = || columns.clone().find(|&at| headed(at, &|it| it == wanted.to_lowercase()));
        let missing = || CsvError(format!("there is no column {wanted:?} for the times"));
        return by_number().or_else(by_name).ok_or_else(missing);
    }
    let count =
        |column, is_it: fn(&str) -> bool| rows.iter().filter(|row| is_it(row.get(column))).count();
    let counts: Vec<_> = columns.clone().map(|column| count(column, times::is_time)).collect();
    let most = counts.iter().copied().max().unwrap_or(0);
    let likely = columns.rev().filter(|&column| 2 * counts[column] > most);
    let rank = |&column: &usize| {
        let has_dates = count(column, numbers::is_number) < counts[column];
        (has_dates, headed(column, &|it| it.starts_with("time") || it.starts_with("date")))
    };
    likely.max_by_key(rank).ok_or_else(|| no_times(rows))
}

fn no_times(rows: &[Row]) -> CsvError {
    let has_digits = |row: &&Row| row.cells().any(|it| it.contains(|c: char| c.is_ascii_digit()));
    let Some(row) = rows.iter().find(has_digits) else {
        return CsvError(
            "the file has no rows of data; it needs a time and a value in each".into(),
        );
    };
    let text = quoted(&row.cells().collect::<Vec<_>>().join(" "));
    let fix = times::FIX;
    CsvError(format!(
        "line {}: {text} has no time, nor has any other row; save as CSV, and {fix}",
        row.line
    ))
}
