//! Which cluster a node that has none yet may talk to.
//!
//! Addresses are used again, and a cluster calls at those of its dead members for as long as it
//! misses them. So being called is no reason to join: a fresh node talks only to the cluster that
//! its seeds belong to, or that it is promised to: as a founder, or as a member whose data was
//! damaged.

use std::{net::SocketAddr, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};

use crate::ids::ClusterId;

/// A cluster calls at the address of a missing member every second, so it is heard within this time.
const LISTEN_FOR: Duration = Duration::from_millis(1500);

/// A cluster that has not called for this long has stopped, and is not just restarting.
const FORGET_AFTER: Duration = Duration::from_secs(30);

pub(crate) struct Trust {
    vouched: Mutex<Option<ClusterId>>,
    promised: Mutex<Option<ClusterId>>,
    listening_since: Instant,
    /// The latest, and when it called.
    stranger: Mutex<Option<(Stranger, Instant)>>,
    new_strangers: watch::Sender<()>,
}

/// Whether a cluster that is not trusted calls at this node's address.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum UntrustedCaller {
    TooEarlyToTell,
    Nobody,
    Stranger(Stranger),
}

/// A host that called, and was turned away because its cluster is not trusted.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Stranger {
    pub(crate) cluster: ClusterId,
    pub(crate) address: SocketAddr,
}

impl Trust {
    pub(super) fn new() -> Self {
        Self {
            vouched: Mutex::default(),
            promised: Mutex::default(),
            listening_since: Instant::now(),
            stranger: Mutex::default(),
            new_strangers: watch::Sender::default(),
        }
    }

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

    pub(crate) fn caller(&self) -> UntrustedCaller {
        match *self.stranger.lock() {
            Some((stranger, at)) if at.elapsed() < FORGET_AFTER => {
                UntrustedCaller::Stranger(stranger)
            }
            _ if self.listening_since.elapsed() < LISTEN_FOR => UntrustedCaller::TooEarlyToTell,
            _ => UntrustedCaller::Nobody,
        }
    }

    /// Fires when a cluster begins to call.
    pub(crate) fn new_strangers(&self) -> watch::Receiver<()> {
        self.new_strangers.subscribe()
    }

    pub(super) fn includes(&self, cluster: ClusterId) -> bool {
        self.vouched() == Some(cluster) || *self.promised.lock() == Some(cluster)
    }

    pub(super) fn note(&self, stranger: Stranger) {
        if !matches!(self.caller(), UntrustedCaller::Stranger(known) if known.cluster == stranger.cluster)
        {
            self.new_strangers.send_replace(());
        }
        *self.stranger.lock() = Some((stranger, Instant::now()));
    }
}
