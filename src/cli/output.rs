//! Standard output and standard error. Unlike `println!`, nothing here panics on a closed pipe.

use std::{
    io::{self, ErrorKind, Write},
    time::{Duration, SystemTime},
};

use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use super::{Failure, stderr};

/// The beginning of the year 10000, from which on humantime refuses to write a date.
const DATES_END_MS: u64 = 253_402_300_800_000;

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

/// Goes to standard error, if anybody still reads that.
pub(super) fn note(text: &str) {
    stderr::write(format!("{}\n", printable(text)).as_bytes());
}

/// Keeps users' text from commanding the terminal.
fn printable(text: &str) -> String {
    let shown = |c: char| match c.is_control() && !matches!(c, '\n' | '\t') {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.chars().map(shown).collect()
}

/// Milliseconds since 1970, as a date and a time in UTC.
pub(super) fn time(millis: u64) -> String {
    if millis >= DATES_END_MS {
        return "-".into();
    }
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(millis);
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Aligned columns, without a final line break.
pub(super) fn table<const N: usize>(
    head: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let one_line = |cell: String| printable(&cell).replace('\n', r"\n").replace('\t', r"\t");
    let rows = [head.map(String::from)].into_iter().chain(rows);
    let rows: Vec<_> = rows.map(|row| row.map(one_line)).collect();
    let widths: [_; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].width()).max().unwrap_or(0));
    let lines = rows.iter().map(|row| {
        let padded =
            |(cell, width): (&String, usize)| cell.clone() + &" ".repeat(width - cell.width() + 2);
        row.iter().zip(widths).map(padded).collect::<String>().trim_end().to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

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
