//! Encodings. Our own frames use bincode, under the protocol version of the handshake. Our stored
//! records use CBOR, which names its fields and so survives a change of type. Whatever has a user's
//! type goes through [`value`], and through nothing else.

pub(crate) mod cbor;
#[cfg(test)]
pub(crate) mod fixtures;
pub(crate) mod frame;
#[cfg(test)]
pub(crate) mod fuzz;
mod scratch;
mod secret;
#[cfg(test)]
pub(crate) mod shapes;
#[cfg(test)]
mod tests;
pub(crate) mod text;
pub(crate) mod units;
pub(crate) mod value;

pub(crate) use self::scratch::copy_transient;
pub use self::secret::Secret;

/// Any error of an application's. `?` converts every error into it, and `.into()` a text.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A value could not be encoded, or bytes were not what they should be.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Error(String);

impl Error {
    pub(crate) fn new(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }
}
