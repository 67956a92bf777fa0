//! An application's value, as it is stored.

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::{ErrorKind, WorkflowError, limits::PAYLOAD_BYTES_MAX};
use crate::codec::{
    self,
    value::{self, Decode},
};

/// In any of the encodings of [`value`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Payload(pub(super) Bytes);

/// A value that a workflow's code has given, before it is recorded or compared with the history.
pub(super) struct NewPayload {
    pub(super) payload: Payload,
    /// Its [compact description](value::describe_compact), if it may have been recorded so.
    pub(super) compact: Option<Bytes>,
}

impl Payload {
    /// Refuses a value that `decode` cannot read back. `what` names it in an error.
    pub(super) fn of<T: Serialize>(
        what: &str,
        value: &T,
        decode: Decode<T>,
    ) -> Result<Self, WorkflowError> {
        Self::encoded(what, value::encode_for(value, decode, PAYLOAD_BYTES_MAX))?.within_limit(what)
    }

    /// For a value that is not recorded, or that its receiver checks.
    pub(super) fn unchecked(what: &str, value: &impl Serialize) -> Result<Self, WorkflowError> {
        let bytes = value::encode_unchecked_within(value, PAYLOAD_BYTES_MAX);
        Self::encoded(what, bytes)?.within_limit(what)
    }

    /// It may be over the limit.
    pub(super) fn encoded(
        what: &str,
        bytes: Result<Bytes, codec::Error>,
    ) -> Result<Self, WorkflowError> {
        bytes.map(Self).map_err(|error| {
            WorkflowError::of(ErrorKind::Invalid, format!("cannot encode {what}: {error}"))
        })
    }

    pub(crate) fn of_json(json: &[u8]) -> Result<Self, super::Error> {
        Self(value::from_json(json)).within_limit("the body").map_err(super::Error::unsent)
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

    pub(super) fn decode<T: DeserializeOwned>(&self) -> Result<T, String> {
        value::decode(&self.0).map_err(|error| error.to_string())
    }

    /// For people, without knowing its type.
    pub(crate) fn to_json(&self) -> Box<RawValue> {
        value::to_json(&self.0)
    }

    /// As format 1 encoded it.
    pub(super) fn to_compact<T: Serialize>(&self, decode: Decode<T>) -> Option<Self> {
        value::to_compact(&self.0, decode).filter(|it| it.len() <= PAYLOAD_BYTES_MAX).map(Self)
    }

    pub(super) fn reduce_to_fingerprint(&mut self) {
        if let Some(fingerprint) = value::fingerprint(&self.0) {
            self.0 = Bytes::copy_from_slice(&fingerprint.to_be_bytes());
        }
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
