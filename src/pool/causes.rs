//! The text of an application's error.

use std::error::Error;

/// An error can name itself as its source.
const CAUSES_MAX: usize = 8;

/// An error with its causes. Crates differ in whether an error's text repeats its source's.
pub(crate) fn explain(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(error.source(), |&cause| cause.source()).take(CAUSES_MAX);
    causes.map(ToString::to_string).fold(error.to_string(), |text, cause| {
        if text.contains(&cause) { text } else { format!("{text}: {cause}") }
    })
}
