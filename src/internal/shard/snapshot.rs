//! Snapshots, streamed beside Raft in bounded memory.
//!
//! The sender reads a replica's data and its position from one view of the store. The receiver
//! writes the parts into a fresh slot, and only then offers Raft the position.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Semaphore, oneshot},
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{
    Error,
    driver::Command,
    layout::{Descriptor, Position, Progress, ShardRecord, Slot, TermStarts},
    lease::LeaseContext,
    members::{Members, Peer},
    state::after,
    sweep,
};
use crate::{
    ids::{NodeName, ReplicaId, ShardId, StoreId, Term},
    storage::{Batch, Space},
    transport::{Lane, Request, Transport},
};

/// Small enough that reading or writing one part does not delay a probe.
const PART_BYTES: usize = 256 * 1024;

/// Snapshots that one node sends at a time. They share the configured rate.
const STREAMS_MAX: usize = 2;

/// Allows for a sync that stalls for seconds.
const PART_TIMEOUT: Duration = Duration::from_secs(10);

/// Bytes a second. A part has longer by its size, since one value can be far above a part's.
const SLOWEST_LINK: f64 = 32.0 * 1024.0;

/// For so long a part is sent again, so that a broken connection does not undo a long stream.
const PATIENCE: Duration = Duration::from_secs(20);

const RESEND_PAUSE: Duration = Duration::from_millis(200);

/// The index as of which a snapshot is taken, once it has had its turn.
pub(super) type Start = Arc<OnceLock<u64>>;

/// A leader's wish to send a snapshot.
pub(super) struct Order {
    pub(super) shard: ShardId,
    pub(super) leader: ReplicaId,
    pub(super) to: ReplicaId,
    pub(super) peer: Peer,
    pub(super) has_answered: bool,
    pub(super) start: Start,
    pub(super) cancelled: CancellationToken,
}

/// What Raft must know of a snapshot.
#[derive(Serialize, Deserialize)]
pub(super) struct Head {
    pub(super) leader: ReplicaId,
    /// The sender's when it took the snapshot, so none before that in which `position` committed.
    pub(super) term: Term,
    pub(super) position: Position,
    pub(super) term_starts: TermStarts,
    pub(super) members: Members,
    /// Whether the receiving replica has acknowledged entries, and so must exist.
    pub(super) has_answered: bool,
}

/// A whole snapshot, on this node's disk.
pub(super) struct Received {
    pub(super) shard: ShardId,
    pub(super) to: ReplicaId,
    pub(super) sender: NodeName,
    pub(super) head: Head,
    pub(super) slot: Slot,
    pub(super) done: oneshot::Sender<()>,
}

#[derive(Serialize, Deserialize)]
struct Part {
    shard: ShardId,
    to: ReplicaId,
    store: StoreId,
    stream: u64,
    number: u64,
    pairs: Vec<(Bytes, Bytes)>,
    /// If the next part has not come by then, the sender has gone.
    next_within: Duration,
    /// Comes with the last part.
    head: Option<Head>,
}

impl Request for Part {
    const NAME: &'static str = "shard.snapshot";
    const LANE: Lane = Lane::Bulk;
    /// Whether the part was taken.
    type Reply = bool;
}

struct Incoming {
    stream: u64,
    next: u64,
    slot: Slot,
    touched: Instant,
    next_within: Duration,
}

fn size(pairs: &[(Bytes, Bytes)]) -> usize {
    pairs.iter().map(|(key, value)| key.len() + value.len()).sum()
}

fn timeout_for(pairs: &[(Bytes, Bytes)]) -> Duration {
    PART_TIMEOUT + Duration::from_secs_f64(size(pairs) as f64 / SLOWEST_LINK)
}

pub(super) struct Snapshots {
    context: LeaseContext,
    transport: Transport,
    bytes_per_second: u64,
    streams: Semaphore,
    incoming: Mutex<BTreeMap<ShardId, Incoming>>,
}

impl Snapshots {
    pub(super) fn serve(context: LeaseContext, transport: Transport, rate: u64) -> Arc<Self> {
        let this = Arc::new(Self {
            context,
            transport,
            bytes_per_second: rate,
            streams: Semaphore::new(STREAMS_MAX),
            incoming: Mutex::default(),
        });
        let receiver = this.clone();
        this.transport.handle::<Part, _>(move |peer, part| {
            let this = receiver.clone();
            async move { this.receive(peer.name, part).await.is_some() }
        });
        this
    }

