//! Generates users' values. Each of serde's representations is a variant that holds further shapes,
//! so they occur within one another in every order.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
};

use bytes::Bytes;
use fastrand::Rng;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Shape {
    Empty,
    Unit((), Marker),
    Numbers(u64, i64, f32),
    Double(Double),
    Unsigned(u128),
    Signed(i128),
    Text(String),
    Borrowed(Borrowed),
    Blob(Bytes),
    Ip(IpAddr),
    Id(Id),
    Json(serde_json::Value),
    Optional(Option<Box<Shape>>),
    List(Vec<Shape>),
    Set(HashSet<Id>),
    ByText(HashMap<String, Shape>),
    ByNumber(HashMap<i32, Shape>),
    ByIp(BTreeMap<IpAddr, Shape>),
    ByPair(BTreeMap<(u8, bool), Shape>),
    /// The usual way to get numbers as keys through `flatten` in JSON.
    ByParsedKey(#[serde(deserialize_with = "parsed_keys")] BTreeMap<u32, Shape>),
    Internal(Box<Internal>),
    Adjacent(Box<Adjacent>),
    Untagged(Box<Untagged>),
    Flattened(Box<Flattened>),
    Sparse(Sparse),
    Visit(Box<Visit>),
    Overlapping(Box<Overlapping>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Marker;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
pub(crate) enum Internal {
    Bare,
    Unit(()),
    Marked(Marker),
    LoggedIn { ip: IpAddr, nothing: () },
    Holds { inner: Shape },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "t", content = "c")]
pub(crate) enum Adjacent {
    Bare,
    Unit(()),
    Pair(Id, Shape),
    Holds { inner: Shape },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Untagged {
    Nothing,
    Ip(IpAddr),
    Text(String),
    Blob(Bytes),
    Holds { inner: Shape },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Flattened {
    #[serde(flatten)]
    pub(crate) known: Known,
    #[serde(flatten)]
    pub(crate) others: HashMap<String, Shape>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Known {
    pub(crate) id: Id,
    pub(crate) inner: Shape,
}

/// serde gives `None` for a peer that it cannot read.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Visit {
    pub(crate) ids: Vec<Id>,
    #[serde(flatten)]
    pub(crate) peer: Option<Peer>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Peer {
    pub(crate) ip: IpAddr,
    pub(crate) detail: Shape,
}

/// serde takes the key 0 for a struct's first field, so a map may not get as far as its variant.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Overlapping {
    Point { x: Shape },
    Numbered(BTreeMap<u32, Shape>),
}

/// Cannot be read back while it has no tags.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sparse {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) tags: Vec<u8>,
}

/// Equal by its bits.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Double(pub(crate) f64);

impl PartialEq for Double {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

/// Takes only text that the input lends.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct Borrowed(String);

impl<'de> Deserialize<'de> for Borrowed {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        <&str>::deserialize(from).map(|text| Self(text.into()))
    }
}

/// As `uuid::Uuid`: text for people, and bytes otherwise.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Id(pub(crate) u128);

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match to.is_human_readable() {
            true => to.collect_str(&format_args!("id-{:032x}", self.0)),
            false => to.serialize_bytes(&self.0.to_be_bytes()),
        }
    }
}

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let number = if from.is_human_readable() {
            let text = String::deserialize(from)?;
            text.strip_prefix("id-").and_then(|digits| u128::from_str_radix(digits, 16).ok())
        } else {
            Bytes::deserialize(from)?[..].try_into().ok().map(u128::from_be_bytes)
        };
        number.map(Self).ok_or_else(|| D::Error::custom("no id"))
    }
}

pub(crate) fn parsed_keys<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<BTreeMap<u32, Shape>, D::Error> {
    let pairs = BTreeMap::<String, Shape>::deserialize(from)?.into_iter();
    pairs.map(|(key, value)| Ok((key.parse().map_err(D::Error::custom)?, value))).collect()
}

impl Shape {
    pub(crate) fn of_seed(seed: u64) -> Self {
        Self::generate(&mut Rng::with_seed(seed), 3, &Cell::new(-1))
    }

    /// As [`of_seed`](Self::of_seed), with other content in one of its first leaves.
    pub(crate) fn mutated(seed: u64) -> Self {
        Self::generate(&mut Rng::with_seed(seed), 3, &Cell::new((seed % 2) as i32))
    }

    pub(crate) fn survives_json(&self) -> bool {
        let read = serde_json::to_string(self).and_then(|json| serde_json::from_str::<Self>(&json));
        read.is_ok_and(|read| read == *self)
    }

