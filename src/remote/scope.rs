//! Runs users' serde code on behalf of a node.
//!
//! An address inside a message needs its node to be encoded or decoded, and serde passes no
//! context. So the node is named in a thread-local for as long as such code runs.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::codec;

/// A node, to the code that encodes and decodes its messages.
pub(crate) trait SerdeScope: Send + Sync {
    /// Runs `code` once, with addresses referring to this node.
    fn enter(&self, code: &mut dyn FnMut());
}

/// A panic in `code` fails only this message.
#[inline]
pub(super) fn scoped<T>(
    scope: &dyn SerdeScope,
    code: impl FnOnce() -> Result<T, codec::Error>,
) -> Result<T, codec::Error> {
    let mut code = Some(code);
    let mut result = None;
    run_catching(scope, &mut || result = code.take().map(|code| code()));
    result.unwrap_or_else(|| Err(codec::Error::new("its serde implementation panicked")))
}

/// Not generic, so that it is compiled once.
fn run_catching(scope: &dyn SerdeScope, code: &mut dyn FnMut()) {
    let _ = catch_unwind(AssertUnwindSafe(|| scope.enter(code)));
}
