//! Seeded properties of both encodings.

use std::collections::BTreeMap;

use bytes::Bytes;
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::{Error, cbor, frame};

/// Every shape of serde's data model that messages use.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Unit,
    Numbers(u64, i64, f64),
    Text(String),
    Blob(Bytes),
    Fields { flag: bool, inner: Option<Box<Tree>> },
    List(Vec<Tree>),
    Map(BTreeMap<u32, Tree>),
}

fn tree(rng: &mut Rng, depth: u8) -> Tree {
    // Shifted, so that every width of a variable-length integer occurs.
    let shift = rng.u32(..64);
    let length = rng.usize(..40);
    match rng.u8(..if depth == 0 { 4 } else { 7 }) {
        0 => Tree::Unit,
        1 => Tree::Numbers(rng.u64(..) >> shift, rng.i64(..) >> shift, rng.f64()),
        2 => Tree::Text((0..length).map(|_| rng.char(..)).collect()),
        3 => Tree::Blob((0..length * 8).map(|_| rng.u8(..)).collect()),
        4 => {
            let inner = rng.bool().then(|| Box::new(tree(rng, depth - 1)));
            Tree::Fields { flag: rng.bool(), inner }
        }
        5 => Tree::List((0..length / 8).map(|_| tree(rng, depth - 1)).collect()),
        _ => Tree::Map((0..length / 8).map(|_| (rng.u32(..), tree(rng, depth - 1))).collect()),
    }
}

type Decode = fn(&[u8]) -> Result<Tree, Error>;

fn for_each_encoding(property: impl Fn(&mut Rng, &Tree, Vec<u8>, Decode, u64)) {
    for seed in 0..500 {
        let mut rng = Rng::with_seed(seed);
        let value = tree(&mut rng, 4);
        property(&mut rng, &value, cbor::encode(&value).unwrap().into(), cbor::decode, seed);
        property(&mut rng, &value, frame::encode(&value).into(), frame::decode, seed);
    }
}

#[test]
fn any_value_reads_back_exactly() {
    for_each_encoding(|_, value, bytes, decode, seed| {
        assert_eq!(decode(&bytes).as_ref(), Ok(value), "seed {seed}");
    });
}

#[test]
fn a_value_that_is_cut_short_or_followed_by_more_is_refused() {
    for_each_encoding(|rng, _, mut bytes, decode, seed| {
        for length in [0, rng.usize(..bytes.len()), bytes.len() - 1] {
            assert!(decode(&bytes[..length]).is_err(), "seed {seed}, {length} bytes");
        }
        bytes.push(rng.u8(..));
        assert!(decode(&bytes).is_err(), "seed {seed}");
    });
}

#[test]
fn damage_gives_another_value_or_an_error_that_says_why_and_never_a_panic() {
    for_each_encoding(|rng, _, mut bytes, decode, seed| {
        for _ in 0..8 {
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
            assert!(decode(&bytes).err().is_none_or(|it| !it.0.is_empty()), "seed {seed}");
        }
    });
}
