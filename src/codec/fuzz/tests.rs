//! The fuzzer itself, and the decoders that need no samples from a private module.

use std::hint::black_box;

use super::Target;
use crate::{
    codec::{cbor, frame, units},
    sim::{Scenario, scenario::built_in},
};

#[test]
fn a_planted_panic_and_a_planted_allocation_are_found() {
    let finding = |decode: fn(&[u8]) -> bool| {
        Target::new("planted", [b"\x03\0\0\0abc"], decode).findings(1000).unwrap_err()
    };
    let trusts_its_length = |bytes: &[u8]| bytes.is_empty() || bytes[usize::from(bytes[0])] < 9;
    assert!(finding(trusts_its_length).contains("out of bounds"));
    let reserves = |bytes: &[u8]| {
        let length = bytes.first_chunk().map_or(0, |&it| u32::from_le_bytes(it) % (1 << 26));
        black_box(Vec::<u8>::with_capacity(length as usize)).is_empty()
    };
    assert!(finding(reserves).contains("allocates"));
}

/// Under bincode's own limit alone, these five bytes allocate 64 MiB.
#[test]
fn a_frame_allocates_no_more_than_its_size_can_account_for() {
    let mut target = Target::new("", [b""], |bytes| frame::decode::<String>(bytes).is_ok());
    assert_eq!(target.attempt(b"\xfc\x00\x00\xff\x03"), Ok(false));
}

#[test]
fn cbor_of_any_shape() {
    let value = serde_json::json!({ "a": [1, -2, 3.5, null, true, "téxt"], "b": { "c": [[[]]] } });
    let tagged_and_streamed = b"\x9f\xc2\x42\x01\x02\x7f\x61a\xff\xbf\x01\x5f\x41a\xff\xff\xff";
    let samples = [cbor::encode(&value).unwrap().to_vec(), tagged_and_streamed.into()];
    let decode = |bytes: &[u8]| {
        let _ = cbor::decode::<serde_json::Value>(bytes);
        let _ = cbor::decode::<serde::de::IgnoredAny>(bytes);
        cbor::decode::<ciborium::Value>(bytes).inspect(|it| drop(cbor::encode(it))).is_ok()
    };
    Target::new("CBOR", samples, decode).fuzz(3000);
}

#[test]
fn durations_and_sizes() {
    let durations = ["500ms", "1.5s", "1m 30s", "2h5m", "1year 2months 3d 1ns", "1s 1000ms 500us"];
    let duration = |bytes: &[u8]| units::duration::parse(&String::from_utf8_lossy(bytes)).is_ok();
    Target::new("durations", durations, duration).fuzz(3000);
    let size = |bytes: &[u8]| units::size::parse(&String::from_utf8_lossy(bytes)).is_ok();
    Target::new("sizes", ["256MiB", "1 GB", "1.5kb", "12", "3B"], size).fuzz(3000);
}

#[test]
fn scenarios() {
    let parse = |bytes: &[u8]| {
        let parsed = Scenario::parse("fuzzed", &String::from_utf8_lossy(bytes), &[]);
        parsed.map_err(|error| error.to_string()).is_ok()
    };
    Target::new("scenarios", built_in().map(|(_, text)| text), parse).fuzz(500);
}

#[cfg(feature = "forecast")]
#[test]
fn load_histories() {
    use crate::capacity::{CsvOptions, History};
    let samples = [
        "time,load,memory\n2024-01-13T22:00:00Z,1500.5,2 GiB\n2024-01-13T23:00:00+00:00,20,3 GiB\n",
        "sep=;\nZeit;Last\n13.01.2024 22:00;1.500,5\n13.01.2024 23:00;20\n",
        "Time\trate\n1705183200\t1500,5\n1705186800\t20\n",
        ",Date,Time,host,rate\n0,1/13/2024,10:00 PM,a,1500.5\n1,1/13/2024,11:00 PM,a,20\n",
        "Series;Time;Value\nrate;1705183200000;1500.5\nrate;1705186800000;20\n",
        "Time,rate\n13-Jan-24 22:00,1000\n14-Jan-24 22:00,null\n15-Jan-24 22:00,7\n",
    ];
    let read = |bytes: &[u8]| {
        let history = History::from_csv(bytes, &CsvOptions::default());
        history.map(|it| it.to_csv()).map_err(|error| error.to_string()).is_ok()
    };
    Target::new("load histories", samples, read).fuzz(1000);
}