    /// Returns whether it got as far as the last part. If not, the leader will order another.
    pub(super) async fn send(&self, order: &Order) -> Result<bool, Error> {
        let _turn = self.streams.acquire().await;
        let view = self.context.store.view();
        let (Some(Descriptor { id, slot, members }), Some(progress)) =
            (Descriptor::read(&*view, order.shard)?, Progress::read(&*view, order.shard)?)
        else {
            return Ok(false);
        };
        if id != order.leader || !members.peers.contains_key(&order.to) {
            return Ok(false);
        }
        order.start.get_or_init(|| progress.applied.index);
        let mut head = Some(Head {
            leader: id,
            term: Term(progress.term),
            position: progress.applied,
            term_starts: TermStarts::read(&*view, order.shard)?.unwrap_or_default(),
            members,
            has_answered: order.has_answered,
        });
        let stream = self.context.env.random();
        let mut from = slot.key(&[]);
        let read = |from: &[u8]| view.scan(Space::State, from, &slot.end(), PART_BYTES);
        let mut following = read(&from)?;
        let mut number = 0;
        loop {
            let pairs = std::mem::take(&mut following);
            if let Some((key, _)) = pairs.last() {
                from = after(key);
                following = read(&from)?;
            }
            let is_last = pairs.is_empty();
            let pause = (size(&pairs) * STREAMS_MAX) as f64 / self.bytes_per_second as f64;
            let pause = Duration::from_secs_f64(pause);
            let part = Part {
                shard: order.shard,
                to: order.to,
                store: order.peer.store,
                stream,
                number,
                pairs: pairs.into_iter().map(|(k, v)| (k.slice(Slot::BYTES..), v)).collect(),
                next_within: pause + PATIENCE + timeout_for(&following) * 2,
                head: head.take_if(|_| is_last),
            };
            let is_taken = self.deliver(&order.peer.node, &part).await;
            if is_last || !is_taken {
                return Ok(is_last);
            }
            sleep(pause).await;
            number += 1;
        }
    }

    /// The first part is tried once, so that orders for a dead node do not hold up the others.
    async fn deliver(&self, to: &NodeName, part: &Part) -> bool {
        let began = Instant::now();
        loop {
            match self.transport.call(to, part, timeout_for(&part.pairs)).await {
                Ok(is_taken) => return is_taken,
                Err(_) if part.number == 0 || began.elapsed() >= PATIENCE => return false,
                Err(_) => sleep(RESEND_PAUSE).await,
            }
        }
    }

    async fn receive(&self, sender: NodeName, part: Part) -> Option<()> {
        let slot = self.slot_for(&part)?;
        let mut batch = Batch::default();
        for (key, value) in part.pairs {
            batch.put(Space::State, slot.key(&key), value);
        }
        // The sync that switches the replica to this slot covers these writes too.
        self.context.store.write(batch).await.ok()?;
        let Some(head) = part.head else { return Some(()) };
        {
            let mut incoming = self.incoming.lock();
            incoming.get(&part.shard).filter(|stream| stream.slot == slot)?;
            incoming.remove(&part.shard);
        }
        let (done, installed) = oneshot::channel();
        let received = Received { shard: part.shard, to: part.to, sender, head, slot, done };
        self.context.driver.send(Command::Install(Box::new(received))).ok()?;
        installed.await.ok()
    }

    fn slot_for(&self, part: &Part) -> Option<Slot> {
        if part.store != self.context.store.id() {
            return None;
        }
        let mut incoming = self.incoming.lock();
        if part.number == 0 {
            let slot = Slot::fresh(&*self.context.env);
            let fresh = Incoming {
                stream: part.stream,
                next: 0,
                slot,
                touched: Instant::now(),
                next_within: PATIENCE,
            };
            if let Some(abandoned) = incoming.insert(part.shard, fresh) {
                sweep::spawn(&self.context.store, abandoned.slot);
            }
        }
        let stream = incoming.get_mut(&part.shard)?;
        // A part may come twice, and its second writing changes nothing.
        let is_expected =
            stream.next == part.number || stream.next.checked_sub(1) == Some(part.number);
        (stream.stream == part.stream && is_expected).then(|| {
            stream.next = part.number + 1;
            stream.touched = Instant::now();
            stream.next_within = part.next_within;
            stream.slot
        })
    }

    /// Frees the space of streams whose sender has gone.
    pub(super) fn drop_abandoned(&self) {
        let is_abandoned = |_: &_, it: &mut Incoming| it.touched.elapsed() > it.next_within;
        for (_, abandoned) in self.incoming.lock().extract_if(.., is_abandoned) {
            sweep::spawn(&self.context.store, abandoned.slot);
        }
    }
}
