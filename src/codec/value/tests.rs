//! Properties of the encodings of values, over generated shapes.

mod changes;
mod paths;

use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Bytes;
use fastrand::Rng;
use serde::{Deserialize, Serialize, Serializer, de::DeserializeOwned, ser::SerializeSeq};
use serde_json::value::RawValue;

use super::{
    codes::{DEPTH_MAX, READABLE_MARK},
    *,
};
use crate::codec::{Error, cbor, shapes::*};

const SEEDS: u64 = 3000;

fn round_trip<T: Serialize + DeserializeOwned>(value: &T) -> Result<T, Error> {
    Ok(decode(&encode(value)?).expect("what was accepted can be read"))
}

#[test]
fn what_survives_json_or_format_1_is_accepted_and_nothing_comes_back_changed() {
    let mut in_json = 0;
    let mut beyond_json = 0;
    let mut refused = 0;
    for seed in 0..SEEDS {
        let shape = Shape::of_seed(seed);
        let old = cbor::encode(&shape).and_then(|it| cbor::decode::<Shape>(&it));
        match round_trip(&shape) {
            Ok(back) if shape.survives_json() => {
                assert_eq!(back, shape, "seed {seed}");
                if is_readable(&encode(&shape).unwrap()) {
                    assert_eq!(encode_unchecked(&shape), encode(&shape), "seed {seed}");
                }
                in_json += 1;
            }
            Ok(back) => {
                assert_eq!(back, shape, "seed {seed}");
                beyond_json += 1;
            }
            Err(error) => {
                assert!(!shape.survives_json() && old != Ok(shape), "seed {seed}: {error}");
                refused += 1;
            }
        }
    }
    assert!([in_json, beyond_json, refused].iter().all(|count| *count > SEEDS / 50));
}

#[test]
fn a_value_is_shown_as_serde_json_writes_it() {
    for seed in 0..SEEDS {
        let shape = Shape::of_seed(seed);
        if let Ok(json) = serde_json::to_string(&shape) {
            assert_eq!(to_json(&encode_unchecked(&shape).unwrap()).get(), json, "seed {seed}");
            let spaced = serde_json::to_vec_pretty(&shape).unwrap();
            assert_eq!(to_json(&from_json(&spaced)).get(), json, "seed {seed}");
        }
    }
    let pairs = BTreeMap::from([((1, "a"), f64::NAN)]);
    assert_eq!(to_json(&encode_unchecked(&pairs).unwrap()).get(), r#"{"[1,\"a\"]":null}"#);
    let old = cbor::encode(&(u128::MAX, i128::MIN, -1.5, 6e-8_f32, 0.5_f64.powi(24))).unwrap();
    let expected = (u128::MAX, i128::MIN, -1.5, f64::from(6e-8_f32), 0.5_f64.powi(24));
    assert_eq!(to_json(&old).get(), serde_json::to_string(&expected).unwrap());
}

#[test]
fn values_are_the_same_exactly_if_they_are_equal_in_either_encoding() {
    let mut unequal = 0;
    for seed in 0..SEEDS {
        let [first, again] = [seed, seed].map(Shape::of_seed);
        let other = Shape::mutated(seed);
        unequal += u64::from(first != other);
        let new = |shape| encode_unchecked(shape).unwrap();
        assert_eq!(fingerprint(&new(&first)), fingerprint(&new(&again)), "seed {seed}");
        assert!(is_same(&new(&first), &new(&again)), "seed {seed}");
        assert_eq!(is_same(&new(&first), &new(&other)), first == other, "seed {seed}");
        let repeats_old =
            |it| is_same(&describe_compact(it).unwrap(), &cbor::encode(&first).unwrap());
        assert_eq!(
            (repeats_old(&again), repeats_old(&other)),
            (true, first == other),
            "seed {seed}"
        );
    }
    assert!(unequal > SEEDS / 4, "{unequal}");
}

#[test]
fn a_set_has_no_order_and_a_list_beside_or_within_it_has() {
    let value = |inner: [u8; 2], beside: [u8; 2]| {
        let set: HashSet<Vec<u8>> = (10..30).map(|it| vec![it]).chain([inner.into()]).collect();
        (set, Vec::from(beside))
    };
    let first = value([1, 2], [3, 4]);
    let new = encode(&first).unwrap();
    let old = cbor::encode(&first).unwrap();
    for (inner, beside, is_equal) in
        [([1, 2], [3, 4], true), ([2, 1], [3, 4], false), ([1, 2], [4, 3], false)]
    {
        let other = value(inner, beside);
        assert_eq!(fingerprint(&encode(&other).unwrap()) == fingerprint(&new), is_equal);
        assert_eq!(is_same(&describe_compact(&other).unwrap(), &old), is_equal);
    }
}

#[test]
fn fingerprints_never_change() {
    let value = (HashMap::from([("a", -1), ("b", 2)]), HashSet::from([1, 2]), 0.5, (), true);
    let json = from_json(br#"{"a": [1, "b", null]}"#);
    let hashes = [encode_unchecked(&value).unwrap(), json].map(|it| fingerprint(&it).unwrap());
    assert_eq!(hashes, [11757816106184568970, 4039512320940057090]);
}

#[test]
fn a_wide_number_under_flatten_is_refused_with_its_path() {
    #[derive(Debug, Serialize, Deserialize)]
    struct Account {
        #[serde(flatten)]
        money: Money,
    }
    #[derive(Debug, Serialize, Deserialize)]
    struct Money {
        amount: u128,
    }
    for amount in [1, u128::MAX] {
        let error = encode(&vec![Account { money: Money { amount } }]).unwrap_err();
        assert!(error.0.contains("[0].amount: ") && error.0.contains("128"), "{error}");
    }
}

#[test]
fn it_nests_as_deeply_as_json_and_no_input_exhausts_the_stack() {
    let nested = |depth| (0..depth).fold(serde_json::json!(1), |it, _| serde_json::json!([it]));
    assert!(serde_json::from_str::<serde_json::Value>(&nested(DEPTH_MAX + 1).to_string()).is_err());
    assert_eq!(round_trip(&nested(DEPTH_MAX)), Ok(nested(DEPTH_MAX)));
    let error = encode(&nested(DEPTH_MAX + 1)).unwrap_err();
    assert!(error.0.starts_with("[0][0]") && error.0.contains("nested deeper"), "{error}");

    let deep = [&[READABLE_MARK][..], &[0x81; 100_000]].concat();
    assert!(decode::<serde_json::Value>(&deep).unwrap_err().0.contains("nested deeper"));
    assert_eq!((to_json(&deep).get(), fingerprint(&deep)), ("null", None));
    let keys_in_keys = [&[READABLE_MARK][..], &[0xA1; 100], &[0; 101]].concat();
    assert_eq!(to_json(&keys_in_keys).get(), "null");
}

#[test]
fn what_only_json_can_hold_is_kept_as_json() {
    struct Miscounted;
    impl Serialize for Miscounted {
        fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
            let mut list = to.serialize_seq(Some(5))?;
            list.serialize_element(&1)?;
            list.end()
        }
    }
    assert_eq!(decode(&encode_unchecked(&Miscounted).unwrap()), Ok(vec![1]));

    let raw = RawValue::from_string("[1, 2.50]".into()).unwrap();
    assert_eq!(round_trip(&raw).unwrap().get(), raw.get());
    assert!(encode(&(raw, Some(f64::NAN))).is_err(), "NaN would come back as `None`");
}

#[test]
fn bytes_and_a_list_in_one_untagged_enum_stay_apart_as_in_format_1() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Samples {
        List(Vec<u32>),
        Packed(Bytes),
    }
    for samples in [Samples::List(vec![1]), Samples::Packed("text".into())] {
        assert_eq!(round_trip(&samples), Ok(samples));
    }
}

