//! The local actors whose addresses have been sent to other nodes.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use super::endpoint::Endpoint;

#[derive(Default)]
pub(super) struct Exports(Mutex<ExportTable>);

#[derive(Default)]
struct ExportTable {
    endpoints: HashMap<u64, Arc<dyn Endpoint>>,
    /// Actors that have ended are dropped at this size, so the table follows the live ones.
    sweep_at: usize,
}

impl Exports {
    pub(super) fn get(&self, id: u64) -> Option<Arc<dyn Endpoint>> {
        self.0.lock().endpoints.get(&id).cloned()
    }

    pub(super) fn add(&self, id: u64, endpoint: &dyn Fn() -> Arc<dyn Endpoint>) {
        let mut table = self.0.lock();
        if table.endpoints.len() >= table.sweep_at {
            table.endpoints.retain(|_, endpoint| !endpoint.is_closed());
            table.sweep_at = (table.endpoints.len() * 2).max(1024);
        }
        table.endpoints.entry(id).or_insert_with(endpoint);
    }

    pub(super) fn clear(&self) {
        self.0.lock().endpoints.clear();
    }
}
