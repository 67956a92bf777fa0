//! Durations and sizes as people write them, for `#[serde(with = "...")]`.

use serde::{Deserializer, de::Visitor};

/// A `Duration` as text such as "30s", "1.5s" or "1m 30s".
pub(crate) mod duration {
    use std::{fmt, time::Duration};

    use serde::{Deserializer, Serializer, de};

    const FORM: &str = r#"a duration such as "500ms", "30s" or "1m 30s""#;

    /// A century. Adding far longer spans to an instant overflows, which panics.
    const DURATION_MAX: Duration = Duration::from_secs(100 * 31_557_600);

    pub(crate) fn parse(text: &str) -> Result<Duration, String> {
        let text = text.trim();
        if text.parse::<f64>().is_ok_and(|number| number.is_finite() && number >= 0.0) {
            return Err(format!(r#"{text} has no unit: write "{text}s" or "{text}ms""#));
        }
        match humantime::parse_duration(text) {
            Ok(duration) if duration <= DURATION_MAX => Ok(duration),
            Ok(_) | Err(humantime::DurationError::NumberOverflow) => {
                Err(format!("{text:?} is out of range: use whole nanoseconds, up to 100 years"))
            }
            Err(_) => Err(format!("{text:?} is not {FORM}")),
        }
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
        // bytesize goes through `f64`, which rounds large counts and saturates.
        if let Ok(bytes) = text.strip_suffix('B').unwrap_or(text).parse() {
            return Ok(bytes);
        }
        match text.parse::<ByteSize>() {
            Ok(ByteSize(u64::MAX)) => Err(format!("{text:?} is too large for a size")),
            Ok(ByteSize(bytes)) => Ok(bytes),
            Err(_) => Err(format!("{text:?} is not {FORM}")),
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
