//! Reads a user's value from CBOR. It answers a type as serde_json would: `null` is a unit, and
//! text of any length is lent.

use serde::{
    Deserialize, Deserializer,
    de::{
        self, DeserializeSeed, IgnoredAny, Visitor,
        value::{BorrowedStrDeserializer, U8Deserializer},
    },
    forward_to_deserialize_any,
};

use super::{codes::*, read_log};
use crate::codec::{Error, cbor};

pub(super) struct Reader<'a> {
    rest: &'a [u8],
    pub(super) is_readable: bool,
    /// Whether a type that takes anything is given bytes that could pass for text as a list, as in
    /// JSON. An untagged enum would otherwise choose a variant with a `String` for them.
    pub(super) lists_bytes: bool,
    depth: usize,
    /// How many bytes were unread at the start of the innermost item that failed.
    pub(super) failed_at: Option<usize>,
}

/// The items or pairs that are left of an array or a map. `None` goes on until a break.
pub(super) type Length = Option<u64>;

pub(super) enum Item<'a> {
    Null,
    Bool(bool),
    Positive(u64),
    Negative(i64),
    BigPositive(u128),
    BigNegative(i128),
    Single(f32),
    Double(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
    Array(Length),
    Set(Length),
    Map(Length),
}

impl<'a> Reader<'a> {
    #[inline]
    pub(super) fn new(cbor: &'a [u8], is_readable: bool) -> Self {
        Self { rest: cbor, is_readable, lists_bytes: is_readable, depth: 0, failed_at: None }
    }

    /// Fails if `read` leaves anything.
    #[inline]
    pub(super) fn whole<T>(
        mut self,
        read: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let value = read(&mut self)?;
        cbor::expect_end(self.rest)?;
        Ok(value)
    }

    pub(super) fn unread(&self) -> &'a [u8] {
        self.rest
    }

    /// A scalar, or the head of a collection.
    #[inline]
    pub(super) fn item(&mut self) -> Result<Item<'a>, Error> {
        let [first] = self.array()?;
        Ok(match first & 0xE0 {
            POSITIVE => Item::Positive(self.number(first)?),
            NEGATIVE => {
                let number = self.number(first)?;
                let big = Item::BigNegative(!i128::from(number));
                i64::try_from(number).map_or(big, |small| Item::Negative(!small))
            }
            BYTES => Item::Bytes(self.string(first)?),
            TEXT => Item::Text(str::from_utf8(self.string(first)?).map_err(Error::new)?),
            ARRAY => Item::Array(self.length(first)?),
            MAP => Item::Map(self.length(first)?),
            TAG => self.tagged(first)?,
            _ => match first {
                FALSE | TRUE => Item::Bool(first == TRUE),
                NULL => Item::Null,
                HALF => Item::Double(half(u16::from_be_bytes(self.array()?))),
                SINGLE => Item::Single(f32::from_be_bytes(self.array()?)),
                DOUBLE => Item::Double(f64::from_be_bytes(self.array()?)),
                _ => return Err(malformed(first)),
            },
        })
    }

    /// The head of the item that `cbor` is, and the items within it.
    pub(super) fn split(cbor: &'a [u8]) -> Result<(Item<'a>, Vec<&'a [u8]>), Error> {
        let mut reader = Self::new(cbor, false);
        let head = reader.item()?;
        let mut left = match head {
            Item::Array(left) | Item::Set(left) => left,
            Item::Map(left) => left.map(|pairs| pairs.saturating_mul(2)),
            _ => Some(0),
        };
        let mut parts = Vec::new();
        while reader.has_next(&mut left) {
            let from = reader.rest;
            IgnoredAny::deserialize(&mut reader)?;
            parts.push(&from[..from.len() - reader.rest.len()]);
        }
        Ok((head, parts))
    }

    /// Whether a collection has another item or pair, which this counts off.
    #[inline]
    pub(super) fn has_next(&mut self, left: &mut Length) -> bool {
        match left {
            Some(0) => return false,
            Some(left) => *left -= 1,
            None if self.skip(BREAK) => {
                *left = Some(0);
                return false;
            }
            None => {}
        }
        true
    }

    /// Runs `read` on the content of a collection.
    #[inline]
    pub(super) fn nested<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.descend()?;
        let value = read(self);
        self.depth -= 1;
        value
    }

    #[inline]
    fn descend(&mut self) -> Result<(), Error> {
        if self.depth == DEPTH_MAX {
            return Err(too_deep());
        }
        self.depth += 1;
        Ok(())
    }

    fn tagged(&mut self, first: u8) -> Result<Item<'a>, Error> {
        let tag = self.number(first)?;
        let [first] = self.array()?;
        match (tag, first & 0xE0) {
            (TAG_SET, ARRAY) => Ok(Item::Set(self.length(first)?)),
            (TAG_BIG_POSITIVE, BYTES) => Ok(Item::BigPositive(self.big(first)?)),
            (TAG_BIG_NEGATIVE, BYTES) => {
                Ok(Item::BigNegative(!i128::try_from(self.big(first)?).map_err(Error::new)?))
            }
            _ => Err(Error(format!("it has the unknown tag {tag}"))),
        }
    }

    fn big(&mut self, first: u8) -> Result<u128, Error> {
        match self.string(first)? {
            digits if digits.len() > 16 => Err(Error::new("a number has over 128 bits")),
            digits => Ok(digits.iter().fold(0, |sum, digit| (sum << 8) | u128::from(*digit))),
        }
    }

    #[inline]
    fn number(&mut self, first: u8) -> Result<u64, Error> {
        Ok(match first & 31 {
            small @ 0..24 => small.into(),
            24 => u8::from_be_bytes(self.array()?).into(),
            25 => u16::from_be_bytes(self.array()?).into(),
            26 => u32::from_be_bytes(self.array()?).into(),
            27 => u64::from_be_bytes(self.array()?),
            _ => return Err(malformed(first)),
        })
    }

    #[inline]
    fn length(&mut self, first: u8) -> Result<Length, Error> {
        (first & 31 != INDEFINITE).then(|| self.number(first)).transpose()
    }

    #[inline]
    fn string(&mut self, first: u8) -> Result<&'a [u8], Error> {
        let length = usize::try_from(self.number(first)?).unwrap_or(usize::MAX);
        self.rest.split_off(..length).ok_or_else(cut_short)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let (array, rest) = self.rest.split_first_chunk().ok_or_else(cut_short)?;
        self.rest = rest;
        Ok(*array)
    }

    #[inline]
    fn skip(&mut self, byte: u8) -> bool {
        self.rest.strip_prefix(&[byte]).map(|rest| self.rest = rest).is_some()
    }

    /// This is compiled for every visitor of every type, so it leaves what it can to [`Items`].
    fn visit<V: Visitor<'a>>(&mut self, visitor: V, bytes: BytesAs) -> Result<V::Value, Error> {
        let mut items = match self.item()? {
            Item::Null => return visitor.visit_unit(),
            Item::Bool(flag) => return visitor.visit_bool(flag),
            Item::Positive(number) => return visitor.visit_u64(number),
            Item::Negative(number) => return visitor.visit_i64(number),
            Item::BigPositive(number) => return visitor.visit_u128(number),
            Item::BigNegative(number) => return visitor.visit_i128(number),
            Item::Single(number) => return visitor.visit_f32(number),
            Item::Double(number) => return visitor.visit_f64(number),
            Item::Text(text) => return visitor.visit_borrowed_str(text),
            Item::Bytes(content) if self.is_list(content, bytes) => Items::of_bytes(self, content),
            Item::Bytes(content) => return visitor.visit_borrowed_bytes(content),
            Item::Array(left) | Item::Set(left) => Items::open(self, left)?,
            Item::Map(left) => {
                let mut items = Items::open(self, left)?;
                let value = visitor.visit_map(&mut items);
                return items.close(value);
            }
        };
        let value = visitor.visit_seq(&mut items);
        items.close(value)
    }

    fn is_list(&self, content: &[u8], bytes: BytesAs) -> bool {
        match bytes {
            BytesAs::Bytes => false,
            BytesAs::List => true,
            BytesAs::ListIfText => self.lists_bytes && str::from_utf8(content).is_ok(),
        }
    }
}

