//! Calls on their way out, kept until their target has taken them.
//!
//! Each target has a stream of its own, with a window of its own, so a full mailbox holds up only
//! those who write to it.

mod key;
mod outgoing;
mod path;
mod stream;
mod window;

use std::{
    collections::HashMap,
    hash::BuildHasherDefault,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use crossbeam::utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};
use slab::Slab;
use tokio::{sync::Notify, time::Instant};

use self::{
    key::Hashed,
    stream::{Local, Stream},
};
pub(super) use self::{
    key::Key,
    outgoing::{Outgoing, Sink},
};
use super::{
    Remotes, Shared,
    wire::{Answer, CallId, Origin},
};
use crate::{
    actor::Failure,
    env::{Cork, Corked},
    membership::Liveness,
    transport::Lane,
};

/// Streams are spread over this many locks.
const PARTITIONS: u64 = 16;

/// What all streams of a partition may hold: 512 MiB for a node.
const PARTITION_BYTES_MAX: usize = 32 * 1024 * 1024;

/// In a partition that holds this much…
const CROWDED_BYTES: usize = PARTITION_BYTES_MAX / 4;

/// …a stream may hold only this, so that a few stalled targets do not take the room of all others.
const CROWDED_STREAM_BYTES_MAX: usize = 1024 * 1024;

/// How often held calls are looked at when nothing else happens, and so the longest that a blocked
/// scheduler delays the calls that it has made.
const TICK: Duration = Duration::from_millis(50);

/// The same while there are none, and only links need looking after.
const IDLE_TICK: Duration = Duration::from_millis(500);

/// A stream's id is made of a serial number, its slot and its partition. A partition's bytes run
/// out long before its slots.
const SLOTS: u64 = 1 << 20;

/// The slots that an empty partition keeps.
const IDLE_SLOTS: usize = 256;

/// A call that found no room, and what is notified when there may be some.
pub(super) struct Full {
    pub(super) call: Outgoing,
    pub(super) room: Option<Arc<Notify>>,
}

#[derive(Default)]
struct Partition {
    ids: HashMap<Key, u64, BuildHasherDefault<Hashed>>,
    streams: Slab<Stream>,
    opened: u64,
    bytes: usize,
}

fn slot_of(id: u64) -> usize {
    (id / PARTITIONS % SLOTS) as usize
}

impl Partition {
    /// Runs `change` on a stream, and removes the stream if nothing is left in it.
    fn with<T>(&mut self, id: u64, change: impl FnOnce(&mut Stream) -> T) -> Option<T> {
        let slot = slot_of(id);
        let stream = self.streams.get_mut(slot).filter(|stream| stream.id() == id)?;
        let before = stream.bytes();
        let output = change(stream);
        self.bytes = self.bytes + stream.bytes() - before;
        if stream.is_idle() {
            self.ids.remove(stream.key());
            self.streams.remove(slot);
        }
        Some(output)
    }

    fn is_full_for(&self, key: &Key) -> bool {
        let is_large = |id: &u64| self.streams[slot_of(*id)].bytes() >= CROWDED_STREAM_BYTES_MAX;
        self.bytes >= PARTITION_BYTES_MAX
            || (self.bytes >= CROWDED_BYTES && self.ids.get(key).is_some_and(is_large))
    }

    fn open(&mut self, key: &Key) -> u64 {
        self.opened += 1;
        let slot = self.streams.vacant_entry();
        let id = (self.opened.wrapping_mul(SLOTS) + slot.key() as u64).wrapping_mul(PARTITIONS)
            + key.hash % PARTITIONS;
        slot.insert(Stream::new(id, key.clone()));
        self.ids.insert(key.clone(), id);
        id
    }

    /// Also gives back the memory of a burst.
    fn ids(&mut self) -> Vec<u64> {
        if self.streams.is_empty() && self.streams.capacity() > IDLE_SLOTS {
            (self.streams, self.ids) = Default::default();
        }
        self.streams.iter().map(|(_, stream)| stream.id()).collect()
    }
}

