//! Calls on their way out, kept until their target has taken them.
//!
//! Each target has a stream of its own, with a window of its own, so a full mailbox holds up only
//! those who write to it.

mod outgoing;
mod path;
mod stream;

use std::{
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, BuildHasherDefault},
    sync::Arc,
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};
use tokio::{sync::Notify, time::Instant};
use xxhash_rust::xxh3::Xxh3Default;

pub(super) use self::outgoing::{Outgoing, Sink};
use self::stream::Stream;
use super::{
    Remotes,
    wire::{Answer, CallId, Target},
};
use crate::{actor::Failure, ids::Term, membership::Liveness, transport::Lane};

/// Streams are spread over this many locks.
const PARTITIONS: u64 = 16;

/// What all streams of a partition may hold: 512 MiB for a node.
const PARTITION_BYTES_MAX: usize = 32 * 1024 * 1024;

/// How often held calls are looked at when nothing else happens.
const TICK: Duration = Duration::from_millis(50);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub(super) target: Arc<Target>,
    /// False for calls that are being relayed, so that none is relayed twice.
    pub(super) may_relay: bool,
    /// For calls from the actors of the target's own shard, their term. A hand-over treats them
    /// differently, so they have a stream of their own.
    pub(super) from_within: Option<Term>,
}

/// A call that found no room, and what is notified when there may be some.
pub(super) struct Full {
    pub(super) call: Outgoing,
    pub(super) room: Option<Arc<Notify>>,
}

#[derive(Default)]
struct Partition {
    ids: HashMap<Key, u64>,
    streams: BTreeMap<u64, Stream>,
    opened: u64,
    bytes: usize,
}

impl Partition {
    /// Runs `change` on a stream, and removes the stream if nothing is left in it.
    fn with<T>(&mut self, id: u64, change: impl FnOnce(&mut Stream) -> T) -> Option<T> {
        let stream = self.streams.get_mut(&id)?;
        let before = stream.bytes();
        let output = change(stream);
        self.bytes = self.bytes + stream.bytes() - before;
        if stream.is_idle() {
            self.ids.remove(stream.key());
            self.streams.remove(&id);
        }
        Some(output)
    }
}

#[derive(Default)]
pub(super) struct Outbox {
    partitions: [Mutex<Partition>; PARTITIONS as usize],
    changed: Notify,
}

impl Outbox {
    fn partition(&self, number: u64) -> MutexGuard<'_, Partition> {
        self.partitions[(number % PARTITIONS) as usize].lock()
    }

    pub(super) fn push(
        &self,
        remotes: &Remotes,
        key: &Key,
        call: Outgoing,
    ) -> Result<CallId, Box<Full>> {
        let hash = BuildHasherDefault::<Xxh3Default>::default().hash_one(key);
        let number = hash % PARTITIONS;
        let mut partition = self.partition(number);
        if partition.bytes >= PARTITION_BYTES_MAX {
            return Err(Box::new(Full { call, room: None }));
        }
        let stream = partition.ids.get(key).copied().unwrap_or_else(|| {
            partition.opened += 1;
            let id = partition.opened * PARTITIONS + number;
            partition.ids.insert(key.clone(), id);
            partition.streams.insert(id, Stream::new(id, hash ^ remotes.0.caller, key.clone()));
            id
        });
        let call = partition
            .with(stream, |stream| stream.push(remotes, call))
            .expect("it was just opened")?;
        self.send(remotes, stream, partition);
        Ok(CallId { stream, call, path: 0 })
    }

    /// Sends what the stream can send. Calls to this node are delivered with the lock released,
    /// since their answer may come at once; the stream lets one thread at a time do that.
    fn send<'a>(&'a self, remotes: &Remotes, id: u64, mut partition: MutexGuard<'a, Partition>) {
        while let Some(local) = partition.with(id, |stream| stream.send(remotes)).flatten() {
            MutexGuard::unlocked(&mut partition, || {
                local.into_iter().for_each(|call| remotes.accept(call, None));
            });
            partition.with(id, Stream::delivered);
        }
    }

    /// Never delivers anything itself, so it may be called from inside a mailbox or a host.
    pub(super) fn answered(&self, remotes: &Remotes, id: CallId, answer: Answer) {
        let answered = |stream: &mut Stream| stream.answered(remotes, id, answer);
        if self.partition(id.stream).with(id.stream, answered) == Some(true) {
            self.wake();
        }
    }

    /// Withdraws an ask whose caller has stopped waiting. `None` if it has been answered.
    pub(super) fn abandon(&self, remotes: &Remotes, id: CallId) -> Option<Failure> {
        self.partition(id.stream)
            .with(id.stream, |stream| stream.abandon(remotes, id.call))
            .flatten()
    }

    /// As [`Self::abandon`], but only if the ask has not left this node.
    pub(super) fn withdraw(&self, remotes: &Remotes, id: CallId) -> Option<Failure> {
        self.partition(id.stream)
            .with(id.stream, |stream| stream.withdraw(remotes, id.call))
            .flatten()
    }

    pub(super) fn wake(&self) {
        self.changed.notify_one();
    }

    pub(super) fn is_empty(&self) -> bool {
        self.partitions.iter().all(|partition| partition.lock().streams.is_empty())
    }

    /// Fails every call.
    pub(super) fn close(&self, remotes: &Remotes) {
        for partition in &self.partitions {
            let mut partition = partition.lock();
            let streams = std::mem::take(&mut partition.streams);
            // No room is left for later calls.
            (partition.ids, partition.bytes) = (HashMap::new(), PARTITION_BYTES_MAX);
            streams.into_values().for_each(|stream| stream.close(remotes));
        }
    }

    /// Moves streams on when leaders or links change, and ends waits that have run out.
    pub(super) async fn run(&self, remotes: &Remotes) -> std::convert::Infallible {
        let mut leaders = remotes.0.locator.changes();
        loop {
            tokio::select! {
                biased;
                () = self.changed.notified() => {}
                Ok(()) = leaders.changed() => {}
                () = tokio::time::sleep(TICK) => dial_members(remotes),
            }
            let now = Instant::now();
            for number in 0..PARTITIONS {
                let ids: Vec<_> = self.partition(number).streams.keys().copied().collect();
                for id in ids {
                    {
                        let mut partition = self.partition(number);
                        partition.with(id, |stream| stream.review(remotes, now));
                        self.send(remotes, id, partition);
                    }
                    // Raft shares this thread, and needs it most when many calls are held.
                    tokio::task::coop::consume_budget().await;
                }
            }
            tokio::task::yield_now().await;
        }
    }
}

/// Has links up before they are needed, so that a failover does not wait for a handshake.
fn dial_members(remotes: &Remotes) {
    let transport = &remotes.0.transport;
    for member in remotes.0.membership.view().members.values() {
        if member.liveness == Liveness::Live && member.name != transport.identity().name {
            transport.link(&member.name, Lane::Calls);
        }
    }
}
