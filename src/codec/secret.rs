//! Text that must stay out of logs, status and printed settings.

use std::{
    fmt,
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use serde::{Deserialize, Serialize, Serializer};

use super::Error;

const HIDDEN: &str = "<hidden>";

/// Far above any secret, and far below a file that was named by mistake.
const BYTES_MAX: usize = 4096;

/// A cluster secret or a token. It is printed and serialised as `<hidden>`.
///
/// It is one line of text. Spaces and line ends around it, and a byte order mark, do not count.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub(crate) fn expose(&self) -> &str {
        &self.0
    }

    /// The one that is given, in place or in a file. No error quotes any of it.
    pub(crate) fn choose(given: Option<&Self>, file: Option<&Path>) -> Result<Option<Self>, Error> {
        let chosen = match (given, file) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => Err("it is given both in place and as a file".into()),
            (Some(given), None) => Self::parse(given.0.as_bytes()).map_err(|it| format!("it {it}")),
            (None, Some(file)) => match read(file) {
                Ok(bytes) => Self::parse(&bytes).map_err(|it| format!("the file {file:?} {it}")),
                Err(cause) if file.exists() => Err(format!("cannot read {file:?}: {cause}")),
                // What names no file may be the secret itself, given in the wrong setting.
                Err(cause) => Err(format!("cannot read the file: {cause}")),
            },
        };
        chosen.map(Some).map_err(Error)
    }

    /// The error ends a sentence about where the bytes came from.
    fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() > BYTES_MAX {
            return Err(format!("has more than {BYTES_MAX} bytes"));
        }
        let text = super::text::decode(bytes).map_err(|it| format!("is not text: {}", it.cause))?;
        let problem = match text.trim() {
            "" => "is empty",
            HIDDEN => "is only the placeholder that `config check` prints",
            text if text.contains('\n') => "has more than one line",
            text if text.contains(char::is_control) => "has control characters",
            text => return Ok(text.into()),
        };
        Err(problem.into())
    }
}

/// Up to one byte over the limit.
fn read(file: &Path) -> io::Result<Vec<u8>> {
    // A pipe could block for ever, and would be empty when it is read again.
    if !fs::metadata(file)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(file)?.take(BYTES_MAX as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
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

#[cfg(test)]
mod tests {
    use super::*;

    fn from_file(bytes: &[u8]) -> Result<Option<Secret>, Error> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        Secret::choose(None, Some(file.path()))
    }

    fn utf16(text: &str) -> Vec<u8> {
        text.encode_utf16().flat_map(u16::to_le_bytes).collect()
    }

    #[test]
    fn a_secret_reads_the_same_however_it_was_saved() {
        let clean = Ok(Some("sésame ouvre".into()));
        assert_eq!(from_file(&utf16("\u{feff}sésame ouvre\r\n")), clean);
        for (before, after) in [("", ""), ("", "\n"), ("\u{feff}", "\r\n"), ("\n ", " \n\n")] {
            let text = format!("{before}sésame ouvre{after}");
            assert_eq!(from_file(text.as_bytes()), clean);
            assert_eq!(Secret::choose(Some(&text.into()), None), clean);
        }
    }

    #[test]
    fn what_is_no_secret_is_refused_with_the_cause_and_not_quoted() {
        let cases: [(&[u8], _); 8] = [
            (b"", "is empty"),
            (b"\xef\xbb\xbf\r\n", "is empty"),
            (&b"sesame".repeat(1000), "more than 4096 bytes"),
            (&utf16("sesame"), "UTF-16"),
            (b"sesame\xe9", "not text"),
            (b"sesame\nsesame\n", "more than one line"),
            (b"sesame\x1b", "control characters"),
            (b"<hidden>\n", "placeholder"),
        ];
        for (bytes, cause) in cases {
            let error = from_file(bytes).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("sesame"), "{error}");
        }
        let folder = tempfile::tempdir().unwrap();
        let error = |given| Secret::choose(given, Some(folder.path())).unwrap_err().to_string();
        assert!(error(None).contains("not a regular file"));
        let absent = Secret::choose(None, Some("sesame".as_ref())).unwrap_err().to_string();
        assert!(absent.contains("cannot read") && !absent.contains("sesame"), "{absent}");
        let given = "sesame".into();
        assert!(error(Some(&given)).contains("both"));
    }
}
