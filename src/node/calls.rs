//! Calls by name and in JSON, as the HTTP API makes them.

use std::sync::Arc;

use super::Node;
use crate::{
    actor::Failure,
    remote::{Endpoint, JsonError, Locator},
};

impl Node {
    /// Asks one of this node's pools, in JSON.
    pub(crate) async fn call_pool(
        &self,
        pool: &str,
        message: &str,
        json: &[u8],
    ) -> Result<Vec<u8>, JsonError> {
        let remotes = &self.0.layers.remotes;
        let names = self.pools().status().into_iter().map(|pool| pool.name);
        let names: Vec<_> = names.filter(|name| remotes.find(name).is_some()).collect();
        let found = names.iter().any(|name| name == pool).then(|| remotes.find(pool)).flatten();
        let missing = || {
            format!(
                "there is no pool {pool:?} with a protocol; the pools are: {}",
                names.join(", ")
            )
        };
        self.call(found.ok_or_else(missing), message, json).await
    }

    #[cfg(feature = "http")]
    pub(crate) fn is_durable(&self, kind: &str) -> bool {
        self.0.layers.durable_entities.names().any(|name| name == kind)
    }

    /// The node that serves `shard`, if this one reaches it.
    #[cfg(feature = "http")]
    pub(crate) fn reachable_leader(
        &self,
        shard: crate::ids::ShardId,
    ) -> Option<crate::ids::NodeName> {
        self.0.layers.remotes.reachable_leader(shard)
    }

    /// Asks a sharded actor or a durable entity, in JSON. Only the latter heeds `request`.
    pub(crate) async fn call_sharded(
        &self,
        (kind, key): (&str, &str),
        request: Option<&str>,
        message: &str,
        json: &[u8],
    ) -> Result<Vec<u8>, JsonError> {
        let entities = &self.0.layers.entities;
        let durable_entities = &self.0.layers.durable_entities;
        let sharded = || {
            entities.application_types().find(|it| **it.name() == *kind).map(|it| it.endpoint(key))
        };
        let missing = || {
            let names: Vec<_> = entities
                .application_types()
                .map(|it| &**it.name())
                .chain(durable_entities.names())
                .collect();
            format!("there is no entity type {kind:?}; the types are: {}", names.join(", "))
        };
        let to = durable_entities.endpoint(kind, key, request).or_else(sharded).ok_or_else(missing);
        self.call(to, message, json).await.map_err(|error| match error {
            JsonError::NotFound(_) => {
                let withheld = self.0.layers.shards.directory().withheld(kind, message);
                withheld.map_or(error, |why| Failure::NotDelivered(why).into())
            }
            other => other,
        })
    }

    async fn call(
        &self,
        to: Result<Arc<dyn Endpoint>, String>,
        message: &str,
        json: &[u8],
    ) -> Result<Vec<u8>, JsonError> {
        to.map_err(JsonError::NotFound)?.call_json(&self.0.layers.remotes, message, json).await
    }
}
