//! A `u64` of bytes as text such as "256MiB" or "1 GB", or as a whole number.

use bytesize::{ByteSize, GB, GIB, KB, KIB, MB, MIB, TB, TIB};
use serde::{Deserializer, Serializer};

use super::{
    terms::{self, Term},
    visitor::QuantityVisitor,
};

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
    let terms = terms::split(text, FORM)?;
    let [Term { number, unit }] = &terms[..] else { return Err(malformed()) };
    let unit = unit.to_lowercase();
    let unit = match unit.strip_suffix("bytes").or(unit.strip_suffix("byte")) {
        Some(prefix @ ("kilo" | "mega" | "giga" | "tera")) => prefix[..1].to_owned(),
        Some(prefix @ ("kibi" | "mebi" | "gibi" | "tebi")) => format!("{}i", &prefix[..1]),
        Some(prefix) => prefix.to_owned(),
        None => unit,
    };
    if matches!(&*unit, "" | "b") {
        return number.parse().map_err(|_| malformed());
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
    QuantityVisitor { form: FORM, parse }.read(from)
}
