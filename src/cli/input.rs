//! Standard input.

use std::io::{self, IsTerminal, Read};

use bytes::Bytes;

use super::{Failure, output};

/// The highest `http.body_limit`: no node takes more.
const INPUT_BYTES_MAX: u64 = 8 * 1024 * 1024;

/// An argument's own text, or standard input for `-`.
pub(super) fn or_read(argument: String) -> Result<Bytes, Failure> {
    if argument == "-" { read() } else { Ok(argument.into()) }
}

pub(super) fn read() -> Result<Bytes, Failure> {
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
