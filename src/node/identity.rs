//! Binds a data folder to its node's and its cluster's names.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Error;
use crate::{
    codec::cbor::Record,
    config::Config,
    env::Env,
    ids::{Generation, NodeName, StoreId},
    membership, shard,
    storage::{self, Batch, Space, Store},
};

const KEY: &[u8] = b"names";

#[derive(Serialize, Deserialize)]
struct Names {
    cluster: String,
    node: NodeName,
}

impl Record for Names {}

/// A client is bound to nothing: at each start it is a new one.
pub(super) fn client_store(env: &dyn Env) -> Arc<dyn Store> {
    let generation = membership::client_generation(storage::next_generation(Generation(0), env));
    storage::in_memory(StoreId(env.random()), generation)
}

/// The names of the cluster and the node, if the store has been bound to any.
pub(crate) fn stored(store: &dyn Store) -> Result<Option<(String, NodeName)>, shard::Error> {
    let names = store.view().get(Space::Meta, KEY)?.map(|record| Names::from_record(&record));
    Ok(names.transpose()?.map(|names| (names.cluster, names.node)))
}

/// Until the folder belongs to a cluster the names may still change, so a slip can be corrected.
pub(crate) async fn bind(
    store: &dyn Store,
    config: &Config,
    has_cluster: bool,
) -> Result<(), Error> {
    let names = Names { cluster: config.cluster.name.clone(), node: config.node.name.clone() };
    match stored(store)? {
        Some((cluster, node)) if cluster == names.cluster && node == names.node => Ok(()),
        Some((cluster, node)) if has_cluster => Err(Error::Storage(format!(
            "the data folder {:?} belongs to node {node:?} of cluster {cluster:?}, not to node \
             {:?} of cluster {:?}; \
             restore those names, or set node.data_dir to another folder",
            config.node.data_dir, names.node, names.cluster
        ))),
        _ => {
            // No sync is needed: joining or founding a cluster makes a synced write after this one.
            let mut batch = Batch::default();
            batch.put(Space::Meta, KEY, names.to_record());
            Ok(store.write(batch).await?)
        }
    }
}
