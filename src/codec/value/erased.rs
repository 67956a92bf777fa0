//! Trait objects for a value of any type.
//!
//! Only these few methods are compiled for each of a user's types. The logic that chooses among the
//! encodings is compiled once.

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    read::Reader,
    write::{self, Style, Writer, Written},
};
use crate::codec::{Error, cbor, scratch::CopyOut};

/// A value that can be written in each of the encodings.
pub(super) trait Source {
    fn serialize_to(&self, writer: &mut Writer<'_>) -> Result<(), Error>;
    fn to_compact(&self) -> Result<Bytes, Error>;
    fn to_json(&self) -> serde_json::Result<Vec<u8>>;
}

impl dyn Source + '_ {
    pub(super) fn write(&self, style: Style, copy: CopyOut) -> Result<Written, Error> {
        write::write(&|writer| self.serialize_to(writer), style, copy)
    }
}

impl<T: Serialize + ?Sized> Source for &T {
    fn serialize_to(&self, writer: &mut Writer<'_>) -> Result<(), Error> {
        T::serialize(self, writer)
    }

    fn to_compact(&self) -> Result<Bytes, Error> {
        cbor::encode::<T>(self)
    }

    fn to_json(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec::<T>(self)
    }
}

/// A place that each of the encodings can be read into. It is filled by a read that succeeds.
pub(super) trait Destination {
    fn read(&mut self, reader: &mut Reader<'_>) -> Result<(), Error>;
    fn read_compact(&mut self, cbor: &[u8]) -> Result<(), Error>;
    fn read_json(&mut self, json: &[u8]) -> serde_json::Result<()>;
}

impl<T: DeserializeOwned> Destination for Option<T> {
    fn read(&mut self, reader: &mut Reader<'_>) -> Result<(), Error> {
        *self = Some(T::deserialize(reader)?);
        Ok(())
    }

    fn read_compact(&mut self, cbor: &[u8]) -> Result<(), Error> {
        *self = Some(cbor::decode(cbor)?);
        Ok(())
    }

    fn read_json(&mut self, json: &[u8]) -> serde_json::Result<()> {
        *self = Some(serde_json::from_slice(json)?);
        Ok(())
    }
}

/// Decodes bytes as the type that will read them, and lends the result to a callback.
#[derive(Clone, Copy)]
pub(super) struct ReadBack<'a>(pub(super) &'a DecodeAndLend<'a>);

type DecodeAndLend<'a> = dyn Fn(&[u8], &mut dyn FnMut(&dyn Source)) -> Result<(), Error> + 'a;

impl ReadBack<'_> {
    pub(super) fn check(self, bytes: &[u8]) -> Result<(), Error> {
        (self.0)(bytes, &mut |_| {})
    }

    /// What `inspect` says of the value that is read from `bytes`.
    pub(super) fn inspect<T: Default>(
        self,
        bytes: &[u8],
        inspect: impl Fn(&dyn Source) -> T,
    ) -> Result<T, Error> {
        let mut result = T::default();
        (self.0)(bytes, &mut |value| result = inspect(value))?;
        Ok(result)
    }
}
