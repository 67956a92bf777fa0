//! A `u64` of bytes as text such as "256MiB" or "1 GB", or as a whole number.

use bytesize::{ByteSize, GB, GIB, KB, KIB, MB, MIB, TB, TIB};
use serde::{Deserializer, Serializer, de::Error};

use super::quantity;

const FORM: &str = r#"a size such as "256MiB" or "1 GB", or a whole number of bytes"#;

const UNITS: [(u64, &str); 8] = [
    (TIB, "TiB"),
    (TB, "TB"),
    (GIB, "GiB"),
    (GB, "GB"),
    (MIB, "MiB"),
    (MB, "MB"),
    (KIB, "KiB"),
    (KB, "kB"),
];

pub(crate) fn parse(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let malformed = || format!("{text:?} is not {FORM}");
    let plain = quantity::normalise(text)?;
    let (number, unit) = plain.split_at(plain.trim_end_matches(char::is_alphabetic).len());
    // bytesize knows only the units' symbols.
    let unit = match unit.strip_suffix("bytes").or(unit.strip_suffix("byte")) {
        Some(prefix @ ("kilo" | "mega" | "giga" | "tera")) => prefix[..1].to_owned(),
        Some(prefix @ ("kibi" | "mebi" | "gibi" | "tebi")) => format!("{}i", &prefix[..1]),
        prefix => prefix.unwrap_or(unit).to_owned(),
    };
    // It would drop a fraction of a byte, and so read "1.500 B" as 1.
    if matches!(&*unit, "" | "b") {
        return number.trim_end().parse().map_err(|_| malformed());
    }
    match format!("{number}{unit}").parse::<ByteSize>() {
        Ok(ByteSize(u64::MAX)) => Err(format!("{text:?} is too large for a size")),
        Ok(ByteSize(bytes)) => Ok(bytes),
        Err(_) => Err(malformed()),
    }
}

/// Writes the largest unit that loses nothing.
pub(crate) fn serialize<S: Serializer>(&bytes: &u64, to: S) -> Result<S::Ok, S::Error> {
    let exact = |&(unit, _): &(u64, _)| bytes >= unit && bytes.is_multiple_of(unit);
    let (unit, name) = UNITS.into_iter().find(exact).unwrap_or((1, "B"));
    to.collect_str(&format_args!("{}{name}", bytes / unit))
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    parse(&quantity::text(from)?).map_err(D::Error::custom)
}
