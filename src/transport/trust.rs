//! Which cluster a node that has none yet may talk to.
//!
//! Addresses are used again, and a cluster calls at those of its dead members for as long as it
//! misses them. So being called is no reason to join: a fresh node talks only to the cluster that
//! its seeds belong to, or that it has promised to found.

use std::net::SocketAddr;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::ids::ClusterId;

#[derive(Default)]
pub(crate) struct Trust {
    vouched: Mutex<Option<ClusterId>>,
    promised: Mutex<Option<ClusterId>>,
    stranger: watch::Sender<Option<Stranger>>,
}

/// A host that called, and was turned away because its cluster is not trusted.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Stranger {
    pub(crate) cluster: ClusterId,
    pub(crate) address: SocketAddr,
}

impl Trust {
    /// The cluster that the seeds belong to.
    pub(crate) fn vouched(&self) -> Option<ClusterId> {
        *self.vouched.lock()
    }

    pub(crate) fn set_vouched(&self, cluster: Option<ClusterId>) {
        *self.vouched.lock() = cluster;
    }

    pub(crate) fn set_promised(&self, cluster: Option<ClusterId>) {
        *self.promised.lock() = cluster;
    }

    /// The first caller of the cluster that was turned away last.
    pub(crate) fn stranger(&self) -> watch::Receiver<Option<Stranger>> {
        self.stranger.subscribe()
    }

    pub(super) fn includes(&self, cluster: ClusterId) -> bool {
        self.vouched() == Some(cluster) || *self.promised.lock() == Some(cluster)
    }

    pub(super) fn note(&self, stranger: Stranger) {
        self.stranger.send_if_modified(|known| {
            let is_news = known.is_none_or(|known| known.cluster != stranger.cluster);
            if is_news {
                *known = Some(stranger);
            }
            is_news
        });
    }
}