#[derive(Default)]
pub(super) struct Outbox {
    partitions: [CachePadded<Mutex<Partition>>; PARTITIONS as usize],
    changed: Notify,
    /// [`Self::run`] has found no stream, and must be woken for the next.
    is_dozing: AtomicBool,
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
        let mut partition = self.partition(key.hash);
        if partition.is_full_for(key) {
            return Err(Box::new(Full { call, room: None }));
        }
        let stream = partition.ids.get(key).copied().unwrap_or_else(|| {
            if self.is_dozing.load(SeqCst) && self.is_dozing.swap(false, SeqCst) {
                self.wake();
            }
            partition.open(key)
        });
        let cork = Cork::current();
        let places = call.places();
        let push = |stream: &mut Stream| {
            let call = stream.push(remotes, call)?;
            Ok::<_, Box<Full>>((call, cork.filter(|cork| stream.cork(remotes, *cork))))
        };
        let (call, cork) = partition.with(stream, push).expect("it was just opened")?;
        match cork {
            Some(cork) => {
                drop(partition);
                cork.count_call(places as u32);
            }
            None => self.send(remotes, stream, partition, Stream::send_on_path),
        }
        Ok(CallId { stream, call })
    }

    /// Sends what the stream can send. Calls to this node are delivered with the lock released,
    /// since their answer may come at once; the stream lets one thread at a time do that.
    fn send<'a>(
        &'a self,
        remotes: &Remotes,
        id: u64,
        mut partition: MutexGuard<'a, Partition>,
        first: fn(&mut Stream, &Remotes) -> Option<Local>,
    ) {
        let mut local = partition.with(id, |stream| first(stream, remotes));
        while let Some(Some((target, head, calls))) = local {
            MutexGuard::unlocked(&mut partition, || {
                remotes.accept(head, target.aim(), calls, None);
            });
            local = partition.with(id, |stream| {
                stream.delivered();
                stream.send(remotes)
            });
        }
    }

    /// Never delivers anything itself, so it may be called from inside a mailbox or a host.
    pub(super) fn answered(
        &self,
        remotes: &Remotes,
        Origin { stream: id, path }: Origin,
        answers: impl IntoIterator<Item = (u64, Answer)>,
    ) {
        let answered = |stream: &mut Stream| {
            for (call, answer) in answers {
                stream.answered(remotes, path, call, answer);
            }
            stream.is_stalled()
        };
        if self.partition(id).with(id, answered) == Some(true) {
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
            (partition.ids, partition.bytes) = (HashMap::default(), PARTITION_BYTES_MAX);
            streams.into_iter().for_each(|(_, stream)| stream.close(remotes));
        }
    }

    /// Moves streams on when leaders or links change, and ends waits that have run out.
    pub(super) async fn run(&self, remotes: &Remotes) -> std::convert::Infallible {
        let mut leaders = remotes.0.locator.changes();
        let mut tick = TICK;
        let mut tended = Instant::now();
        let mut is_linked = false;
        let mut last_opened: u64 = 0;
        loop {
            tokio::select! {
                biased;
                () = self.changed.notified() => {}
                Ok(()) = leaders.changed() => {}
                () = tokio::time::sleep(tick) => {}
            }
            let now = Instant::now();
            if now >= tended + TICK {
                tended = now;
                is_linked = dial_members(remotes);
                remotes.0.epochs.expire(now);
            }
            for number in 0..PARTITIONS {
                let ids = self.partition(number).ids();
                for id in ids {
                    {
                        let mut partition = self.partition(number);
                        partition.with(id, |stream| stream.review(remotes, now));
                        self.send(remotes, id, partition, Stream::send);
                    }
                    // Raft shares this thread, and needs it most when many calls are held.
                    tokio::task::coop::consume_budget().await;
                }
            }
            // Only after a whole tick without news, so that a trickle of calls wakes nobody.
            let opened = self.partitions.iter().map(|partition| partition.lock().opened).sum();
            let is_quiet = std::mem::replace(&mut last_opened, opened) == opened && tended == now;
            self.is_dozing.store(is_quiet && is_linked, SeqCst);
            tick = if is_quiet && is_linked && self.is_empty() { IDLE_TICK } else { TICK };
            tokio::task::yield_now().await;
        }
    }
}

impl Corked for Shared {
    fn uncork(self: Arc<Self>, id: u64) {
        let remotes = Remotes(self);
        let outbox = &remotes.0.outbox;
        if outbox.partition(id).with(id, |stream| stream.uncork(&remotes)) == Some(true) {
            outbox.wake();
        }
    }
}

/// Has links up before they are needed, so that a failover does not wait for a handshake.
/// Says whether all are up.
fn dial_members(remotes: &Remotes) -> bool {
    let view = remotes.0.membership.view();
    let live = view.members.values().filter(|it| it.liveness == Liveness::Live);
    let others = live.filter(|it| it.name != *remotes.node());
    others.filter(|it| remotes.0.transport.link(&it.name, Lane::Calls).is_none()).count() == 0
}