#[test]
fn a_value_that_fits_its_limit_only_as_format_1_wrote_it_is_written_so() {
    let ids = vec![Id(7); 100];
    let readable = encode(&ids).unwrap();
    let compact = cbor::encode(&ids).unwrap();
    let shrunk = |limit| encode_within(&ids, limit).unwrap();
    assert_eq!([readable.len(), compact.len()].map(shrunk), [readable, compact]);
}

#[test]
fn a_value_just_over_its_limit_is_shrunk_unchanged_or_not_at_all() {
    let mut shrunk = 0;
    for seed in 0..SEEDS {
        let value = || (vec![Id(7); 9], Shape::of_seed(seed));
        let Ok(whole) = encode(&value()) else { continue };
        let bytes = encode_within(&value(), whole.len() - 1).unwrap();
        assert_eq!(decode(&bytes), Ok(value()), "seed {seed}");
        // One that was compact already makes room by dropping its fingerprint.
        assert!(!is_readable(&whole) || fingerprint(&bytes) == fingerprint(&whole), "seed {seed}");
        let resent = to_compact(&whole, decode::<(Vec<Id>, Shape)>);
        assert!(resent.is_none_or(|it| decode(&it) == Ok(value())), "seed {seed}");
        shrunk += u64::from(bytes.len() < whole.len());
    }
    assert!(shrunk > SEEDS / 4, "{shrunk}");
}

#[test]
fn a_unit_in_a_tagged_variant_that_format_1_acknowledged_can_now_be_read() {
    let old = cbor::encode(&Internal::Holds { inner: Shape::Unit((), Marker) }).unwrap();
    assert!(cbor::decode::<Internal>(&old).is_err());
    assert_eq!(decode(&old), Ok(Internal::Holds { inner: Shape::Unit((), Marker) }));
}

#[test]
fn damage_gives_another_value_or_an_error_and_never_a_panic() {
    for seed in 0..SEEDS / 5 {
        let mut bytes = encode_unchecked(&Shape::of_seed(seed)).unwrap().to_vec();
        let mut rng = Rng::with_seed(seed);
        assert!(decode::<Shape>(&bytes[..rng.usize(..bytes.len())]).is_err(), "seed {seed}");
        for _ in 0..4 {
            let at = rng.usize(..bytes.len().min(100));
            bytes[at] = rng.u8(..);
            let _ = (decode::<Shape>(&bytes), to_json(&bytes), fingerprint(&bytes));
        }
    }
}

#[test]
fn bytes_that_are_read_as_a_list_are_given_as_u8() {
    #[derive(Debug, PartialEq)]
    struct OnlyU8(u8);
    impl serde::de::Visitor<'_> for OnlyU8 {
        type Value = Self;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a u8")
        }

        fn visit_u8<E>(self, byte: u8) -> Result<Self, E> {
            Ok(Self(byte))
        }
    }
    impl<'de> Deserialize<'de> for OnlyU8 {
        fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
            from.deserialize_u8(Self(0))
        }
    }
    let bytes = encode(&(Bytes::from_static(&[1, 200]), true)).unwrap();
    assert_eq!(decode(&bytes), Ok((vec![OnlyU8(1), OnlyU8(200)], true)));
    assert!(decode::<((u8,), bool)>(&encode(&(Bytes::from("ab"), true)).unwrap()).is_err());
}
