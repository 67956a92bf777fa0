//! Standard output and standard error. Unlike `println!`, nothing here panics on a closed pipe.

use std::{
    io::{self, ErrorKind, Write},
    time::Duration,
};

use jiff::civil::date;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

pub(super) use super::stderr::note;
use super::{failure::Failure, stderr::printable};

pub(super) fn bytes(data: &[u8]) -> Result<(), Failure> {
    let mut out = io::stdout().lock();
    out.write_all(data).and_then(|()| out.flush()).map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => Failure::OutputClosed,
        _ => Failure::failed(format!("cannot write to standard output: {error}")),
    })
}

/// Lines for people.
pub(super) fn text(text: &str) -> Result<(), Failure> {
    bytes(format!("{}\n", printable(text)).as_bytes())
}

/// One line for programs.
pub(super) fn json(value: &impl Serialize) -> Result<(), Failure> {
    let mut line = serde_json::to_vec(value).map_err(Failure::failed)?;
    line.push(b'\n');
    bytes(&line)
}

/// `value` if the user wants JSON, and otherwise `for_people`.
pub(super) fn report(
    is_json: bool,
    value: &impl Serialize,
    for_people: &str,
) -> Result<(), Failure> {
    if is_json { json(value) } else { text(for_people) }
}

/// Milliseconds since 1970, as a date and a time in UTC. A dash from the year 10000 on.
pub(super) fn time(millis: u64) -> String {
    let time = date(1970, 1, 1).at(0, 0, 0, 0).checked_add(Duration::from_secs(millis / 1000));
    time.map_or("-".into(), |time| format!("{time}Z"))
}

/// Aligned columns, without a final line break.
pub(super) fn table<const N: usize>(
    head: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    align(&head, &mut rows.into_iter().flatten())
}

/// `cells` come row by row. This is not generic, so that it is compiled once for all tables.
fn align(head: &[&str], cells: &mut dyn Iterator<Item = String>) -> String {
    let one_line = |cell: String| printable(&cell).replace('\n', r"\n").replace('\t', r"\t");
    let cells: Vec<_> = head.iter().map(|it| it.to_string()).chain(cells).map(one_line).collect();
    let rows = || cells.chunks(head.len());
    let width = |at: usize| rows().map(|row| row[at].width()).max().unwrap_or(0);
    let widths: Vec<_> = (0..head.len()).map(width).collect();
    let lines = rows().map(|row| {
        let padded =
            |(cell, width): (&String, &usize)| cell.clone() + &" ".repeat(width - cell.width() + 2);
        row.iter().zip(&widths).map(padded).collect::<String>().trim_end().to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The beginning of the year 10000.
    const DATES_END_MS: u64 = 253_402_300_800_000;

    #[test]
    fn a_time_that_has_no_date_is_no_panic() {
        let times = [1999, DATES_END_MS - 1, DATES_END_MS, u64::MAX].map(time);
        assert_eq!(times, ["1970-01-01T00:00:01Z", "9999-12-31T23:59:59Z", "-", "-"]);
    }

    #[test]
    fn a_table_keeps_its_columns_whatever_its_cells_hold() {
        let rows = [["東京", "1"], ["a\n\u{1b}", "2"]].map(|row| row.map(String::from));
        assert_eq!(table(["ZONE", "N"], rows), "ZONE       N\n東京       1\na\\n\\u{1b}  2");
    }
}