/// How a visitor is given an item that is bytes.
#[derive(Clone, Copy)]
enum BytesAs {
    Bytes,
    List,
    /// See [`Reader::lists_bytes`].
    ListIfText,
}

/// ciborium writes a number in 16 bits if that loses nothing.
fn half(bits: u16) -> f64 {
    let fraction = f64::from(bits & 0x3FF);
    let magnitude = match (bits >> 10) & 31 {
        0 => fraction * 2.0,
        31 if fraction == 0.0 => f64::INFINITY,
        31 => f64::NAN,
        exponent => (1024.0 + fraction) * f64::from(1_u32 << exponent),
    };
    let magnitude = magnitude / f64::from(1_u32 << 25);
    if bits >> 15 == 1 { -magnitude } else { magnitude }
}

#[cold]
fn cut_short() -> Error {
    Error::new("the value is cut short")
}

#[cold]
fn malformed(first: u8) -> Error {
    Error(format!("no item of a value begins with {first:#04x}"))
}

impl<'a> Deserializer<'a> for &mut Reader<'a> {
    type Error = Error;

    #[inline]
    fn is_human_readable(&self) -> bool {
        self.is_readable
    }

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit(visitor, BytesAs::ListIfText)
    }

    fn deserialize_bytes<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit(visitor, BytesAs::Bytes)
    }

    fn deserialize_byte_buf<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.skip(NULL) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    /// A field may change from `Bytes` to `Vec<u8>`.
    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit(visitor, BytesAs::List)
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        _: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let start = self.rest;
        match self.item()? {
            Item::Text(name) => visitor.visit_enum(BorrowedStrDeserializer::new(name)),
            Item::Map(left) => {
                let mut items = Items::open(self, left)?;
                let name = items.reader.rest;
                let value = visitor.visit_enum(Variant { name, known, items: &mut items });
                items.close(value)
            }
            _ => {
                self.rest = start;
                self.visit(visitor, BytesAs::Bytes)
            }
        }
    }

    forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string
        unit unit_struct tuple tuple_struct map struct identifier ignored_any
    }
}

