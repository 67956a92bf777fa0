//! A `Duration` as text such as "30s", "1.5s", "1m 30s" or "PT30S".

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};
use serde::{Deserializer, Serializer, de::Error};

use super::quantity;

const FORM: &str = r#"a duration such as "500ms", "30s" or "1m 30s""#;

/// In nanoseconds, like the next three.
const SECOND: u128 = 1_000_000_000;
const DAY: u128 = 86_400 * SECOND;
/// A duration has no date to count from, so months and years have their mean lengths.
const MONTH: u128 = DAY * 3044 / 100;
const YEAR: u128 = DAY * 36_525 / 100;

/// Adding far longer spans to an instant overflows, which panics.
const DURATION_MAX: u128 = 100 * YEAR;

pub(crate) fn parse(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    if text.parse::<f64>().is_ok_and(|number| number.is_finite() && number >= 0.0) {
        return Err(format!(r#"{text} has no unit: write "{text}s" or "{text}ms""#));
    }
    let is_iso = text.starts_with(['P', 'p']);
    if !is_iso && text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err(format!("in {text:?}, M can be minutes or months: write m or months"));
    }
    let plain = quantity::normalise(text)?;
    // jiff takes no fraction of a day or more, so "1.5 days" is read as a multiple of "1 days".
    let number = plain.trim_end_matches(char::is_alphabetic);
    let unit = &plain[number.len()..];
    let (factor, span) = match number.trim_end().parse::<f64>() {
        Ok(factor) if number.contains('.') => (Some(factor), format!("1{unit}").parse()),
        _ => (None, plain.parse()),
    };
    let span = span.map_err(|cause| format!("{text:?} is not {FORM}: {cause}"))?;
    nanoseconds(span)
        .filter(|_| !plain.starts_with('-'))
        .map(|total| factor.map_or(total, |factor| (total as f64 * factor).round() as u128))
        .filter(|&total| total <= DURATION_MAX)
        .map(Duration::from_nanos_u128)
        .ok_or_else(|| format!("{text:?} is out of range: use 0s to 100 years"))
}

/// `None` if the span is negative.
fn nanoseconds(span: Span) -> Option<u128> {
    let rest = span.years(0).months(0).to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
    let years = u128::try_from(span.get_years()).ok()?;
    let months = u128::try_from(span.get_months()).ok()?;
    Some(years * YEAR + months * MONTH + u128::try_from(rest.as_nanos()).ok()?)
}

/// Writes each unit that the duration has, as in "2days 3h" or "1s 500ms". Earlier releases store
/// and send this spelling, which jiff cannot write.
pub(crate) fn format(duration: Duration) -> String {
    let units = [
        (YEAR, "year"),
        (MONTH, "month"),
        (DAY, "day"),
        (3600 * SECOND, "h"),
        (60 * SECOND, "m"),
        (SECOND, "s"),
        (1_000_000, "ms"),
        (1_000, "us"),
        (1, "ns"),
    ];
    let mut left = duration.as_nanos();
    let mut terms = Vec::new();
    for (length, name) in units {
        let count = left / length;
        left %= length;
        if count > 0 {
            let plural = if count > 1 && length >= DAY { "s" } else { "" };
            terms.push(format!("{count}{name}{plural}"));
        }
    }
    if terms.is_empty() { "0s".into() } else { terms.join(" ") }
}

pub(crate) fn serialize<S: Serializer>(value: &Duration, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&format(*value))
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    parse(&quantity::text(from)?).map_err(D::Error::custom)
}
