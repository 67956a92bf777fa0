//! Reads times as seconds since 1970. One without a zone counts as UTC.

use std::ops::Range;

use jiff::{
    civil::{Date, Time, date},
    fmt::strtime,
};

use super::{
    cell::{self, Cell, Conflicts, CsvError},
    options::DateOrder,
};

pub(super) const FIX: &str = "write times as 2024-01-31 13:00:00, or as seconds since 1970";

/// The years 2000 to 2099. Within them, a count of days, seconds or smaller units is unmistakable.
const CENTURY: Range<f64> = 946_684_800.0..4_102_444_800.0;

/// The day that spreadsheets give 1 January 1970.
const SPREADSHEET_EPOCH: f64 = 25_569.0;

const CONFLICTS: Conflicts = Conflicts {
    with_option: "is no date in the order that --dates gives",
    with_line: |line| format!("has day and month in another order than line {line}; {FIX}"),
};

/// With the day first, and with the month first.
type Readings = [Option<i64>; 2];

pub(super) fn is_time(text: &str) -> bool {
    parse(text) != [None; 2]
}

pub(super) fn is_time_of_day(text: &str) -> bool {
    time_of_day(text).is_some()
}

pub(super) fn read(cells: &[Cell<'_>], order: Option<DateOrder>) -> Result<Vec<i64>, CsvError> {
    let readings: Vec<_> = cells.iter().map(|cell| parse(cell.text)).collect();
    if let Some(at) = readings.iter().position(|it| *it == [None; 2]) {
        return Err(cells[at].error(format!("is no time; {FIX}")));
    }
    if let Some(cell) = cells.iter().find(|cell| is_rounded(cell.text)) {
        return Err(cell.error("has lost digits; format the column as a whole number"));
    }
    let way = cell::settle(cells, &readings, order.map(|it| it as usize), &CONFLICTS)?;
    if let (None, Some(at)) = (way, readings.iter().position(|[one, other]| one != other)) {
        let problem = "can be read in two ways; give --dates day-first or --dates month-first";
        return Err(cells[at].error(problem));
    }
    Ok(readings.iter().filter_map(|it| it[way.unwrap_or(0)]).collect())
}

/// Each time once, the earliest first.
pub(super) fn distinct(times: &[i64]) -> Vec<i64> {
    let mut times = times.to_vec();
    times.sort_unstable();
    times.dedup();
    times
}

/// As a spreadsheet shows a long number: `1.70407E+12`.
fn is_rounded(text: &str) -> bool {
    count(text).is_some() && text.find(['e', 'E']).is_some_and(|digits| digits < 11)
}

fn parse(text: &str) -> Readings {
    let text = text.trim_matches(['"', '\'']);
    if let Some(time) = count(text) {
        return [Some(time); 2];
    }
    let clock =
        text.find(':').map(|at| text[..at].trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let (day, clock) = text.split_at(clock.unwrap_or(text.len()));
    let Some(seconds) = (if clock.is_empty() { Some(0) } else { time_of_day(clock) }) else {
        return [None; 2];
    };
    let midnight = |day: Date| day.duration_since(date(1970, 1, 1)).as_secs();
    dates(day.trim_end_matches(['T', 't'])).map(|date| Some(midnight(date?) + seconds))
}

/// A count of days, as a spreadsheet has it, or of seconds or smaller units since 1970.
fn count(text: &str) -> Option<i64> {
    let count: f64 = text.replace(',', ".").parse().ok()?;
    // A spreadsheet's fraction of a day is seldom exact.
    let from_days = ((count - SPREADSHEET_EPOCH) * 1440.0).round() * 60.0;
    let seconds = [count, count / 1e3, count / 1e6, count / 1e9, from_days];
    seconds.into_iter().find(|seconds| CENTURY.contains(seconds)).map(|seconds| seconds as i64)
}

fn dates(text: &str) -> [Option<Date>; 2] {
    let parts = text.split(|c: char| c.is_whitespace() || "-/.,".contains(c));
    let mut parts: Vec<_> = parts.filter(|part| !part.is_empty()).take(5).collect();
    let is_weekday = |part| ["%a", "%A"].iter().any(|format| strtime::parse(format, part).is_ok());
    if parts.first().is_some_and(is_weekday) {
        parts.remove(0);
    }
    let [first, second, third] = parts[..] else { return [None; 2] };
    let is_name = |part: &str| part.starts_with(char::is_alphabetic);
    let formats = match (first.len(), third.len()) {
        (_, 4) if is_name(first) => ["%B %d %Y"; 2],
        (4, _) if is_name(second) => ["%Y %B %d"; 2],
        (4, _) => ["%Y %m %d"; 2],
        (_, 4) if is_name(second) => ["%d %B %Y"; 2],
        (_, 2) if is_name(second) => ["%d %B %y"; 2],
        (_, 4) => ["%d %m %Y", "%m %d %Y"],
        (_, 2) => ["%d %m %y", "%m %d %y"],
        _ => return [None; 2],
    };
    let text = parts.join(" ");
    // A month's name may be whole or short.
    formats.map(|format| {
        Date::strptime(format, &text)
            .or_else(|_| Date::strptime(format.replace('B', "b"), &text))
            .ok()
    })
}

/// In seconds from midnight UTC.
fn time_of_day(text: &str) -> Option<i64> {
    let (clock, zone) = text.split_at(text.find(['+', '-']).unwrap_or(text.len()));
    let clock = without_utc(clock).replace(',', ".");
    let formats = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"];
    let time = formats.iter().find_map(|format| Time::strptime(format, &clock).ok())?;
    Some(time.duration_since(Time::midnight()).as_secs() - seconds_east(without_utc(zone))?)
}

fn without_utc(text: &str) -> &str {
    let names = ["Z", "z", "UTC", "GMT"].into_iter();
    names.fold(text.trim_end(), |text, name| text.trim_end_matches(name)).trim_end()
}

/// Of an offset such as `+05:30`, `-0500` or `+2`, which begins with its sign or is empty.
fn seconds_east(offset: &str) -> Option<i64> {
    let Some((sign, digits)) = offset.split_at_checked(1) else { return Some(0) };
    let digits = digits.replace(':', "");
    let minutes = if digits.len() <= 2 { "00" } else { "" };
    let whole = Some(digits + minutes).filter(|digits| digits.len() <= 4)?;
    Some(strtime::parse("%z", format!("{sign}{whole:0>4}")).ok()?.offset()?.seconds().into())
}
