//! Writes a user's value as CBOR. ciborium cannot ask a type for its human-readable form, and
//! does not tell sets from sequences.

use std::{any::type_name, cell::Cell};

use bytes::Bytes;
use serde::{Serialize, Serializer, ser};

use super::{codes::*, path};
use crate::codec::{
    Error, cbor,
    scratch::{self, CopyOut},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Style {
    Readable,
    /// Readable, with every 128-bit number as a big number, however small it is.
    TaggedWide,
    /// Types' binary forms, and no mark.
    Compact,
}

#[derive(Default)]
pub(super) struct Written {
    pub(super) bytes: Bytes,
    /// It has a map of unknown length, as a struct with flattened fields is.
    pub(super) is_flattened: bool,
    /// It has bytes, a 128-bit number or a key that is no text, which an untagged enum may misread.
    pub(super) may_be_misread: bool,
    /// A type in it asked whether the encoding is for people, as `Uuid` does.
    pub(super) has_two_forms: Cell<bool>,
    /// It has a float, a set or a 128-bit number, which ciborium may write in fewer bytes.
    pub(super) has_longer_item: bool,
    /// It has a NaN or an infinity.
    pub(super) has_non_finite: bool,
    /// It holds serde_json's `RawValue`, or announced a wrong length, which only JSON ignores.
    pub(super) needs_json: bool,
}

impl Written {
    /// Whether the compact encoding can be any shorter.
    pub(super) fn may_shrink(&self) -> bool {
        self.has_longer_item || self.has_two_forms.get()
    }
}

/// A value of any type, which can be written in each of the encodings. Only these methods are
/// compiled for each of a user's types; the logic that chooses among them is compiled once.
pub(super) trait Source {
    fn serialize_to(&self, writer: &mut Writer<'_>) -> Result<(), Error>;
    fn to_compact(&self) -> Result<Bytes, Error>;
    fn to_json(&self) -> serde_json::Result<Vec<u8>>;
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

impl dyn Source + '_ {
    /// An error names the field.
    pub(super) fn write(&self, style: Style, copy: CopyOut) -> Result<Written, Error> {
        let mut out = scratch::buffer();
        if style != Style::Compact {
            out.push(READABLE_MARK);
        }
        let mark_length = out.len();
        let mut found = Written::default();
        match self.serialize_to(&mut Writer { out: &mut out, style, found: &mut found, depth: 0 }) {
            Ok(()) => Ok(Written { bytes: scratch::finish(out, copy), ..found }),
            // The item that failed would have been the next.
            Err(cause) => Err(path::prefixed(&path::in_cbor(&out[mark_length..], 0), cause)),
        }
    }
}

pub(super) struct Writer<'a> {
    out: &'a mut Vec<u8>,
    style: Style,
    found: &'a mut Written,
    depth: usize,
}

/// An array or a map that is being written.
pub(super) struct Open<'w, 'a> {
    writer: &'w mut Writer<'a>,
    announced: Option<usize>,
    items: usize,
    /// The writer's depth after it: a variant's content also ends the map that names the variant.
    outer_depth: usize,
}

type Done = Result<(), Error>;

impl<'a> Writer<'a> {
    #[inline]
    fn head(&mut self, major: u8, number: u64) {
        let (code, width) = match number {
            0..24 => return self.out.push(major | number as u8),
            24..=0xFF => (24, 1),
            0x100..=0xFFFF => (25, 2),
            0x1_0000..=0xFFFF_FFFF => (26, 4),
            _ => (27, 8),
        };
        self.out.push(major | code);
        self.out.extend_from_slice(&number.to_be_bytes()[8 - width..]);
    }

    #[inline]
    fn string(&mut self, major: u8, bytes: &[u8]) -> Done {
        self.head(major, bytes.len() as u64);
        self.out.extend_from_slice(bytes);
        Ok(())
    }

    fn wide(&mut self, major: u8, tag: u64, number: u128) -> Done {
        self.found.may_be_misread = true;
        self.found.has_longer_item = true;
        if let Some(small) = u64::try_from(number).ok().filter(|_| self.style != Style::TaggedWide)
        {
            self.head(major, small);
            return Ok(());
        }
        self.head(TAG, tag);
        self.string(BYTES, &number.to_be_bytes())
    }

    #[inline]
    fn float(&mut self, code: u8, bits: &[u8], is_finite: bool) -> Done {
        self.found.has_non_finite |= !is_finite;
        self.found.has_longer_item = true;
        self.out.push(code);
        self.out.extend_from_slice(bits);
        Ok(())
    }

    #[inline]
    fn descend(&mut self, major: u8, length: Option<usize>) -> Done {
        self.depth += 1;
        match length {
            _ if self.depth > DEPTH_MAX => return Err(too_deep()),
            Some(length) => self.head(major, length as u64),
            None => self.out.push(major | INDEFINITE),
        }
        Ok(())
    }

    #[inline]
    fn open(
        &mut self,
        variant: Option<&str>,
        major: u8,
        announced: Option<usize>,
    ) -> Result<Open<'_, 'a>, Error> {
        let outer_depth = self.depth;
        if let Some(variant) = variant {
            self.descend(MAP, Some(1))?;
            self.string(TEXT, variant.as_bytes())?;
        }
        self.descend(major, announced)?;
        Ok(Open { writer: self, announced, items: 0, outer_depth })
    }
}

/// Whether `I` is a `HashSet` or a reference to one. serde gives a set to a serializer as it gives a
/// `Vec`, so only the type's name can tell. A set that is missed is compared in its order.
#[inline]
fn is_hash_set<I>() -> bool {
    let name = type_name::<I>();
    let name = name.strip_prefix('&').unwrap_or(name);
    name.starts_with("std::collections::hash::set::") || name.starts_with("hashbrown::set::")
}

macro_rules! widened {
    ($($method:ident($type:ty) => $to:ident;)*) => {$(
        #[inline]
        fn $method(self, number: $type) -> Done {
            self.$to(number.into())
        }
    )*};
}

impl<'w, 'a> Serializer for &'w mut Writer<'a> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Open<'w, 'a>;
    type SerializeTuple = Open<'w, 'a>;
    type SerializeTupleStruct = Open<'w, 'a>;
    type SerializeTupleVariant = Open<'w, 'a>;
    type SerializeMap = Open<'w, 'a>;
    type SerializeStruct = Open<'w, 'a>;
    type SerializeStructVariant = Open<'w, 'a>;

    #[inline]
    fn is_human_readable(&self) -> bool {
        self.found.has_two_forms.set(true);
        self.style != Style::Compact
    }

    widened! {
        serialize_u8(u8) => serialize_u64;
        serialize_u16(u16) => serialize_u64;
        serialize_u32(u32) => serialize_u64;
        serialize_i8(i8) => serialize_i64;
        serialize_i16(i16) => serialize_i64;
        serialize_i32(i32) => serialize_i64;
    }

    #[inline]
    fn serialize_u64(self, number: u64) -> Done {
        self.head(POSITIVE, number);
        Ok(())
    }

    #[inline]
    fn serialize_i64(self, number: i64) -> Done {
        match number < 0 {
            true => self.head(NEGATIVE, !number as u64),
            false => self.head(POSITIVE, number as u64),
        }
        Ok(())
    }

    fn serialize_u128(self, number: u128) -> Done {
        self.wide(POSITIVE, TAG_BIG_POSITIVE, number)
    }

    fn serialize_i128(self, number: i128) -> Done {
        match number < 0 {
            true => self.wide(NEGATIVE, TAG_BIG_NEGATIVE, !number as u128),
            false => self.serialize_u128(number as u128),
        }
    }

    #[inline]
    fn serialize_f32(self, number: f32) -> Done {
        self.float(SINGLE, &number.to_be_bytes(), number.is_finite())
    }

    /// Never shortened, or it would be shown with the digits of an `f32`.
    #[inline]
    fn serialize_f64(self, number: f64) -> Done {
        self.float(DOUBLE, &number.to_be_bytes(), number.is_finite())
    }

    #[inline]
    fn serialize_bool(self, flag: bool) -> Done {
        self.out.push(if flag { TRUE } else { FALSE });
        Ok(())
    }

    fn serialize_char(self, char: char) -> Done {
        self.serialize_str(char.encode_utf8(&mut [0; 4]))
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Done {
        self.string(TEXT, text.as_bytes())
    }

    #[inline]
    fn serialize_bytes(self, bytes: &[u8]) -> Done {
        self.found.may_be_misread = true;
        self.string(BYTES, bytes)
    }

    #[inline]
    fn serialize_unit(self) -> Done {
        self.out.push(NULL);
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> Done {
        self.serialize_unit()
    }

    #[inline]
    fn serialize_unit_struct(self, _: &'static str) -> Done {
        self.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Done {
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Done {
        value.serialize(self)
    }

    #[inline]
    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Done {
        self.serialize_str(variant)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Done {
        let mut map = self.open(None, MAP, Some(1))?;
        map.field(variant, value)?;
        map.close()
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Done {
        if is_hash_set::<I>() {
            self.found.has_longer_item = true;
            self.head(TAG, TAG_SET);
        }
        let mut items = items.into_iter();
        let (least, most) = items.size_hint();
        let mut array = self.open(None, ARRAY, most.filter(|most| *most == least))?;
        items.try_for_each(|item| array.item(&item))?;
        array.close()
    }

    #[inline]
    fn serialize_seq(self, length: Option<usize>) -> Result<Open<'w, 'a>, Error> {
        self.open(None, ARRAY, length)
    }

    #[inline]
    fn serialize_tuple(self, length: usize) -> Result<Open<'w, 'a>, Error> {
        self.open(None, ARRAY, Some(length))
    }

    #[inline]
    fn serialize_tuple_struct(self, _: &'static str, length: usize) -> Result<Open<'w, 'a>, Error> {
        self.open(None, ARRAY, Some(length))
    }

    #[inline]
    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        length: usize,
    ) -> Result<Open<'w, 'a>, Error> {
        self.open(Some(variant), ARRAY, Some(length))
    }

    #[inline]
    fn serialize_map(self, length: Option<usize>) -> Result<Open<'w, 'a>, Error> {
        self.found.is_flattened |= length.is_none();
        self.open(None, MAP, length)
    }

    #[inline]
    fn serialize_struct(self, name: &'static str, length: usize) -> Result<Open<'w, 'a>, Error> {
        self.found.needs_json |= name.starts_with("$serde_json::");
        self.open(None, MAP, Some(length))
    }

    #[inline]
    fn serialize_struct_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        length: usize,
    ) -> Result<Open<'w, 'a>, Error> {
        self.open(Some(variant), MAP, Some(length))
    }
}

impl Open<'_, '_> {
    #[inline]
    fn item(&mut self, value: &(impl Serialize + ?Sized)) -> Done {
        self.items += 1;
        value.serialize(&mut *self.writer)
    }

    #[inline]
    fn field(&mut self, name: &str, value: &(impl Serialize + ?Sized)) -> Done {
        self.writer.string(TEXT, name.as_bytes())?;
        self.item(value)
    }

    #[inline]
    fn close(self) -> Done {
        match self.announced {
            Some(length) => self.writer.found.needs_json |= length != self.items,
            None => self.writer.out.push(BREAK),
        }
        self.writer.depth = self.outer_depth;
        Ok(())
    }
}

macro_rules! compounds {
    ($($trait:ident::$method:ident($($name:ident)?) => $write:ident;)*) => {$(
        impl ser::$trait for Open<'_, '_> {
            type Ok = ();
            type Error = Error;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? value: &T) -> Done {
                self.$write($($name,)? value)
            }

            #[inline]
            fn end(self) -> Done {
                self.close()
            }
        }
    )*};
}

compounds! {
    SerializeSeq::serialize_element() => item;
    SerializeTuple::serialize_element() => item;
    SerializeTupleStruct::serialize_field() => item;
    SerializeTupleVariant::serialize_field() => item;
    SerializeStruct::serialize_field(name) => field;
    SerializeStructVariant::serialize_field(name) => field;
}

impl ser::SerializeMap for Open<'_, '_> {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Done {
        let start = self.writer.out.len();
        key.serialize(&mut *self.writer)?;
        let is_text = self.writer.out.get(start).is_some_and(|first| first & 0xE0 == TEXT);
        self.writer.found.may_be_misread |= !is_text;
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        self.item(value)
    }

    #[inline]
    fn end(self) -> Done {
        self.close()
    }
}

impl ser::Error for Error {
    fn custom<T: std::fmt::Display>(cause: T) -> Self {
        Self::new(cause)
    }
}
