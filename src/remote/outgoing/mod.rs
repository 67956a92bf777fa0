//! Calls on their way out, kept until their target has taken them.
//!
//! Each target has a stream of its own, with a window of its own, so a full mailbox holds up only
//! those who write to it.

mod call;
mod key;
mod path;
mod permits;
mod stream;
mod waiting;
mod waitlist;
mod window;

use std::{
    collections::{BTreeSet, HashMap},
    convert::Infallible,
    hash::BuildHasherDefault,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use crossbeam::utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};
use slab::Slab;
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

pub(super) use self::{
    call::{OutgoingCall, ReplySink},
    key::StreamKey,
    path::reachable_leader,
    permits::Permits,
    stream::LocalBatch,
};
use self::{key::KeyHasher, stream::CallStream};
use crate::{
    actor::{Failure, Reason},
    env::{DeferredFlush, Flushable},
    membership::Liveness,
    remote::{
        Priority,
        context::CallContext,
        wire::{CallAnswer, CallId, ReplyAddress},
    },
    transport::Lane,
};

/// Streams are spread over this many locks.
const GROUPS: u64 = 16;

/// What all streams of a group may hold: 512 MiB for a node.
const PARTITION_BYTES_MAX: usize = 32 * 1024 * 1024;

/// What work that has begun may hold beyond that.
const BEGUN_RESERVE_BYTES: usize = PARTITION_BYTES_MAX / 4;

/// In a group that holds this much…
const CROWDED_BYTES: usize = PARTITION_BYTES_MAX / 4;

/// …a stream may hold only this, so that a few stalled targets do not take the room of all others.
const CROWDED_STREAM_BYTES_MAX: usize = 1024 * 1024;

/// How often waiting calls are looked at when nothing else happens, and so the longest that a blocked
/// scheduler delays the calls that it has made.
const REVIEW_INTERVAL: Duration = Duration::from_millis(50);

/// The same while there are none, and only links need looking after.
const IDLE_REVIEW_INTERVAL: Duration = Duration::from_millis(500);

/// A stream's id is made of a serial number, its slot and its group. A group's bytes run
/// out long before half of its slots do, and calls that wait for room get only the other half.
const SLOTS: u64 = 1 << 20;

/// Batches of one stream that a thread delivers to this node in a row. Answers can let in more for ever.
const DELIVERIES_AT_ONCE: usize = 64;

/// The slots that an empty group keeps.
const IDLE_SLOTS: usize = 256;

#[derive(Default)]
struct StreamGroup {
    ids: HashMap<StreamKey, u64, BuildHasherDefault<KeyHasher>>,
    streams: Slab<CallStream>,
    opened: u64,
    bytes: usize,
    is_closed: bool,
}

fn slot_of(id: u64) -> usize {
    (id / GROUPS % SLOTS) as usize
}

impl StreamGroup {
    /// Runs `change` on a stream, and removes the stream if nothing is left in it.
    fn with<T>(&mut self, id: u64, change: impl FnOnce(&mut CallStream) -> T) -> Option<T> {
        let slot = slot_of(id);
        let stream = self.streams.get_mut(slot).filter(|stream| stream.id == id)?;
        let before = stream.bytes;
        let output = change(stream);
        self.bytes = self.bytes + stream.bytes - before;
        if stream.is_idle() {
            self.ids.remove(&stream.key);
            self.streams.remove(slot);
        }
        Some(output)
    }

    #[inline]
    fn is_full_for(&self, context: &CallContext, key: &StreamKey, priority: Priority) -> bool {
        if self.is_closed || self.bytes < stream::BYTES_MAX / 2 {
            return self.is_closed;
        }
        let is_crowded = self.bytes >= CROWDED_BYTES;
        let has_no_way = || {
            context
                .shard_of(&key.target.place)
                .is_some_and(|it| reachable_leader(context, it).is_none())
        };
        let stream_max = if is_crowded { CROWDED_STREAM_BYTES_MAX } else { usize::MAX };
        let (group_max, stream_max) = match priority {
            Priority::Begun if !has_no_way() => {
                (PARTITION_BYTES_MAX + BEGUN_RESERVE_BYTES, stream_max)
            }
            _ if priority.gives_way() => {
                (PARTITION_BYTES_MAX / 2, stream_max.min(stream::BYTES_MAX) / 2)
            }
            _ if is_crowded && has_no_way() => (PARTITION_BYTES_MAX / 2, stream_max),
            _ => (PARTITION_BYTES_MAX, stream_max),
        };
        let is_large = |id: &u64| self.streams[slot_of(*id)].bytes >= stream_max;
        self.bytes >= group_max || self.ids.get(key).is_some_and(is_large)
    }

