//! Durations and sizes as people write them, for `#[serde(with = "...")]` and for arguments.

pub(crate) mod duration;
mod quantity;
pub(crate) mod size;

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
            ".025h",
            "90000 milliseconds",
            "90_000ms",
            "90 000 ms",
            "90\u{a0}s",
            "90000000µs",
            "PT1M30S",
            "P0DT90S",
        ] {
            assert_eq!(super::duration::parse(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in
            ["1.5GiB", "1,5 gib", "1536Mi", "1 536 MiB", "1536 mebibytes", "1 610 612 736 bytes"]
        {
            assert_eq!(super::size::parse(text), Ok(1536 << 20), "{text}");
        }
        for text in ["2M", "2mb", "2 Megabytes", "2 MByte", "2_000_000", "2000000 B"] {
            assert_eq!(super::size::parse(text), Ok(2_000_000), "{text}");
        }
    }

    #[test]
    fn a_duration_is_written_with_each_unit_that_it_has_and_reads_back() {
        for text in ["0s", "1s 500ms", "1day 2h 3m", "2years 1month 2days", "7us 5ns"] {
            assert_eq!(super::duration::format(super::duration::parse(text).unwrap()), text);
        }
        for (text, same) in
            [("1.5 days", "36h"), ("0.1s", "100ms"), ("1,1 d", "26h 24m"), ("P1M1W", "1month 7d")]
        {
            assert_eq!(super::duration::parse(text), Ok(super::duration::parse(same).unwrap()));
        }
    }

    #[test]
    fn what_can_be_read_in_two_ways_is_refused_with_the_cause() {
        for (text, cause) in [
            ("5M", "minutes or months"),
            ("1m30", "unit designator"),
            ("1 30s", "unit designator"),
            ("1:30", "is not a duration such as"),
            ("1,500s", "thousands or a fraction"),
        ] {
            let error = super::duration::parse(text).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
        assert!(super::size::parse("1,024 MB").unwrap_err().contains("thousands or a fraction"));
    }

    #[test]
    fn a_spelling_that_the_libraries_do_not_know_is_refused_and_not_misread() {
        for text in [
            "1 min and 30 sec",
            "90000000μs",
            "30s 1m",
            "1.5m 3s",
            "-1.5d",
            "5s ago",
            "1s 1s 500ms 500ms",
        ] {
            assert!(super::duration::parse(text).unwrap_err().contains(text), "{text}");
        }
        for text in ["1,610,612,736 bytes", "2.000.000", "1.500 B", "1 50 MB", "1 Mbit"] {
            assert!(super::size::parse(text).unwrap_err().contains(text), "{text}");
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
