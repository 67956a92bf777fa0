//! Durations and sizes as people write them, for `#[serde(with = "...")]`.

mod terms;

use serde::{Deserializer, de::Visitor};

/// A `Duration` as text such as "30s", "1.5s" or "1m 30s".
pub(crate) mod duration {
    use std::{fmt, time::Duration};

    use serde::{Deserializer, Serializer, de};

    use super::terms::{self, Term};

    const FORM: &str = r#"a duration such as "500ms", "30s" or "1m 30s""#;

    /// A century. Adding far longer spans to an instant overflows, which panics.
    const DURATION_MAX: Duration = Duration::from_secs(100 * 31_557_600);

    pub(crate) fn parse(text: &str) -> Result<Duration, String> {
        let text = text.trim();
        if text.parse::<f64>().is_ok_and(|number| number.is_finite() && number >= 0.0) {
            return Err(format!(r#"{text} has no unit: write "{text}s" or "{text}ms""#));
        }
        let spelt = iso_8601(text);
        let terms = terms::split(spelt.as_deref().unwrap_or(text), FORM)?;
        let mut plain = String::new();
        for Term { number, unit } in &terms {
            plain += number;
            plain += &match (*unit, &*unit.to_lowercase()) {
                ("", _) => return Err(format!("in {text:?}, {number} has no unit")),
                ("M", _) => {
                    return Err(format!(
                        r#"{text:?} can be minutes or months: write "{number}m" or "{number} months""#
                    ));
                }
                (_, "millisecond" | "milliseconds" | "msecs") => "ms".to_owned(),
                (_, "microsecond" | "microseconds" | "usecs" | "μs") => "us".to_owned(),
                (_, "nanosecond" | "nanoseconds" | "nsecs") => "ns".to_owned(),
                (_, unit) => unit.to_owned(),
            };
        }
        match humantime::parse_duration(&plain) {
            Ok(duration) if duration <= DURATION_MAX => Ok(duration),
            Ok(_) | Err(humantime::DurationError::NumberOverflow) => {
                Err(format!("{text:?} is out of range: use whole nanoseconds, up to 100 years"))
            }
            Err(_) => Err(format!("{text:?} is not {FORM}")),
        }
    }

    /// "P1DT30M" as "1d30m". Before the T, an M stands for months.
    fn iso_8601(text: &str) -> Option<String> {
        let text = text.strip_prefix('P')?.to_lowercase();
        let (days, time) = text.split_once('t').unwrap_or((text.as_str(), ""));
        Some(days.replace('m', "months") + time)
    }

    pub(crate) fn serialize<S: Serializer>(value: &Duration, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&humantime::format_duration(*value))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        super::text_or_number(from, Text)
    }

    struct Text;

    impl de::Visitor<'_> for Text {
        type Value = Duration;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(FORM)
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Duration, E> {
            parse(text).map_err(E::custom)
        }

        fn visit_i64<E: de::Error>(self, number: i64) -> Result<Duration, E> {
            self.visit_str(&number.to_string())
        }

        fn visit_u64<E: de::Error>(self, number: u64) -> Result<Duration, E> {
            self.visit_str(&number.to_string())
        }

        fn visit_f64<E: de::Error>(self, number: f64) -> Result<Duration, E> {
            self.visit_str(&number.to_string())
        }
    }
}

/// A `u64` of bytes as text such as "256MiB" or "1 GB", or as a whole number.
pub(crate) mod size {
    use std::fmt;

    use bytesize::{ByteSize, GB, GIB, KB, KIB, MB, MIB, TB, TIB};
    use serde::{Deserializer, Serializer, de};

    use super::terms::{self, Term};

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
        let is_none = || format!("{text:?} is not {FORM}");
        let terms = terms::split(text, FORM)?;
        let [Term { number, unit }] = &terms[..] else { return Err(is_none()) };
        let unit = unit.to_lowercase();
        let unit = match unit.strip_suffix("bytes").or(unit.strip_suffix("byte")) {
            Some(prefix @ ("kilo" | "mega" | "giga" | "tera")) => prefix[..1].to_owned(),
            Some(prefix @ ("kibi" | "mebi" | "gibi" | "tebi")) => format!("{}i", &prefix[..1]),
            Some(prefix) => prefix.to_owned(),
            None => unit,
        };
        if matches!(&*unit, "" | "b") {
            return number.parse().map_err(|_| is_none());
        }
        match format!("{number}{unit}").parse::<ByteSize>() {
            Ok(ByteSize(u64::MAX)) => Err(format!("{text:?} is too large for a size")),
            Ok(ByteSize(bytes)) => Ok(bytes),
            Err(_) => Err(is_none()),
        }
    }

    /// Writes the largest unit that loses nothing.
    pub(crate) fn serialize<S: Serializer>(&bytes: &u64, to: S) -> Result<S::Ok, S::Error> {
        let exact = |&(unit, _): &(u64, _)| bytes >= unit && bytes.is_multiple_of(unit);
        let (unit, name) = UNITS.into_iter().find(exact).unwrap_or((1, "B"));
        to.collect_str(&format_args!("{}{name}", bytes / unit))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
        super::text_or_number(from, Text)
    }

    struct Text;

    impl de::Visitor<'_> for Text {
        type Value = u64;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(FORM)
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<u64, E> {
            parse(text).map_err(E::custom)
        }

        fn visit_u64<E: de::Error>(self, bytes: u64) -> Result<u64, E> {
            Ok(bytes)
        }

        fn visit_i64<E: de::Error>(self, bytes: i64) -> Result<u64, E> {
            bytes.try_into().map_err(|_| E::custom(format!("{bytes} is not {FORM}")))
        }
    }
}

