//! What the simulator's command prints.

use std::io::{self, Write};

pub(super) fn show(value: &(impl serde::Serialize + ToString), as_json: bool) -> String {
    match as_json {
        true => serde_json::to_string(value).expect("a report holds only plain data"),
        false => value.to_string(),
    }
}

/// Goes to standard error, if anybody still reads that.
pub(super) fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}
