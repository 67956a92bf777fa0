//! The node's side of workflows.

use std::convert::Infallible;

use super::{Footing, Types};
use crate::node::Error;

/// What the builder was told.
#[derive(Default)]
pub(in crate::node) struct Declared {}

pub(in crate::node) struct Running {}

impl Declared {
    pub(super) fn add_types(&mut self, _: &mut Types) {}

    pub(super) async fn start(self, _: &Footing<'_>) -> Result<Running, Error> {
        Ok(Running {})
    }
}

impl Running {
    pub(super) async fn run(&self) -> Infallible {
        std::future::pending().await
    }

    pub(super) async fn leave(&self) {}
}
