//! The workflows `order` and `approval`.

use crate::{Builder, Node};

pub(super) fn describe(node: Builder) -> Builder {
    node
}

pub(super) async fn start(_: &Node) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    Ok(())
}