/// The content of an array, of a map, or of the map that names an enum's variant.
struct Items<'r, 'a> {
    reader: &'r mut Reader<'a>,
    left: Length,
    /// The bytes that are left, if the items are the numbers in a string of bytes.
    listed: Option<&'a [u8]>,
    /// How many bytes were unread at the start of the item that is being read, if one is.
    reading: Option<usize>,
}

impl<'r, 'a> Items<'r, 'a> {
    #[inline]
    fn open(reader: &'r mut Reader<'a>, left: Length) -> Result<Self, Error> {
        reader.descend()?;
        Ok(Self { reader, left, listed: None, reading: None })
    }

    fn of_bytes(reader: &'r mut Reader<'a>, bytes: &'a [u8]) -> Self {
        Self { reader, left: Some(bytes.len() as u64), listed: Some(bytes), reading: None }
    }

    /// Passes on what the visitor has made of the items, unless it has left some.
    fn close<T>(&mut self, visited: Result<T, Error>) -> Result<T, Error> {
        self.leave(visited.is_ok())?;
        visited
    }

    #[inline]
    fn leave(&mut self, is_visited: bool) -> Result<(), Error> {
        if self.listed.is_none() {
            self.reader.depth -= 1;
        }
        if !is_visited {
            self.note_failure();
        } else if self.reader.has_next(&mut self.left) {
            return Err(Error::new("it has more items than its type takes"));
        }
        Ok(())
    }

    #[cold]
    fn note_failure(&mut self) {
        if let Some(unread) = self.reading {
            // An item within this one begins later, and has been noted first.
            self.reader.failed_at = Some(unread.min(self.reader.failed_at.unwrap_or(usize::MAX)));
        }
    }

    /// Moves to the next item or pair, if there is one.
    #[inline]
    fn advance(&mut self) -> bool {
        self.reader.has_next(&mut self.left)
    }

    #[inline]
    fn next_listed(&mut self) -> Option<u8> {
        let byte = *self.listed.as_mut()?.split_off_first()?;
        self.advance().then_some(byte)
    }

    fn read<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.reading = Some(self.reader.rest.len());
        let value = seed.deserialize(&mut *self.reader);
        if value.is_ok() {
            self.reading = None;
        }
        value
    }

    fn next<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        if self.advance() { self.read(seed).map(Some) } else { Ok(None) }
    }

    /// No more than the input can hold, whatever it claims.
    #[inline]
    fn expected(&self) -> Option<usize> {
        let unread = self.listed.unwrap_or(self.reader.rest);
        self.left.map(|left| left.min(unread.len() as u64) as usize)
    }
}

impl<'a> de::SeqAccess<'a> for Items<'_, 'a> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        match self.next_listed() {
            Some(byte) => seed.deserialize(U8Deserializer::new(byte)).map(Some),
            None => self.next(seed),
        }
    }

    fn size_hint(&self) -> Option<usize> {
        self.expected()
    }
}

impl<'a> de::MapAccess<'a> for Items<'_, 'a> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.next(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.read(seed)
    }

    fn size_hint(&self) -> Option<usize> {
        self.expected()
    }
}

/// A variant that has content.
struct Variant<'v, 'r, 'a> {
    items: &'v mut Items<'r, 'a>,
    /// The input from its name on.
    name: &'a [u8],
    known: &'static [&'static str],
}

impl<'a> de::EnumAccess<'a> for Variant<'_, '_, 'a> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'a>>(self, seed: S) -> Result<(S::Value, Self), Error> {
        if !self.items.advance() {
            return Err(Error::new("an empty map names no variant"));
        }
        let variant = seed.deserialize(&mut *self.items.reader)?;
        self.items.reading = Some(self.items.reader.rest.len());
        Ok((variant, self))
    }
}

impl<'a> de::VariantAccess<'a> for Variant<'_, '_, 'a> {
    type Error = Error;

    /// `#[serde(other)]` stands for an unknown variant with any content.
    fn unit_variant(self) -> Result<(), Error> {
        match Reader::new(self.name, false).item()? {
            Item::Text(name) if !self.known.contains(&name) => {
                IgnoredAny::deserialize(&mut *self.items.reader).map(drop)
            }
            _ => <()>::deserialize(&mut *self.items.reader),
        }
    }

    fn newtype_variant_seed<S: DeserializeSeed<'a>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(&mut *self.items.reader)
    }

    fn tuple_variant<V: Visitor<'a>>(self, _: usize, visitor: V) -> Result<V::Value, Error> {
        self.items.reader.deserialize_any(visitor)
    }

    fn struct_variant<V: Visitor<'a>>(
        self,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.items.reader.deserialize_any(visitor)
    }
}

impl de::Error for Error {
    fn custom<T: std::fmt::Display>(cause: T) -> Self {
        let error = Self::new(cause);
        read_log::note_error(&error);
        error
    }
}
