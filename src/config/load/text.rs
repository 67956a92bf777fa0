//! From a file's bytes to text, whichever editor wrote it.

use std::{
    fs,
    io::{self, ErrorKind, Read},
    path::Path,
};

use super::error::{ConfigError, Origin};

/// Hundreds of times a full configuration; a larger file was named by mistake.
const FILE_BYTES_MAX: u64 = 1024 * 1024;

const SAVE_AS_UTF8: &str = "save the file as UTF-8";

/// The text, without a byte order mark and with `\n` line ends.
pub(super) fn read(path: &Path) -> Result<String, ConfigError> {
    let whole_file = |error: ConfigError| error.at(Origin::File(path.into()));
    let bytes = bytes(path).map_err(|error| whole_file(unreadable(path, &error)))?;
    if bytes.len() as u64 > FILE_BYTES_MAX {
        let error = ConfigError::new("the file is larger than 1 MiB", "name a TOML file");
        return Err(whole_file(error));
    }
    let text = match bytes[..] {
        [0xff, 0xfe, 0, 0, ..]
        | [0, 0, 0xfe, 0xff, ..]
        | [1..=0x7f, 0, 0, 0, ..]
        | [0, 0, 0, 1..=0x7f, ..] => {
            Err(whole_file(ConfigError::new("the file is in UTF-32", SAVE_AS_UTF8)))
        }
        // Without a mark, UTF-16 shows by the zero byte of TOML's first character, which is ASCII.
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => {
            utf16(&bytes, u16::from_le_bytes).map_err(whole_file)
        }
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => {
            utf16(&bytes, u16::from_be_bytes).map_err(whole_file)
        }
        _ => String::from_utf8(bytes).map_err(|error| {
            let text = String::from_utf8_lossy(error.as_bytes());
            let problem = "the file is neither UTF-8 nor UTF-16; it may be Latin-1 or Windows-1252";
            let origin = super::file::line_at(path, &text, error.utf8_error().valid_up_to());
            ConfigError::new(problem, SAVE_AS_UTF8).at(origin)
        }),
    }?;
    Ok(plain(&text))
}

pub(super) fn plain(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

fn bytes(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn unreadable(path: &Path, error: &io::Error) -> ConfigError {
    if path.is_dir() {
        ConfigError::new("this is a folder, not a file", "name the TOML file inside it")
    } else if error.kind() == ErrorKind::NotFound {
        let full = std::path::absolute(path).unwrap_or_else(|_| path.into());
        ConfigError::new("the file does not exist", format!("check the path: {}", full.display()))
    } else {
        let problem = format!("the file cannot be read: {error}");
        ConfigError::new(problem, "check its path and its permissions")
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, ConfigError> {
    let (pairs, odd_byte) = bytes.as_chunks();
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    text.ok().filter(|_| odd_byte.is_empty()).ok_or_else(|| {
        ConfigError::new("the file begins as UTF-16, but is cut short or damaged", SAVE_AS_UTF8)
    })
}
