//! The fields that errors name, compared with those that serde_path_to_error tracks.

use serde::Deserializer;
use serde_json::{Value, json};

use super::*;
use crate::codec::value::read::Reader;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(dead_code)]
struct Basket {
    items: Vec<Line>,
    by_name: BTreeMap<String, (u8, Option<Line>)>,
    #[serde(deserialize_with = "embedded")]
    embedded: u8,
    last: Choice,
}

#[derive(Debug, Deserialize)]
#[allow(dead_code)]
enum Line {
    Gift,
    Counted(u8),
    Priced { cents: u16, choices: Vec<Choice> },
}

#[derive(Debug, Deserialize)]
#[serde(untagged)]
#[allow(dead_code)]
enum Choice {
    Flag(bool),
    Named { name: String },
}

/// Its errors have a position of their own.
fn embedded<'de, D: Deserializer<'de>>(from: D) -> Result<u8, D::Error> {
    serde_json::from_str(&String::deserialize(from)?).map_err(serde::de::Error::custom)
}

/// The JSON pointer of every part of `value`.
fn pointers(value: &Value, at: &str) -> Vec<String> {
    let parts: Vec<_> = match value {
        Value::Array(items) => (0..items.len()).map(|it| it.to_string()).zip(items).collect(),
        Value::Object(fields) => fields.keys().cloned().zip(fields.values()).collect(),
        _ => Vec::new(),
    };
    let within = parts.iter().flat_map(|(key, part)| pointers(part, &format!("{at}/{key}")));
    within.chain([at.into()]).collect()
}

#[track_caller]
fn assert_same_path<'a>(bytes: &[u8], tracked: impl Deserializer<'a>) {
    let expected = serde_path_to_error::deserialize::<_, Basket>(tracked).err().map(|error| {
        match error.path().iter().next() {
            Some(_) => error.to_string(),
            None => error.inner().to_string(),
        }
    });
    let found = decode::<Basket>(bytes).err().map(|error| error.0);
    assert_eq!(found, expected, "{}", to_json(bytes));
}

#[test]
fn an_error_names_the_field_wherever_it_is() {
    let priced = json!({"Priced": {"cents": 5, "choices": [true, {"name": "a]\"},"}, false]}});
    let basket = json!({
        "items": ["Gift", {"Counted": 12}, priced],
        "by_name": {"a\"b": [1, null], "c": [2, priced]},
        "embedded": "7",
        "last": {"name": "x"},
    });
    let faults = [
        json!(null),
        json!(70000),
        json!("x"),
        json!([]),
        json!([[1]]),
        json!({}),
        json!({"x": 1}),
    ];
    for pointer in pointers(&basket, "") {
        for fault in &faults {
            let mut basket = basket.clone();
            *basket.pointer_mut(&pointer).unwrap() = fault.clone();
            let cbor = encode(&basket).unwrap();
            let mut reader = Reader::new(&cbor[1..], true);
            assert_same_path(&cbor, &mut reader);
            for json in [format!("{basket}"), format!("{basket:#}")] {
                let mut reader = serde_json::Deserializer::from_str(&json);
                assert_same_path(&from_json(json.as_bytes()), &mut reader);
            }
        }
    }
}

#[test]
fn an_error_in_writing_names_the_field() {
    let before_1970 = std::time::UNIX_EPOCH - std::time::Duration::from_secs(1);
    let value =
        BTreeMap::from([("a".to_owned(), vec![]), ("b".to_owned(), vec![None, Some(before_1970)])]);
    assert!(encode(&value).is_err_and(|error| error.0.starts_with("b[1]: ")));
}

#[test]
fn long_json_is_parsed_only_a_few_times_for_its_path() {
    fn probe<T: DeserializeOwned + std::fmt::Debug>(json: &str) -> String {
        let error = serde_json::from_str::<T>(json).unwrap_err();
        let mut parses = 0;
        let path = crate::codec::value::path::in_json(json.as_bytes(), &error, &mut |start| {
            parses += 1;
            serde_json::from_slice::<T>(start).map(drop)
        });
        assert!(parses <= 4, "{parses}");
        path
    }
    let flags = "true, ".repeat(10_000);
    assert_eq!(probe::<Choice>(&format!("[{flags}7]")), "");
    assert_eq!(probe::<Vec<bool>>(&format!("[{flags}7]")), "[10000]");
    assert_eq!(probe::<Vec<Choice>>(&format!("[{flags}700,\n          true]")), "[10000]");
    assert_eq!(probe::<Vec<Choice>>(&format!("[{flags}{{}}\n          ]")), "[10000]");
    let wrong_position =
        format!(r#"{{"items": [{}"Gift"], "embedded": "x"}}"#, r#""Gift","#.repeat(10_000));
    assert_eq!(probe::<Basket>(&wrong_position), "");
}
