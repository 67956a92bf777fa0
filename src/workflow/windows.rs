//! Bounds what one node has under way for one workflow, and for listings.
//!
//! All workflows of a shard share one mailbox and one log. So a flood waits here, where it delays
//! only its own callers, and what cannot wait is refused before it has cost anything.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::coop,
};

use crate::actor::{Failure, Reason};

/// The weight of the calls that may be under way: 32 small ones, or three of 64 KiB.
pub(super) const WINDOW_BYTES: usize = 256 * 1024;

/// What a call weighs beside its payload.
pub(super) const CALL_BYTES: usize = 8 * 1024;

/// The weight of all calls of one window, those that wait included.
const HELD_BYTES_MAX: usize = 128 * WINDOW_BYTES;

/// By a workflow's key, with the weight that each holds. One that holds none is removed.
#[derive(Default)]
pub(super) struct Windows(Mutex<BTreeMap<Arc<str>, Held>>);

type Held = (Arc<Window>, usize);

struct Window {
    /// Held while waiting for room, so that no call passes one which has room and has not run yet.
    line: tokio::sync::Mutex<()>,
    room: Arc<Semaphore>,
}

/// A call's part of its window, which it has until this is dropped.
pub(super) struct Share<'a> {
    windows: &'a Windows,
    key: Arc<str>,
    weight: usize,
    _room: Option<OwnedSemaphorePermit>,
}

impl Windows {
    /// Waits up to `patience` for room. Calls get it in the order in which they came.
    pub(super) async fn enter(
        &self,
        key: &Arc<str>,
        weight: usize,
        patience: Duration,
    ) -> Result<Share<'_>, Failure> {
        let full = || Failure::NotDelivered(Reason::MailboxFull);
        let (window, mut share) = self.join(key, weight).ok_or_else(full)?;
        // tokio's budget would let a later call join the line first.
        let wait = coop::unconstrained(async {
            let _first = window.line.lock().await;
            window.room.clone().acquire_many_owned(weight.min(WINDOW_BYTES) as u32).await.ok()
        });
        share._room =
            Some(tokio::time::timeout(patience, wait).await.ok().flatten().ok_or_else(full)?);
        Ok(share)
    }

    fn join(&self, key: &Arc<str>, weight: usize) -> Option<(Arc<Window>, Share<'_>)> {
        let mut all = self.0.lock();
        let (window, held) = all.entry(key.clone()).or_insert_with(|| {
            let room = Arc::new(Semaphore::new(WINDOW_BYTES));
            (Arc::new(Window { line: Default::default(), room }), 0)
        });
        if *held >= HELD_BYTES_MAX {
            return None;
        }
        *held += weight;
        Some((window.clone(), Share { windows: self, key: key.clone(), weight, _room: None }))
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        let mut all = self.windows.0.lock();
        let (_, held) = all.get_mut(&self.key).expect("it holds this share");
        *held -= self.weight;
        if *held == 0 {
            all.remove(&self.key);
        }
    }
}
