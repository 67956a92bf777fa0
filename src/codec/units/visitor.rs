//! Deserializes a quantity from text, or from a bare number where the format has those.

use std::fmt;

use serde::{Deserializer, de};

pub(super) struct QuantityVisitor<T> {
    /// Describes what the text should be.
    pub(super) form: &'static str,
    pub(super) parse: fn(&str) -> Result<T, String>,
}

impl<T> QuantityVisitor<T> {
    /// Binary formats hold only the text that we wrote, and bincode cannot tell what comes next.
    pub(super) fn read<'de, D: Deserializer<'de>>(self, from: D) -> Result<T, D::Error> {
        if from.is_human_readable() {
            from.deserialize_any(self)
        } else {
            from.deserialize_string(self)
        }
    }
}

impl<T> de::Visitor<'_> for QuantityVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.form)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        (self.parse)(text).map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}
