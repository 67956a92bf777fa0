//! Whether two encoded values are equal. The order of a map or a `HashSet` changes from run to run
//! and does not count. That of any other sequence does.
//!
//! Values are compared by hashes, which need no memory. Request keys store them, so what
//! [`fingerprint`] gives must never change.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    codes::{DEPTH_MAX, Encoded, split_fingerprint},
    read::{Item, Length, Reader},
    show::to_json,
};
use crate::codec::Error;

// The seeds of hashes, which keep apart items of different kinds.
const NULL: u64 = 1;
const BOOL: u64 = 2;
const POSITIVE: u64 = 3;
const NEGATIVE: u64 = 4;
const FLOAT: u64 = 5;
const TEXT: u64 = 6;
const BYTES: u64 = 7;
const SEQUENCE: u64 = 8;
const SET: u64 = 9;
const MAP: u64 = 10;
const JSON_SCALAR: u64 = 11;

/// The same for equal values of one encoding. `None` for a compact one that carries none: that is
/// the library's own encoding too, and is compared as it is.
pub(crate) fn fingerprint(bytes: &[u8]) -> Option<u64> {
    split_fingerprint(bytes).map(|(carried, _)| carried).or_else(|| match Encoded::of(bytes) {
        Encoded::Readable(cbor) => hash_cbor(cbor),
        Encoded::Json(json) => hash_json(serde_json::from_slice(json).ok()?, false, 0),
        Encoded::Compact(_) => None,
    })
}

pub(super) fn hash_cbor(cbor: &[u8]) -> Option<u64> {
    Hasher::default().whole(cbor)
}

/// Where `new` has a set, the sequence in `old` counts as one.
pub(crate) fn is_same(new: &[u8], old: &[u8]) -> bool {
    let is_carried = split_fingerprint(new).or(split_fingerprint(old)).is_some();
    if new == old || (is_carried && fingerprint(new) == fingerprint(old)) {
        return true;
    }
    match (Encoded::of(new), Encoded::of(old)) {
        (Encoded::Readable(new), Encoded::Readable(old))
        | (Encoded::Compact(new), Encoded::Compact(old)) => {
            let mut hasher = Hasher::default();
            hasher.whole(new).is_some_and(|new| Some(new) == hasher.whole(old))
        }
        (Encoded::Compact(_), _) | (_, Encoded::Compact(_)) => false,
        _ => is_same_json(new, old, false),
    }
}

/// For two values that are not [the same](is_same).
pub(crate) fn differs_only_in_order(new: &[u8], old: &[u8]) -> bool {
    is_same_json(new, old, true)
}

fn is_same_json(new: &[u8], old: &[u8], ignores_order: bool) -> bool {
    let hash = |bytes| hash_json(&to_json(bytes), ignores_order, 0);
    hash(new).is_some_and(|new| Some(new) == hash(old))
}

#[derive(Default)]
struct Hasher {
    /// The places at which it has seen sets. A place is a hash of the keys and indexes that lead there.
    sets: BTreeSet<u64>,
}

impl Hasher {
    fn whole(&mut self, cbor: &[u8]) -> Option<u64> {
        Reader::new(cbor, true).whole(|reader| self.item(reader, 0)).ok()
    }

    fn item(&mut self, reader: &mut Reader<'_>, place: u64) -> Result<u64, Error> {
        let hash = xxh3_64_with_seed;
        let float = |it: f64| hash(&if it.is_nan() { [0xFF; 8] } else { it.to_be_bytes() }, FLOAT);
        Ok(match reader.item()? {
            Item::Null => hash(&[], NULL),
            Item::Bool(flag) => hash(&[flag.into()], BOOL),
            Item::Positive(number) => hash(&u128::from(number).to_be_bytes(), POSITIVE),
            Item::BigPositive(number) => hash(&number.to_be_bytes(), POSITIVE),
            Item::Negative(number) => hash(&i128::from(number).to_be_bytes(), NEGATIVE),
            Item::BigNegative(number) => hash(&number.to_be_bytes(), NEGATIVE),
            Item::Single(number) => float(number.into()),
            Item::Double(number) => float(number),
            Item::Text(text) => hash(text.as_bytes(), TEXT),
            Item::Bytes(bytes) => hash(bytes, BYTES),
            Item::Array(left) if !self.sets.contains(&place) => {
                reader.nested(|reader| self.sequence(reader, left, place))?
            }
            Item::Array(left) | Item::Set(left) => {
                self.sets.insert(place);
                reader.nested(|reader| self.set(reader, left, place))?
            }
            Item::Map(left) => reader.nested(|reader| self.map(reader, left, place))?,
        })
    }

    fn sequence(&mut self, from: &mut Reader<'_>, mut left: Length, at: u64) -> Result<u64, Error> {
        let mut hash = SEQUENCE;
        let mut index = 0;
        while from.has_next(&mut left) {
            hash = join(hash, self.item(from, join(at, index))?);
            index += 1;
        }
        Ok(hash)
    }

    fn set(&mut self, from: &mut Reader<'_>, mut left: Length, at: u64) -> Result<u64, Error> {
        let mut sum = 0_u64;
        while from.has_next(&mut left) {
            sum = sum.wrapping_add(join(SET, self.item(from, join(at, u64::MAX))?));
        }
        Ok(join(SET, sum))
    }

    fn map(&mut self, from: &mut Reader<'_>, mut left: Length, at: u64) -> Result<u64, Error> {
        let mut sum = 0_u64;
        while from.has_next(&mut left) {
            let key = self.item(from, join(at, u64::MAX))?;
            sum = sum.wrapping_add(join(key, self.item(from, join(at, key))?));
        }
        Ok(join(MAP, sum))
    }
}

/// Numbers count as they are written, since parsing would round large ones.
fn hash_json(json: &RawValue, ignores_order: bool, depth: usize) -> Option<u64> {
    let json = json.get();
    let inner = |json| hash_json(json, ignores_order, depth + 1);
    match json.as_bytes().first()? {
        _ if depth > DEPTH_MAX => None,
        b'"' => {
            Some(xxh3_64_with_seed(serde_json::from_str::<String>(json).ok()?.as_bytes(), TEXT))
        }
        b'{' => {
            let sorted: BTreeMap<String, &RawValue> = serde_json::from_str(json).ok()?;
            sorted.into_iter().try_fold(MAP, |hash, (key, value)| {
                Some(join(xxh3_64_with_seed(key.as_bytes(), hash), inner(value)?))
            })
        }
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
            let mut hashes = items.into_iter().map(inner).collect::<Option<Vec<_>>>()?;
            if ignores_order {
                hashes.sort_unstable();
            }
            Some(hashes.into_iter().fold(SEQUENCE, join))
        }
        _ => Some(xxh3_64_with_seed(json.as_bytes(), JSON_SCALAR)),
    }
}

fn join(first: u64, second: u64) -> u64 {
    xxh3_64_with_seed([first, second].map(u64::to_be_bytes).as_flattened(), 0)
}
