//! Users' text: decoding the bytes of their files, and keeping their messages short.

/// Why bytes are no text that can be read. Saving them as UTF-8 always helps.
#[derive(Debug)]
pub(crate) struct NotText {
    /// The first line that shows it, from 1.
    pub(crate) line: usize,
    pub(crate) cause: &'static str,
}

/// Reads UTF-8, or the UTF-16 that a byte order mark announces, and guesses nothing. The text has
/// no such mark, and its lines end in `\n`.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, NotText> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = with_line_feeds(&text);
    let (sign, cause) = if text.contains('\0') {
        ('\0', "the text has zero bytes, like UTF-32, or UTF-16 without a byte order mark")
    } else if !is_malformed {
        return Ok(text);
    } else if encoding == encoding_rs::UTF_8 {
        (char::REPLACEMENT_CHARACTER, "the text is not UTF-8; it may be Latin-1 or Windows-1252")
    } else {
        (char::REPLACEMENT_CHARACTER, "the text begins as UTF-16, but is cut short or damaged")
    };
    let before = text.split(sign).next().unwrap_or_default();
    Err(NotText { line: before.matches('\n').count() + 1, cause })
}

/// Makes every line end a `\n`.
pub(crate) fn with_line_feeds(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Cuts `text` to about `bytes`, between two characters, and marks the cut.
pub(crate) fn shorten(mut text: String, bytes: usize) -> String {
    if text.len() > bytes {
        text.replace_range(text.floor_char_boundary(bytes).., "…");
    }
    text
}
