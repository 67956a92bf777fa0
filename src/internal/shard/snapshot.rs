//! Snapshots, streamed beside Raft in bounded memory.
//!
//! The sender reads a replica's data and its position from one view of the store. The receiver
//! writes the parts into a fresh slot, and only then offers Raft the position.
//!
//! Sending runs on the reader thread, while the driver goes on applying and compacting the log.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{
    Error, Shards,
    layout::{Descriptor, Position, Progress, ShardRecord, Slot, TermStarts},
    members::{Members, Peer},
    state::{Pairs, read_part},
    sweep,
};
use crate::{
    actor::Backoff,
    collections::VecMap,
    ids::{NodeName, ReplicaId, ShardId, StoreId, Term},
    transport::{Lane, PeerRequest},
};

/// Snapshots that one node sends to one peer at a time, so that a slow peer holds up only its own.
const STREAMS_MAX: usize = 2;

/// Allows for a sync that stalls for seconds.
const PART_TIMEOUT: Duration = Duration::from_secs(10);

/// Bytes a second. A part's timeout grows with its size, since one value can make it very large.
const SLOWEST_LINK: f64 = 32.0 * 1024.0;

/// For so long a part is sent again, so that a broken connection does not undo a long stream.
const RESEND_LIMIT: Duration = Duration::from_secs(20);

/// A snapshot that a leader wants sent.
pub(super) struct OutgoingSnapshot {
    pub(super) shard: ShardId,
    pub(super) leader: ReplicaId,
    pub(super) to: ReplicaId,
    pub(super) peer: Peer,
    pub(super) has_answered: bool,
    /// The leader keeps its log after this index. It is `u64::MAX` while the snapshot is queued.
    pub(super) log_needed_after: Arc<AtomicU64>,
    /// Set once a part has been taken.
    pub(super) is_moving: Arc<AtomicBool>,
    pub(super) cancelled: CancellationToken,
}

/// What Raft must know of a snapshot.
#[derive(Serialize, Deserialize)]
pub(super) struct SnapshotHead {
    pub(super) leader: ReplicaId,
    /// The sender's term when it took the snapshot. `position` had committed by then.
    pub(super) term: Term,
    pub(super) position: Position,
    pub(super) term_starts: TermStarts,
    pub(super) members: Members,
    /// Whether the receiving replica has acknowledged entries, and so must exist.
    pub(super) has_answered: bool,
}

/// A whole snapshot, on this node's disk.
pub(super) struct ReceivedSnapshot {
    pub(super) shard: ShardId,
    pub(super) to: ReplicaId,
    pub(super) sender: NodeName,
    pub(super) head: SnapshotHead,
    pub(super) slot: Slot,
    pub(super) done: oneshot::Sender<()>,
}

#[derive(Serialize, Deserialize)]
struct SnapshotPart {
    shard: ShardId,
    to: ReplicaId,
    store: StoreId,
    stream: u64,
    number: u64,
    pairs: Pairs,
    /// If the next part has not come by then, the sender has gone.
    next_within: Duration,
    /// Comes with the last part.
    head: Option<SnapshotHead>,
}

impl PeerRequest for SnapshotPart {
    const NAME: &'static str = "shard.snapshot";
    const LANE: Lane = Lane::Bulk;
    /// Whether the part was taken.
    type Reply = bool;
}

/// A snapshot of which this node has received some parts.
struct IncomingSnapshot {
    stream: u64,
    next_part: u64,
    slot: Slot,
    last_part_at: Instant,
    next_within: Duration,
}

fn size(pairs: &[(Bytes, Bytes)]) -> usize {
    pairs.iter().map(|(key, value)| key.len() + value.len()).sum()
}

fn timeout_for(pairs: &[(Bytes, Bytes)]) -> Duration {
    PART_TIMEOUT + Duration::from_secs_f64(size(pairs) as f64 / SLOWEST_LINK)
}

pub(super) struct Snapshots {
    shards: Shards,
    /// For the peers that have snapshots under way or queued.
    turns: Mutex<VecMap<NodeName, Weak<Semaphore>>>,
    /// Cloned by each stream that has got a part through. Those share the configured rate.
    moving: Arc<()>,
    incoming: Mutex<VecMap<ShardId, IncomingSnapshot>>,
    /// Bounded by the requests that the transport runs at once, since each waits for the driver.
    driver: mpsc::UnboundedSender<ReceivedSnapshot>,
}

impl Snapshots {
    /// Takes parts from now on. Whole snapshots come out of the channel.
    pub(super) fn serve(shards: Shards) -> (Arc<Self>, mpsc::UnboundedReceiver<ReceivedSnapshot>) {
        let (driver, received) = mpsc::unbounded_channel();
        let this = Arc::new(Self {
            shards,
            turns: Mutex::default(),
            moving: Arc::default(),
            incoming: Mutex::default(),
            driver,
        });
        let receiver = this.clone();
        this.shards.0.transport.handle::<SnapshotPart, _>(move |peer, part| {
            let this = receiver.clone();
            async move { this.receive(peer.name, part).await.is_some() }
        });
        (this, received)
    }

