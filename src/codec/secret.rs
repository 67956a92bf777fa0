//! Text that must stay out of logs, status and printed settings.

use std::{fmt, fs::File, io::Read, path::Path};

use serde::{Deserialize, Serialize, Serializer};

use super::Error;

const HIDDEN: &str = "<hidden>";

/// Far above any secret, and far below a file that was named by mistake.
const FILE_BYTES_MAX: u64 = 4096;

/// A cluster secret or a token. It is printed and serialised as `<hidden>`.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub(crate) fn expose(&self) -> &str {
        &self.0
    }

    /// The one that is given, in place or in a file.
    pub(crate) fn choose(given: Option<&Self>, file: Option<&Path>) -> Result<Option<Self>, Error> {
        match (given, file) {
            (Some(_), Some(_)) => Err(Error::new("it is given both in place and as a file")),
            (None, Some(file)) => Self::read(file).map(Some),
            (given, None) => Ok(given.cloned()),
        }
    }

    fn read(file: &Path) -> Result<Self, Error> {
        let mut text = String::new();
        File::open(file)
            .and_then(|it| it.take(FILE_BYTES_MAX).read_to_string(&mut text))
            .map_err(|cause| Error::new(format!("cannot read {file:?}: {cause}")))?;
        Ok(text.trim_start_matches('\u{feff}').trim().into())
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HIDDEN)
    }
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(HIDDEN)
    }
}