/// Binary formats hold only the text that we wrote, and bincode cannot tell what comes next.
fn text_or_number<'de, D: Deserializer<'de>, V: Visitor<'de>>(
    from: D,
    visitor: V,
) -> Result<V::Value, D::Error> {
    if from.is_human_readable() {
        from.deserialize_any(visitor)
    } else {
        from.deserialize_string(visitor)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde::{Deserialize, Serialize};

    use crate::codec::{cbor, frame};

    #[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
    #[serde(default)]
    struct Limits {
        #[serde(with = "super::duration")]
        wait: Duration,
        #[serde(with = "super::size")]
        memory: u64,
    }

    fn read(text: &str) -> Result<Limits, String> {
        toml::from_str(text).map_err(|error| error.message().to_owned())
    }

    #[test]
    fn durations_and_sizes_read_as_people_write_them() {
        for (text, millis) in [("30s", 30_000), ("1.5s", 1_500), ("1m 30s", 90_000), ("0s", 0)] {
            assert_eq!(read(&format!("wait = '{text}'")).unwrap().wait.as_millis(), millis);
        }
        for (text, bytes) in [("'256MiB'", 256 << 20), ("'1 GB'", 1_000_000_000), ("77", 77)] {
            assert_eq!(read(&format!("memory = {text}")).unwrap().memory, bytes);
        }
    }

    #[test]
    fn the_usual_spellings_mean_the_same() {
        for text in [
            "90s",
            "90 S",
            "90 Seconds",
            "1.5m",
            "1,5 min",
            "1m30s",
            "1 minute, 30 seconds",
            "1 min and 30 sec",
            ".025h",
            "90000 milliseconds",
            "90_000ms",
            "90 000 ms",
            "90\u{a0}s",
            "90000000μs",
            "90000000µs",
            "PT1M30S",
            "P0DT90S",
        ] {
            assert_eq!(super::duration::parse(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in
            ["1.5GiB", "1,5 gib", "1536Mi", "1 536 MiB", "1536 mebibytes", "1,610,612,736 bytes"]
        {
            assert_eq!(super::size::parse(text), Ok(1536 << 20), "{text}");
        }
        for text in ["2M", "2mb", "2 Megabytes", "2 MByte", "2_000_000", "2000000 B", "2.000.000"] {
            assert_eq!(super::size::parse(text), Ok(2_000_000), "{text}");
        }
    }

    #[test]
    fn what_can_be_read_in_two_ways_is_refused_with_the_cause() {
        for (text, cause) in [
            ("5M", "minutes or months"),
            ("1m30", "30 has no unit"),
            ("1 30s", "1 has no unit"),
            ("1:30", "is not a duration such as"),
            ("1,500s", "write 1500 or 1.500"),
        ] {
            let error = super::duration::parse(text).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
        assert!(super::size::parse("1,024 MB").unwrap_err().contains("write 1024 or 1.024"));
    }

    #[test]
    fn a_duration_without_a_unit_is_refused_with_one_to_try() {
        for (text, hint) in [("30", "30s"), ("'30'", "30s"), ("1.5", "1.5s"), ("0", "0s")] {
            let error = read(&format!("wait = {text}")).unwrap_err();
            assert!(error.contains(hint), "{error}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for bad in ["-1", "'-1s'", "''", "'soon'", "true", "nan", "'101years'"] {
            assert!(read(&format!("wait = {bad}")).is_err(), "{bad}");
        }
        for bad in ["-1", "'-1MB'", "''", "'5 apples'", "1.5", "'1.5'", "'99999999 PiB'"] {
            assert!(read(&format!("memory = {bad}")).is_err(), "{bad}");
        }
    }

    #[test]
    fn what_is_written_reads_back_exactly_in_every_format() {
        for memory in [0, 1, 1_000, 1_025, 256 << 20, 3_000_000_000, u64::MAX] {
            let limits = Limits { wait: Duration::from_nanos(memory / 8), memory };
            assert_eq!(read(&toml::to_string(&limits).unwrap()).unwrap(), limits);
            assert_eq!(frame::decode::<Limits>(&frame::encode(&limits)).unwrap(), limits);
            assert_eq!(cbor::decode::<Limits>(&cbor::encode(&limits).unwrap()).unwrap(), limits);
        }
    }
}