    /// Returns the snapshot's index if it got as far as the last part. If not, the leader will ask
    /// for another.
    pub(super) async fn send(&self, snapshot: &OutgoingSnapshot) -> Result<Option<u64>, Error> {
        let &OutgoingSnapshot { shard, leader, to, has_answered, .. } = snapshot;
        let turns = self.turns_at(&snapshot.peer.node);
        let _turn = turns.acquire().await;
        // Until the view's index has been read, all of the log must stay.
        snapshot.log_needed_after.store(0, SeqCst);
        let view = self.shards.store().view();
        let replica = Descriptor::read(&*view, shard)?.zip(Progress::read(&*view, shard)?);
        let Some((Descriptor { id, slot, members }, progress)) = replica else { return Ok(None) };
        if id != leader || !members.peers.contains_key(&to) {
            return Ok(None);
        }
        snapshot.log_needed_after.store(progress.applied.index, SeqCst);
        let mut head = Some(SnapshotHead {
            leader,
            term: Term(progress.term),
            position: progress.applied,
            term_starts: TermStarts::read(&*view, shard)?.unwrap_or_default(),
            members,
            has_answered,
        });
        let stream = self.shards.env().random();
        // One part is read ahead, since the receiver is told how long the next may take.
        let (mut following, mut from) = read_part(&*view, slot, &[])?;
        let mut number = 0;
        let mut moving = None;
        loop {
            let pairs = std::mem::take(&mut following);
            if let Some(key) = from.take() {
                (following, from) = read_part(&*view, slot, &key)?;
            }
            let is_last = pairs.is_empty();
            let rate = self.shards.0.config.snapshot_rate;
            let streams = (Arc::strong_count(&self.moving) - 1).max(STREAMS_MAX);
            let pause = Duration::from_secs_f64((size(&pairs) * streams) as f64 / rate as f64);
            let part = SnapshotPart {
                shard,
                to,
                store: snapshot.peer.store,
                stream,
                number,
                pairs,
                next_within: pause + RESEND_LIMIT + timeout_for(&following) * 2,
                head: head.take_if(|_| is_last),
            };
            let is_taken = self.deliver(&snapshot.peer.node, &part).await;
            if is_last || !is_taken {
                return Ok(is_last.then_some(progress.applied.index));
            }
            snapshot.is_moving.store(true, SeqCst);
            moving.get_or_insert_with(|| self.moving.clone());
            sleep(pause).await;
            number += 1;
        }
    }

    fn turns_at(&self, node: &NodeName) -> Arc<Semaphore> {
        let mut all = self.turns.lock();
        all.retain(|_, turns| turns.strong_count() > 0);
        let turns = all.get(node).and_then(Weak::upgrade);
        let turns = turns.unwrap_or_else(|| Semaphore::new(STREAMS_MAX).into());
        all.insert(node.clone(), Arc::downgrade(&turns));
        turns
    }

    /// The first part is tried once, so that no log is kept for a dead node.
    async fn deliver(&self, to: &NodeName, part: &SnapshotPart) -> bool {
        let deadline = Instant::now() + RESEND_LIMIT;
        let mut retries = self.shards.retries(Backoff::PEER);
        loop {
            let sent = self.shards.0.transport.call(to, part, timeout_for(&part.pairs)).await;
            if sent.is_ok() || part.number == 0 || !retries.wait_within(deadline).await {
                return sent.unwrap_or(false);
            }
        }
    }

    async fn receive(&self, sender: NodeName, part: SnapshotPart) -> Option<()> {
        let slot = self.slot_for(&part)?;
        // The sync that switches the replica to this slot covers these writes too.
        self.shards.store().write(slot.batch_of(part.pairs)).await.ok()?;
        let Some(head) = part.head else { return Some(()) };
        {
            let mut incoming = self.incoming.lock();
            incoming.get(&part.shard).filter(|stream| stream.slot == slot)?;
            incoming.remove(&part.shard);
        }
        let (done, installed) = oneshot::channel();
        let received =
            ReceivedSnapshot { shard: part.shard, to: part.to, sender, head, slot, done };
        self.driver.send(received).ok()?;
        installed.await.ok()
    }

    /// `None` unless the part is the next of its stream.
    fn slot_for(&self, part: &SnapshotPart) -> Option<Slot> {
        if part.store != self.shards.store().id() {
            return None;
        }
        let mut incoming = self.incoming.lock();
        if part.number == 0 {
            let fresh = IncomingSnapshot {
                stream: part.stream,
                next_part: 0,
                slot: Slot::fresh(self.shards.env()),
                last_part_at: Instant::now(),
                next_within: RESEND_LIMIT,
            };
            if let Some(abandoned) = incoming.insert(part.shard, fresh) {
                sweep::spawn(&self.shards, abandoned.slot);
            }
        }
        let stream = incoming.get_mut(&part.shard)?;
        // A part may come twice, and its second writing changes nothing.
        let is_expected = matches!(stream.next_part.checked_sub(part.number), Some(0 | 1));
        (stream.stream == part.stream && is_expected).then(|| {
            stream.next_part = part.number + 1;
            stream.last_part_at = Instant::now();
            stream.next_within = part.next_within;
            stream.slot
        })
    }

    /// Frees the space of streams whose sender has gone.
    pub(super) fn drop_abandoned(&self) {
        self.incoming.lock().retain(|_, stream| {
            let is_abandoned = stream.last_part_at.elapsed() > stream.next_within;
            if is_abandoned {
                sweep::spawn(&self.shards, stream.slot);
            }
            !is_abandoned
        });
    }
}