    /// Gives what room there is to the calls on a stream's waitlist, in their order.
    fn promote_waiting(&mut self, context: &CallContext, id: u64) {
        while let Some(stream) = self.streams.get(slot_of(id)).filter(|stream| stream.id == id)
            && let Some(priority) = stream.next_to_promote()
            && !self.is_full_for(context, &stream.key, priority)
        {
            self.with(id, |stream| stream.promote_next(context));
        }
    }

    fn open(&mut self, key: &StreamKey) -> u64 {
        self.opened += 1;
        let slot = self.streams.vacant_entry();
        let id = (self.opened.wrapping_mul(SLOTS) + slot.key() as u64).wrapping_mul(GROUPS)
            + key.hash % GROUPS;
        slot.insert(CallStream::new(id, key.clone()));
        self.ids.insert(key.clone(), id);
        id
    }

    /// The ids of all streams. If there are none, it gives back the memory of a burst.
    fn ids(&mut self) -> Vec<u64> {
        if self.streams.is_empty() && self.streams.capacity() > IDLE_SLOTS {
            self.streams = Slab::new();
            self.ids = HashMap::default();
        }
        self.streams.iter().map(|(_, stream)| stream.id).collect()
    }
}

/// Takes the calls that a node makes to itself.
type DeliverLocally<'a> = &'a (dyn Fn(LocalBatch) + Sync);

pub(super) struct OutgoingCalls {
    context: Arc<CallContext>,
    groups: [CachePadded<Mutex<StreamGroup>>; GROUPS as usize],
    changed: Notify,
    /// [`Self::run`] has found no stream, and must be woken for the next.
    is_idle: AtomicBool,
    /// Streams with calls to this node, which [`Self::run`] is to deliver.
    to_deliver: Mutex<BTreeSet<u64>>,
    has_to_deliver: Notify,
}

impl OutgoingCalls {
    pub(super) fn new(context: Arc<CallContext>) -> Self {
        Self {
            context,
            groups: Default::default(),
            changed: Notify::new(),
            is_idle: false.into(),
            to_deliver: Mutex::default(),
            has_to_deliver: Notify::new(),
        }
    }

