//! The node's side of resource pools and of capacity planning.

use std::convert::Infallible;

use super::{Footing, Types};
use crate::{
    node::{Error, Node},
    pool::resource::Resources,
};

/// What the builder was told.
#[derive(Default)]
pub(in crate::node) struct Declared {}

pub(in crate::node) struct Running {
    pub(in crate::node) resources: Resources,
}

impl Declared {
    pub(super) fn add_types(&mut self, _: &mut Types) {}

    pub(super) async fn start(self, footing: &Footing<'_>) -> Result<Running, Error> {
        Ok(Running { resources: Resources::new(footing.actors) })
    }
}

impl Running {
    pub(super) async fn run(&self) -> Infallible {
        std::future::pending().await
    }

    pub(super) async fn leave(&self) {}
}

impl Node {
    /// Its resource pools, which its architect sizes.
    pub fn resources(&self) -> &Resources {
        &self.0.parts.services.capacity.resources
    }
}
