//! Shows a value as JSON without knowing its type.
//!
//! It goes straight to text, since a `serde_json::Value` holds no number of over 64 bits.

use serde::Serialize;
use serde_json::value::RawValue;

use super::{
    codes::Encoded,
    read::{Item, Length, Reader},
};
use crate::codec::Error;

/// The backslashes in a row that a key within a key may have.
const ESCAPES_MAX: usize = 16;

/// On one line. A key that is no text becomes its JSON text, and NaN becomes `null`, as does a
/// value that is damaged.
pub(crate) fn to_json(bytes: &[u8]) -> Box<RawValue> {
    let from_cbor = |reader| Json::of(reader).map(|json| json.text).unwrap_or_default();
    let json = match Encoded::of(bytes) {
        Encoded::Readable(cbor) => from_cbor(Reader::new(cbor, true)),
        Encoded::Compact(cbor) => from_cbor(Reader::new(cbor, false)),
        Encoded::Json(json) => without_spaces(json),
    };
    serde_json::from_slice(&json).unwrap_or_default()
}

#[derive(Default)]
pub(super) struct Json {
    pub(super) text: Vec<u8>,
    /// It has `null` for a NaN or an infinity.
    pub(super) is_lossy: bool,
}

type Done = Result<(), Error>;

impl Json {
    pub(super) fn of(reader: Reader<'_>) -> Result<Self, Error> {
        let mut json = Self::default();
        reader.whole(|reader| json.item(reader))?;
        Ok(json)
    }

    fn item(&mut self, reader: &mut Reader<'_>) -> Done {
        match reader.item()? {
            Item::Null => self.scalar(()),
            Item::Bool(flag) => self.scalar(flag),
            Item::Positive(number) => self.scalar(number),
            Item::Negative(number) => self.scalar(number),
            Item::BigPositive(number) => self.scalar(number),
            Item::BigNegative(number) => self.scalar(number),
            Item::Single(number) if reader.is_readable && number.is_finite() => self.scalar(number),
            // ciborium writes a double so if that loses nothing.
            Item::Single(number) => self.double(number.into()),
            Item::Double(number) => self.double(number),
            Item::Text(text) => self.scalar(text),
            Item::Bytes(bytes) => self.scalar(bytes),
            Item::Array(left) | Item::Set(left) => {
                self.collection(reader, left, *b"[]", Self::item)
            }
            Item::Map(left) => self.collection(reader, left, *b"{}", Self::pair),
        }
    }

    fn scalar(&mut self, value: impl Serialize) -> Done {
        serde_json::to_writer(&mut self.text, &value).map_err(Error::new)
    }

    fn double(&mut self, number: f64) -> Done {
        self.is_lossy |= !number.is_finite();
        self.scalar(number)
    }

    fn collection(
        &mut self,
        reader: &mut Reader<'_>,
        mut left: Length,
        [open, close]: [u8; 2],
        item: fn(&mut Self, &mut Reader<'_>) -> Done,
    ) -> Done {
        self.text.push(open);
        reader.nested(|reader| {
            while reader.has_next(&mut left) {
                item(self, reader)?;
                self.text.push(b',');
            }
            Ok(())
        })?;
        self.text.pop_if(|last| *last == b',');
        self.text.push(close);
        Ok(())
    }

    fn pair(&mut self, reader: &mut Reader<'_>) -> Done {
        let start = self.text.len();
        self.item(reader)?;
        if self.text[start] != b'"' {
            let key = self.text.split_off(start);
            // Keys within keys would double their escapes at every level.
            if key.windows(ESCAPES_MAX).any(|run| run == [b'\\'; ESCAPES_MAX]) {
                return Err(Error::new("its keys are nested too deeply to be shown"));
            }
            self.scalar(String::from_utf8_lossy(&key))?;
        }
        self.text.push(b':');
        self.item(reader)
    }
}

fn without_spaces(json: &[u8]) -> Vec<u8> {
    let mut is_text = false;
    let mut is_escaped = false;
    let is_kept = |byte: &u8| {
        is_text ^= *byte == b'"' && !is_escaped;
        is_escaped = *byte == b'\\' && !is_escaped;
        is_text || !byte.is_ascii_whitespace()
    };
    json.iter().copied().filter(is_kept).collect()
}