    fn group(&self, number: u64) -> MutexGuard<'_, StreamGroup> {
        self.groups[(number % GROUPS) as usize].lock()
    }

    #[inline]
    fn find_or_open(&self, group: &mut StreamGroup, key: &StreamKey) -> u64 {
        group.ids.get(key).copied().unwrap_or_else(|| {
            if self.is_idle.load(SeqCst) && self.is_idle.swap(false, SeqCst) {
                self.wake();
            }
            group.open(key)
        })
    }

    /// Gives the call back if there is no room. It may then [wait](waitlist) for some.
    pub(super) fn push(
        self: &Arc<Self>,
        local: DeliverLocally<'_>,
        key: &StreamKey,
        call: OutgoingCall,
    ) -> Result<CallId, Box<OutgoingCall>> {
        let mut group = self.group(key.hash);
        if group.is_full_for(&self.context, key, call.envelope.priority()) {
            return Err(Box::new(call));
        }
        let stream = self.find_or_open(&mut group, key);
        let deferred = DeferredFlush::current();
        let credits = call.credits();
        let push = |stream: &mut CallStream| {
            let call = stream.push(&self.context, call)?;
            Ok::<_, Box<OutgoingCall>>((
                call,
                deferred.filter(|deferred| stream.defer_flush(self, *deferred)),
            ))
        };
        let (call, deferred) = group.with(stream, push).expect("it was just opened")?;
        match deferred {
            Some(deferred) => {
                drop(group);
                deferred.count_call(credits as u32);
            }
            None => self.send(local, stream, group, CallStream::send_on_path),
        }
        Ok(CallId { stream, call })
    }

    /// Sends what the stream can send. Calls to this node are delivered with the lock released,
    /// since their answer may come at once; the stream lets one thread at a time do that.
    fn send<'a>(
        &'a self,
        local: DeliverLocally<'_>,
        id: u64,
        mut group: MutexGuard<'a, StreamGroup>,
        first: impl FnOnce(&mut CallStream, &CallContext) -> Option<LocalBatch>,
    ) {
        let context = &*self.context;
        let mut batch = group.with(id, |stream| first(stream, context));
        let mut delivered = 0;
        while let Some(Some(calls)) = batch {
            delivered += 1;
            MutexGuard::unlocked(&mut group, || local(calls));
            batch = group.with(id, |stream| {
                stream.delivering = false;
                if delivered < DELIVERIES_AT_ONCE {
                    return stream.send(context);
                }
                self.deliver_later(id);
                None
            });
        }
    }

    /// Never delivers anything itself, so it may be called from inside a mailbox or a host.
    pub(super) fn answered(
        &self,
        ReplyAddress { stream: id, path }: ReplyAddress,
        answers: impl IntoIterator<Item = (u64, CallAnswer)>,
    ) {
        let answered = |stream: &mut CallStream| {
            for (call, answer) in answers {
                stream.answered(&self.context, path, call, answer);
            }
            (stream.is_stalled(), stream.should_promote())
        };
        let mut group = self.group(id);
        let (is_stalled, should_promote) = group.with(id, answered).unwrap_or_default();
        if should_promote {
            self.promote_and_send(&mut group, id);
        }
        drop(group);
        if is_stalled {
            self.wake();
        }
    }

    fn promote_and_send(&self, group: &mut StreamGroup, id: u64) {
        group.promote_waiting(&self.context, id);
        if group.with(id, |stream| stream.send_promoted(&self.context)) == Some(true) {
            self.deliver_later(id);
        }
    }

    fn deliver_later(&self, id: u64) {
        self.to_deliver.lock().insert(id);
        self.has_to_deliver.notify_one();
    }

    /// `answer` receives from the sink of the ask `id`.
    pub(super) fn pending(&self, id: CallId, answer: AskReceiver) -> PendingAsk<'_> {
        PendingAsk { calls: self, id: Some(id), answer }
    }

    pub(super) fn wake(&self) {
        self.changed.notify_one();
    }

    pub(super) fn is_empty(&self) -> bool {
        self.groups.iter().all(|group| group.lock().streams.is_empty())
    }

    /// Fails every call.
    pub(super) fn close(&self) {
        for group in &self.groups {
            let mut group = group.lock();
            let streams = std::mem::take(&mut group.streams);
            group.is_closed = true;
            group.ids = HashMap::default();
            streams.into_iter().for_each(|(_, stream)| stream.close(&self.context));
        }
    }

    /// Sends the calls that could not be sent at once.
    pub(super) async fn run(&self, local: DeliverLocally<'_>) -> Infallible {
        tokio::select! {
            biased;
            never = self.review_streams(local) => never,
            never = self.send_with_permits(local) => never,
            never = self.deliver_promoted(local) => never,
        }
    }

    async fn deliver_promoted(&self, local: DeliverLocally<'_>) -> Infallible {
        loop {
            self.has_to_deliver.notified().await;
            let ids = std::mem::take(&mut *self.to_deliver.lock());
            for id in ids {
                self.send(local, id, self.group(id), CallStream::send);
                tokio::task::coop::consume_budget().await;
            }
            tokio::task::yield_now().await;
        }
    }

    async fn send_with_permits(&self, local: DeliverLocally<'_>) -> Infallible {
        let permits = &self.context.permits;
        loop {
            permits.has_granted.notified().await;
            for (id, permit) in permits.take_granted() {
                self.send(local, id, self.group(id), |stream, it| {
                    stream.send_with_permit(it, permit)
                });
                tokio::task::coop::consume_budget().await;
            }
            tokio::task::yield_now().await;
        }
    }

    /// Moves streams on when leaders or links change, and ends waits that have run out.
    async fn review_streams(&self, local: DeliverLocally<'_>) -> Infallible {
        let context = &*self.context;
        let mut leaders = context.locator.changes();
        let mut interval = REVIEW_INTERVAL;
        let mut maintained_at = Instant::now();
        let mut is_linked = false;
        let mut last_opened: u64 = 0;
        loop {
            tokio::select! {
                biased;
                () = self.changed.notified() => {}
                Ok(()) = leaders.changed() => {}
                () = tokio::time::sleep(interval) => {}
            }
            let now = Instant::now();
            let mut open_requests = None;
            if now >= maintained_at + REVIEW_INTERVAL {
                open_requests = Some(context.requests.begin_scan());
                maintained_at = now;
                is_linked = dial_members(context);
                context.epochs.expire(now);
            }
            for number in 0..GROUPS {
                let ids = self.group(number).ids();
                for id in ids {
                    {
                        let mut group = self.group(number);
                        group.with(id, |stream| {
                            stream.review(context, now);
                            if let Some(open) = &mut open_requests {
                                stream.add_open_requests(context, open);
                            }
                        });
                        group.promote_waiting(context, id);
                        self.send(local, id, group, CallStream::send);
                    }
                    // Raft shares this thread, and needs it most when many calls are held.
                    tokio::task::coop::consume_budget().await;
                }
            }
            if let Some(open) = open_requests {
                context.requests.end_scan(open);
            }
            // Only after a whole interval without a new stream, so that a trickle of calls wakes nobody.
            let opened = self.groups.iter().map(|group| group.lock().opened).sum();
            let is_quiet =
                std::mem::replace(&mut last_opened, opened) == opened && maintained_at == now;
            self.is_idle.store(is_quiet && is_linked, SeqCst);
            interval = if is_quiet && is_linked && self.is_empty() {
                IDLE_REVIEW_INTERVAL
            } else {
                REVIEW_INTERVAL
            };
            tokio::task::yield_now().await;
        }
    }
}