    fn generate(rng: &mut Rng, depth: u8, leaves_to_mutation: &Cell<i32>) -> Self {
        if depth == 0 || rng.u8(..8) == 0 {
            let is_mutated = leaves_to_mutation.replace(leaves_to_mutation.get() - 1) == 0;
            let mut content = Rng::with_seed(rng.u64(..) ^ u64::from(is_mutated));
            return Self::leaf(rng.u8(..26), &mut content);
        }
        let inner = |rng: &mut Rng| Self::generate(rng, depth - 1, leaves_to_mutation);
        let some = 0..rng.u8(..4);
        let text_key = |rng: &mut Rng| format!("key {}", rng.u16(..));
        match rng.u8(..18) {
            0 => Self::Optional(rng.bool().then(|| inner(rng).into())),
            1 => Self::List(some.map(|_| inner(rng)).collect()),
            2 => Self::ByText(some.map(|_| (text_key(rng), inner(rng))).collect()),
            3 => Self::ByNumber(some.map(|_| (rng.i32(..), inner(rng))).collect()),
            4 => Self::ByIp(some.map(|_| (ip(rng), inner(rng))).collect()),
            5 => Self::ByPair(some.map(|_| ((rng.u8(..), rng.bool()), inner(rng))).collect()),
            6 => Self::ByParsedKey(some.map(|_| (rng.u32(..), inner(rng))).collect()),
            7 | 8 => Self::Internal(Internal::Holds { inner: inner(rng) }.into()),
            9 => Self::Adjacent(Adjacent::Pair(Id(rng.u128(..)), inner(rng)).into()),
            10 => Self::Adjacent(Adjacent::Holds { inner: inner(rng) }.into()),
            11 | 12 => Self::Untagged(Untagged::Holds { inner: inner(rng) }.into()),
            13 | 14 => Self::Visit(Box::new(Visit {
                ids: some.map(|_| Id(rng.u128(..))).collect(),
                peer: (rng.u8(..4) > 0).then(|| Peer { ip: ip(rng), detail: inner(rng) }),
            })),
            15 => Self::Overlapping(Box::new(match rng.u8(..3) {
                0 => Overlapping::Point { x: inner(rng) },
                _ => Overlapping::Numbered([(rng.u32(..2), inner(rng))].into()),
            })),
            _ => Self::Flattened(Box::new(Flattened {
                known: Known { id: Id(rng.u128(..)), inner: inner(rng) },
                others: some.map(|_| (text_key(rng), inner(rng))).collect(),
            })),
        }
    }

    fn leaf(kind: u8, rng: &mut Rng) -> Self {
        // Shifted, so that every width of a number occurs.
        let shift = rng.u32(..64);
        let length = [0, 5, 30, 300, 5000][rng.usize(..5)];
        match kind {
            0 => Self::Empty,
            1 => Self::Unit((), Marker),
            2 => Self::Numbers(rng.u64(..) >> shift, rng.i64(..) >> shift, rng.f32()),
            3 => Self::Double(Double(rng.f64() * 100.0)),
            4 => Self::Double(Double(f64::from_bits(rng.u64(..)))),
            5 => Self::Double(Double([f64::NAN, f64::INFINITY, -0.0, 1.0][rng.usize(..4)])),
            6 => Self::Unsigned(rng.u128(..) >> (2 * shift)),
            7 => Self::Signed(rng.i128(..) >> (2 * shift)),
            8 => Self::Text((0..length).map(|_| rng.char(..)).collect()),
            9 => Self::Borrowed(Borrowed("x".repeat(length))),
            10 => Self::Blob((0..length).map(|_| rng.u8(..)).collect()),
            11 => Self::Ip(ip(rng)),
            12 => Self::Id(Id(rng.u128(..))),
            13 => Self::Json(serde_json::json!({"a": [null, rng.f64(), rng.i64(..)], "b": {}})),
            14 => Self::Set((0..rng.u8(..6)).map(|_| Id(rng.u128(..))).collect()),
            15 => Self::Internal(Internal::Bare.into()),
            16 => Self::Internal(Internal::Unit(()).into()),
            17 => Self::Internal(Internal::Marked(Marker).into()),
            18 => Self::Internal(Internal::LoggedIn { ip: ip(rng), nothing: () }.into()),
            19 => Self::Adjacent(Adjacent::Bare.into()),
            20 => Self::Adjacent(Adjacent::Unit(()).into()),
            21 => Self::Untagged(Untagged::Nothing.into()),
            22 => Self::Untagged(Untagged::Ip(ip(rng)).into()),
            23 => Self::Untagged(Untagged::Text("x".repeat(length)).into()),
            24 => Self::Untagged(Untagged::Blob("valid as text".into()).into()),
            _ => Self::Sparse(Sparse { tags: vec![7; rng.usize(..3)] }),
        }
    }
}

fn ip(rng: &mut Rng) -> IpAddr {
    match rng.bool() {
        true => rng.u32(..).to_be_bytes().into(),
        false => rng.u128(..).to_be_bytes().into(),
    }
}
