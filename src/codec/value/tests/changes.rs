//! Values that can be read back, but not as they were written.

use std::fmt::Debug;

use serde::Deserializer;

use super::*;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Optional<T> {
    #[serde(flatten)]
    part: Option<T>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Samples {
    List(Vec<u32>),
    Text(String),
    Packed(Bytes),
}

#[track_caller]
fn is_refused_at<T: Serialize + DeserializeOwned + Debug>(path: &str, value: T) {
    let error = round_trip(&value).unwrap_err();
    assert!(error.0.contains(&format!(" {path}: ")), "{error}");
}

#[test]
fn a_flattened_option_is_not_lost_to_the_compact_encoding() {
    let peer = Some(Peer { ip: [10, 0, 0, 7].into(), detail: Shape::Empty });
    let visit = Visit { ids: vec![Id(7); 100], peer };
    let whole = encode(&visit).unwrap();
    assert!(to_compact(&whole, decode::<Visit>).is_none());
    assert_eq!(encode_within(&visit, whole.len() - 1), Ok(whole));
}

#[test]
fn a_flattened_option_with_a_wide_number_is_refused() {
    #[derive(Debug, Serialize, Deserialize)]
    struct Money {
        amount: u128,
    }
    is_refused_at("[1].amount", [None, Some(Money { amount: 5 })].map(|part| Optional { part }));
}

#[test]
fn a_flattened_option_that_lacks_a_field_is_refused() {
    #[derive(Debug, Serialize, Deserialize)]
    struct Product {
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tags: Vec<u8>,
        name: String,
    }
    is_refused_at("name", Optional { part: Some(Product { tags: Vec::new(), name: "a".into() }) });
}

#[test]
fn bytes_that_no_encoding_brings_back_are_refused_unless_json_does_the_same() {
    let packed = || Samples::Packed("a".into());
    assert_eq!(round_trip(&packed()), Ok(Samples::List(vec![97])));
    is_refused_at("[0]", (packed(), BTreeMap::from([((1, 2), 3)])));
}

#[test]
fn a_number_as_a_key_is_not_taken_for_a_field() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Parsed {
        Point { x: Shape },
        Map(#[serde(deserialize_with = "parsed_keys")] BTreeMap<u32, Shape>),
    }
    let map = || BTreeMap::from([(0, Shape::Empty)]);
    assert_eq!(round_trip(&Parsed::Map(map())), Ok(Parsed::Map(map())));
    is_refused_at("0", Overlapping::Numbered(map()));
}

#[test]
fn an_id_beside_a_name_in_an_untagged_enum_stays_an_id_as_in_format_1() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Who {
        Name(String),
        Id(#[serde(deserialize_with = "from_bytes")] Id),
    }
    /// A `Uuid` takes bytes from any reader.
    fn from_bytes<'de, D: Deserializer<'de>>(from: D) -> Result<Id, D::Error> {
        Ok(Id(u128::from_be_bytes(Bytes::deserialize(from)?[..].try_into().unwrap())))
    }
    assert_eq!(round_trip(&Who::Id(Id(u128::MAX))), Ok(Who::Id(Id(u128::MAX))));
}

#[test]
fn what_a_type_changes_by_its_own_design_is_accepted() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Lossy {
        #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
        cached: Option<u8>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        twice: Option<Option<u8>>,
        #[serde(default, skip_serializing_if = "String::is_empty", deserialize_with = "trimmed")]
        note: String,
        #[serde(flatten)]
        absent: Option<Peer>,
        #[serde(flatten)]
        first_fit: Size,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Size {
        Round { radius: u8 },
        Flat { width: u8 },
        Deep { width: u8, depth: u8 },
    }
    fn trimmed<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
        Ok(String::deserialize(from)?.trim().into())
    }
    let lossy = || Lossy {
        cached: Some(1),
        twice: Some(None),
        note: " ".into(),
        absent: None,
        first_fit: Size::Deep { width: 1, depth: 2 },
    };
    let by_json = || serde_json::from_value(serde_json::to_value(lossy()).unwrap()).unwrap();
    assert_eq!(round_trip(&lossy()), Ok(by_json()));
    let present = |part| Optional { part: Some(part) };
    assert_eq!(round_trip(&present(lossy())), Ok(present(by_json())));
    let beyond_json = |value| BTreeMap::from([((1, 2), value)]);
    assert_eq!(round_trip(&beyond_json(lossy())), Ok(beyond_json(by_json())));
}

#[test]
fn only_the_variant_for_all_others_drops_content() {
    #[derive(Debug, PartialEq, Deserialize)]
    enum State {
        Paid,
        #[serde(other)]
        Unknown,
    }
    let read = |name, content: Option<u8>| {
        decode::<State>(&encode_unchecked(&BTreeMap::from([(name, content)])).unwrap())
    };
    assert_eq!(read("Refunded", Some(5)), Ok(State::Unknown));
    assert_eq!(read("Paid", None), Ok(State::Paid));
    assert!(read("Paid", Some(5)).is_err());
}

#[test]
fn a_set_beside_raw_json_has_no_order() {
    let raw = || RawValue::from_string("1".into()).unwrap();
    let [first, again] =
        [(); 2].map(|()| encode(&(raw(), HashSet::<u8>::from_iter(0..30))).unwrap());
    assert!(is_same(&first, &again) && fingerprint(&first) == fingerprint(&again));
}