impl Flushable for OutgoingCalls {
    fn flush_deferred(self: Arc<Self>, id: u64) {
        if self.group(id).with(id, |stream| stream.flush_deferred(&self.context)) == Some(true) {
            self.wake();
        }
    }
}

type AskReceiver = oneshot::Receiver<Result<Bytes, Failure>>;

/// An ask that is on its way. Dropping it frees its room in the stream's window.
pub(crate) struct PendingAsk<'a> {
    calls: &'a OutgoingCalls,
    /// `None` once it has left its stream.
    id: Option<CallId>,
    answer: AskReceiver,
}

impl PendingAsk<'_> {
    /// Safe to cancel. It resolves once.
    pub(crate) async fn answer(&mut self) -> Result<Bytes, Failure> {
        let answer = (&mut self.answer).await;
        self.id = None;
        answer.unwrap_or(Err(Failure::OutcomeUnknown(Reason::Stopped)))
    }

    /// Takes the ask back, if it has not left this node.
    pub(crate) fn withdraw(&self) -> Option<Failure> {
        self.end(CallStream::withdraw)
    }

    /// Stops waiting. An answer that has just come still counts.
    pub(crate) fn abandon(mut self) -> Result<Bytes, Failure> {
        let abandoned = self.end(CallStream::abandon);
        self.id = None;
        let outcome = abandoned.map(Err).or_else(|| self.answer.try_recv().ok());
        outcome.unwrap_or(Err(Failure::OutcomeUnknown(Reason::Stopped)))
    }

    fn end(
        &self,
        how: fn(&mut CallStream, &CallContext, u64) -> Option<Failure>,
    ) -> Option<Failure> {
        let CallId { stream, call } = self.id?;
        self.calls.group(stream).with(stream, |it| how(it, &self.calls.context, call))?
    }
}

impl Drop for PendingAsk<'_> {
    fn drop(&mut self) {
        self.end(CallStream::abandon);
    }
}

/// Has links up before they are needed, so that a failover does not wait for a handshake.
/// Says whether all are up.
fn dial_members(context: &CallContext) -> bool {
    let view = context.membership.view();
    let live = view.members.values().filter(|it| it.liveness == Liveness::Live);
    let others = live.filter(|it| it.name != context.transport.identity().name);
    others.filter(|it| context.transport.link(&it.name, Lane::Calls).is_none()).count() == 0
}
