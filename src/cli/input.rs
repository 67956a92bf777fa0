//! Standard input.

use std::io::{self, IsTerminal, Read};

use bytes::Bytes;

use super::{Failure, output};
use crate::codec::text::{self, NotText};

/// The highest `http.body_limit`: no node takes more.
const INPUT_BYTES_MAX: u64 = 8 * 1024 * 1024;

/// An argument's own text, or for `-` the text on standard input, in UTF-8.
pub(super) fn text(argument: String) -> Result<Bytes, Failure> {
    if argument != "-" {
        return Ok(argument.into());
    }
    text::decode(&bytes()?).map(Bytes::from).map_err(|NotText { line, cause }| {
        Failure::Usage(format!("standard input: line {line}: {cause}; give it in UTF-8"))
    })
}

pub(super) fn bytes() -> Result<Bytes, Failure> {
    if io::stdin().is_terminal() {
        output::note("reading standard input until its end (Ctrl-D)");
    }
    let mut input = Vec::new();
    match io::stdin().take(INPUT_BYTES_MAX + 1).read_to_end(&mut input) {
        Ok(length) if length as u64 <= INPUT_BYTES_MAX => Ok(input.into()),
        Ok(_) => Err(Failure::failed("standard input has over 8 MiB, which no node takes")),
        Err(error) => Err(Failure::failed(format!("cannot read standard input: {error}"))),
    }
}
