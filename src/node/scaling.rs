//! The node's side of the architect.

use std::sync::Arc;

use super::{Config, Error, runtime::Parts};
use crate::{
    architect::{Architect, DecisionLog, Levers},
    env::SharedEnv,
    storage::Store,
};

/// What the builder was told.
#[derive(Default)]
pub(super) struct Declared {}

pub(super) struct Scaling {
    pub(super) decisions: DecisionLog,
}

impl Scaling {
    pub(super) fn new(
        _: Declared,
        config: &Config,
        env: &SharedEnv,
        _: &Arc<dyn Store>,
    ) -> Result<Self, Error> {
        Ok(Self { decisions: DecisionLog::new(config.node.name.clone(), env.clone()) })
    }
}

pub(super) async fn start(parts: &Arc<Parts>, config: &Config) -> Result<(), Error> {
    let levers = Levers {
        actors: parts.actors.clone(),
        pools: parts.pools.clone(),
        entities: parts.entities.clone(),
        shards: parts.shards.clone(),
        membership: parts.membership.clone(),
        log: parts.scaling.decisions.clone(),
    };
    let architect = parts.actors.spawn(Architect::spec(config.architect.clone(), levers)).await;
    architect
        .map(drop)
        .map_err(|error| Error::Broken(format!("cannot start the architect: {error}")))
}
