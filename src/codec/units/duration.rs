//! A `Duration` as text such as "30s", "1.5s", "1m 30s" or "PT30S".

use std::time::Duration;

use jiff::{Span, SpanRelativeTo, fmt::friendly::SpanParser};
use serde::{Deserializer, Serializer};

use super::{
    terms::{self, Term},
    visitor::QuantityVisitor,
};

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
    let malformed = || format!("{text:?} is not {FORM}");
    let total = if text.starts_with('P') {
        nanoseconds(text.parse().map_err(|_| malformed())?)
    } else {
        // jiff reads each unit, but not the whole: it takes no fraction of a day, and no unit
        // after a fraction or after a smaller one.
        let mut total = Some(0);
        for Term { number, unit } in terms::split(text, FORM)? {
            let one: Span = match unit {
                "" => Err(format!("in {text:?}, {number} has no unit")),
                "M" => Err(format!(
                    r#"{text:?} can be minutes or months: write "{number}m" or "{number} months""#
                )),
                _ => format!("1{}", unit.to_lowercase().replace('μ', "u"))
                    .parse()
                    .map_err(|_| malformed()),
            }?;
            total = total.and_then(|total| multiple(&number, one)?.checked_add(total));
        }
        total
    };
    total
        .filter(|&total| total <= DURATION_MAX)
        .map(Duration::from_nanos_u128)
        .ok_or_else(|| format!("{text:?} is out of range: use whole nanoseconds, up to 100 years"))
}

/// The nanoseconds in a decimal `number` of `unit`s, if they are a whole number.
fn multiple(number: &str, unit: Span) -> Option<u128> {
    // Read as seconds, the number is exact to nine places.
    let billionths = SpanParser::new().parse_unsigned_duration(format!("{number}s")).ok()?;
    let product = billionths.as_nanos().checked_mul(nanoseconds(unit)?)?;
    product.is_multiple_of(SECOND).then_some(product / SECOND)
}

fn nanoseconds(span: Span) -> Option<u128> {
    let rest = span.years(0).months(0).to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
    let calendar = span.get_years() as u128 * YEAR + span.get_months() as u128 * MONTH;
    Some(calendar + rest.unsigned_abs().as_nanos())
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
    QuantityVisitor { form: FORM, parse }.read(from)
}
