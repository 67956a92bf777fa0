//! An application's value, as it is stored.

use bytes::Bytes;
use ciborium::Value as Cbor;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value as Json;

use super::{ErrorKind, WorkflowError, limits::PAYLOAD_BYTES_MAX};
use crate::codec::cbor;

/// CBOR's tag for embedded JSON. What came over HTTP stays JSON, since serde reads some types
/// differently from the two.
const JSON_MARK: [u8; 3] = [0xD9, 0x01, 0x06];

/// CBOR, or [`JSON_MARK`] and JSON.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Payload(pub(super) Bytes);

impl Payload {
    /// `what` names the value in an error.
    pub(super) fn of<T: Serialize + ?Sized>(what: &str, value: &T) -> Result<Self, WorkflowError> {
        let bytes = cbor::encode(value).map_err(|error| {
            WorkflowError::of(ErrorKind::Invalid, format!("cannot encode {what}: {error}"))
        })?;
        Self(bytes).within_limit(what)
    }

    pub(crate) fn of_json(json: &[u8]) -> Result<Self, super::Error> {
        Self([&JSON_MARK, json].concat().into())
            .within_limit("the body")
            .map_err(super::Error::unsent)
    }

    pub(super) fn within_limit(self, what: &str) -> Result<Self, WorkflowError> {
        if self.len() <= PAYLOAD_BYTES_MAX {
            return Ok(self);
        }
        let cause = format!(
            "{what} has {} bytes, and the limit is {PAYLOAD_BYTES_MAX}; store it elsewhere, and \
             pass a reference",
            self.len()
        );
        Err(WorkflowError::of(ErrorKind::Limit, cause))
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_json(&self) -> bool {
        self.0.starts_with(&JSON_MARK)
    }

    pub(super) fn decode<T: DeserializeOwned>(&self) -> Result<T, String> {
        match self.0.strip_prefix(&JSON_MARK) {
            Some(json) => serde_json::from_slice(json).map_err(|error| error.to_string()),
            None => cbor::decode(&self.0).map_err(|error| error.to_string()),
        }
    }

    /// For people, without knowing its type.
    pub(crate) fn to_json(&self) -> Json {
        match self.is_json() {
            true => self.decode().unwrap_or_default(),
            false => self.decode().map(shown).unwrap_or_default(),
        }
    }

    /// Equal but for the order of maps, which a `HashMap` changes from run to run.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let read = |it: &Self| cbor::decode(&it.0).map(sorted).ok();
        self == other
            || (self.len() == other.len() && read(self).is_some_and(|it| Some(it) == read(other)))
    }
}

fn shown(value: Cbor) -> Json {
    match value {
        Cbor::Map(pairs) => {
            let pairs = pairs.into_iter().map(|(key, value)| match shown(key) {
                Json::String(key) => (key, shown(value)),
                key => (key.to_string(), shown(value)),
            });
            Json::Object(pairs.collect())
        }
        Cbor::Array(items) => items.into_iter().map(shown).collect(),
        Cbor::Tag(_, inner) => shown(*inner),
        plain => serde_json::to_value(plain).unwrap_or_default(),
    }
}

fn sorted(value: Cbor) -> Cbor {
    match value {
        Cbor::Map(pairs) => {
            let mut pairs: Vec<_> = pairs.into_iter().map(|(key, it)| (key, sorted(it))).collect();
            pairs.sort_by_cached_key(|(key, _)| cbor::encode(key).ok());
            Cbor::Map(pairs)
        }
        Cbor::Array(items) => Cbor::Array(items.into_iter().map(sorted).collect()),
        plain => plain,
    }
}

pub(super) fn to_hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

pub(super) fn from_hex(text: &str) -> Option<Vec<u8>> {
    let digit = |byte: u8| char::from(byte).to_digit(16).map(|digit| digit as u8);
    let pairs = text.as_bytes().chunks(2);
    pairs.map(|pair| Some((digit(pair[0])? << 4) | digit(*pair.get(1)?)?)).collect()
}
