//! Reads times as seconds since 1970. One without a zone counts as UTC.

use std::ops::Range;

use chrono::{FixedOffset, NaiveDate, NaiveTime};

use super::{CsvError, DateOrder, sheet::Cell};

pub(super) const FIX: &str = "write times as 2024-01-31 13:00:00, or as seconds since 1970";

/// The years 2000 to 2099. Within them, a count of days, seconds or smaller units is unmistakable.
const CENTURY: Range<f64> = 946_684_800.0..4_102_444_800.0;

/// The day that spreadsheets give 1 January 1970.
const SPREADSHEET_EPOCH: f64 = 25_569.0;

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
    let first = |is_it: &dyn Fn(Readings) -> bool| readings.iter().position(|it| is_it(*it));
    if let Some(at) = first(&|it| it == [None; 2]) {
        return Err(CsvError::at(&cells[at], format!("is no time; {FIX}")));
    }
    if let Some(cell) = cells.iter().find(|cell| is_rounded(cell.text)) {
        return Err(CsvError::at(cell, "has lost digits; format the column as a whole number"));
    }
    let [not_day_first, not_month_first] = [0, 1].map(|way| first(&|it| it[way].is_none()));
    let way = match (order, not_day_first, not_month_first) {
        (Some(DateOrder::DayFirst), Some(at), _) | (Some(DateOrder::MonthFirst), _, Some(at)) => {
            return Err(CsvError::at(&cells[at], "is no date in the order that --dates gives"));
        }
        (None, Some(one), Some(other)) => {
            let line = cells[one.min(other)].line;
            let problem = format!("has day and month in another order than line {line}; {FIX}");
            return Err(CsvError::at(&cells[one.max(other)], problem));
        }
        (Some(DateOrder::MonthFirst), ..) | (None, Some(_), None) => 1,
        (Some(DateOrder::DayFirst), ..) | (None, None, Some(_)) => 0,
        (None, None, None) => match first(&|[one, other]| one != other) {
            Some(at) => {
                let problem =
                    "can be read in two ways; give --dates day-first or --dates month-first";
                return Err(CsvError::at(&cells[at], problem));
            }
            None => 0,
        },
    };
    Ok(readings.iter().filter_map(|it| it[way]).collect())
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
    let midnight = |date: NaiveDate| date.and_time(NaiveTime::MIN).and_utc().timestamp();
    dates(day.trim_end_matches(['T', 't'])).map(|date| Some(midnight(date?) + seconds))
}

fn count(text: &str) -> Option<i64> {
    let count: f64 = text.replace(',', ".").parse().ok()?;
    // A spreadsheet's fraction of a day is seldom exact.
    let from_days = ((count - SPREADSHEET_EPOCH) * 1440.0).round() * 60.0;
    let seconds = [count, count / 1e3, count / 1e6, count / 1e9, from_days];
    seconds.into_iter().find(|seconds| CENTURY.contains(seconds)).map(|seconds| seconds as i64)
}

fn dates(text: &str) -> [Option<NaiveDate>; 2] {
    let parts = text.split(|c: char| c.is_whitespace() || "-/.,".contains(c));
    let mut parts: Vec<_> = parts.filter(|part| !part.is_empty()).take(5).collect();
    if parts.first().is_some_and(|first| first.parse::<chrono::Weekday>().is_ok()) {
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
    formats.map(|format| NaiveDate::parse_from_str(&text, format).ok())
}

/// In seconds from midnight UTC.
fn time_of_day(text: &str) -> Option<i64> {
    let without_name = |text: &'_ str| -> String {
        let names = ["Z", "z", "UTC", "GMT"].into_iter();
        names.fold(text.trim_end(), |text, name| text.trim_end_matches(name)).trim_end().into()
    };
    let (clock, zone) = text.split_at(text.find(['+', '-']).unwrap_or(text.len()));
    let east = match without_name(zone) {
        zone if zone.is_empty() => 0,
        zone if zone.len() > "+00:00".len() => return None,
        zone => format!("{zone:0<5}").parse::<FixedOffset>().ok()?.local_minus_utc(),
    };
    let clock = without_name(clock).replace(',', ".");
    let formats = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"];
    let time = formats.iter().find_map(|format| NaiveTime::parse_from_str(&clock, format).ok())?;
    Some((time - NaiveTime::MIN).num_seconds() - i64::from(east))
}
