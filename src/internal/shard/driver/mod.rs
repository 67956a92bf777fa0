//! The one loop that drives all of a node's replicas.
//!
//! Each turn takes the probes and votes that have arrived, then a bounded part of the entries and
//! proposals, collects what the replicas have ready, and sends that to each peer.
//! One batch is written at a time, off this loop; the next fills meanwhile. Whatever
//! reads the store is a task on another thread, whose result is one more input of the loop.

mod appends;
mod claims;
mod peers;
mod readiness;
mod stalls;
mod tick;
mod watchdog;

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{
    StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use raft::eraftpb::Entry;
use tokio::{
    sync::{mpsc, oneshot},
    time::{MissedTickBehavior, interval},
};

pub(super) use self::peers::Arrivals;
use self::{
    peers::{Arrival, Peers},
    stalls::Decline,
    watchdog::Watchdog,
};
use super::{
    Error, Roster, Shards, StartRefusal, State,
    directory::{Claim, GossipReader},
    effects::{Effects, LogRead, WriteReceipt, WriteRound},
    layout::{self, Descriptor, ShardRecord, Slot, Tombstone},
    lease::{LeaseAction, LeaseRequest},
    lease_rules::Timing,
    lease_task::AllHooks,
    members::Target,
    replica::{Pauses, RUN_BYTES, Replica},
    snapshot::{OutgoingSnapshot, ReceivedSnapshot, Snapshots},
    sweep,
    wire::{Delays, Packet, SenderReport},
};
use crate::{
    collections::{VecMap, VecSet},
    env::Moment,
    ids::{ReplicaId, ShardId},
    storage::{self, RaftThreadMark},
};

/// Inputs of one kind taken in a turn, so that no kind starves the others or the timers.
const TURN_MAX: usize = 1024;

/// The same in bytes. After so many the loop also yields, for the sockets share its thread.
const TURN_BYTES: usize = 1024 * 1024;

/// With this much waiting for the disk, peers' packets are not confirmed, which closes their
/// windows. So a round stays short, and with it the wait of a quiet shard's entry.
const UNWRITTEN_BYTES_SOFT: usize = 4 * 1024 * 1024;

/// Each new link brings a new window. So with this much, entries from peers are dropped, and sent
/// again later. Probes are still answered.
const UNWRITTEN_BYTES_MAX: usize = 64 * 1024 * 1024;

/// Ticks in a probe interval. A tick is the precision of campaigns.
const TICKS_A_PROBE: u32 = 4;

/// After a failure of the store, this lets the last packets, and the answers that send callers on,
/// leave before the links are closed.
const RESIGN_TIME: Duration = Duration::from_millis(100);

pub(super) struct Driver {
    shards: Shards,
    timing: Timing,
    hooks: AllHooks,
    /// Boxed, so that a search for one passes over little memory.
    replicas: VecMap<ShardId, Box<Replica>>,
    tombstones: VecMap<ShardId, ReplicaId>,
    /// Where the roster wants each shard's replicas.
    targets: VecMap<ShardId, Target>,
    /// The control shard's data has changed since the last read of the roster began.
    is_roster_outdated: bool,
    is_reading_roster: bool,
    effects: Effects,
    writing: Option<Writing>,
    last_sync_ended: Moment,
    last_sync_took: Duration,
    /// This node's own, as of the last probe.
    delays: Delays,
    joining: Joining,
    pauses: Pauses,
    watchdog: Watchdog,
    decline: Decline,
    peers: Peers,
    /// The claims that this node gossips.
    published: VecMap<ShardId, Claim>,
    gossip: GossipReader,
    snapshots: Arc<Snapshots>,
    received_snapshots: mpsc::UnboundedReceiver<ReceivedSnapshot>,
    /// What runs on the other threads. Dropping one cancels it.
    tasks: FuturesUnordered<BoxFuture<'static, Result<TaskResult, Error>>>,
    /// For each shard, resolves when the task of its last lease has ended.
    last_lease_tasks: VecMap<ShardId, oneshot::Receiver<()>>,
    ticks: u32,
}

/// A round on its way to the disk.
struct Writing {
    done: BoxFuture<'static, Result<(), storage::Error>>,
    round: WriteRound,
    since: Moment,
    syncs: bool,
}

enum TaskResult {
    LeaseClosed,
    /// With the snapshot's index, if its last part was sent.
    SnapshotEnded(OutgoingSnapshot, Option<u64>),
    /// With no entries if they could not be read.
    LogRead(LogRead, Vec<Entry>),
    RosterRead(Option<Arc<Roster>>),
}

/// What a node waits for after its start, before it is first ready. Later moves add nothing to it.
enum Joining {
    /// Its copy of the roster may be stale.
    Roster,
    /// The shards in which it was to vote when its roster had caught up.
    Shards(VecSet<ShardId>),
    Done,
}

impl Driver {
    /// Loads this node's replicas. These are the last reads of the store on the Raft thread.
    pub(super) fn load(
        shards: Shards,
        first_roster: &Roster,
        hooks: AllHooks,
    ) -> Result<Self, Error> {
        let view = shards.store().view();
        let timing = Timing(first_roster.lease);
        let mut replicas = VecMap::new();
        let mut tombstones = VecMap::new();
        let mut effects = Effects::default();
        for shard in first_roster.shards_and_control() {
            Descriptor::add_spare(&*view, shard, &mut effects.round.batch)?;
            let replica =
                Replica::load(&**shards.store(), shard, timing, shards.env().now(), &mut effects)?;
            replicas.extend(replica.map(|replica| (shard, Box::new(replica))));
            tombstones.extend(Tombstone::read(&*view, shard)?.map(|last| (shard, last.0)));
        }
        sweep::all_but(&shards, &replicas.values().map(|it| it.slot()).collect())?;
        let (snapshots, received_snapshots) = Snapshots::serve(shards.clone());
        let mut driver = Self {
            timing,
            hooks,
            replicas,
            tombstones,
            targets: VecMap::new(),
            is_roster_outdated: false,
            is_reading_roster: false,
            effects,
            writing: None,
            last_sync_ended: shards.env().now(),
            last_sync_took: Duration::ZERO,
            delays: Delays::default(),
            joining: Joining::Roster,
            pauses: Pauses::default(),
            watchdog: Watchdog::default(),
            decline: Decline::default(),
            peers: Peers::default(),
            published: VecMap::new(),
            gossip: GossipReader::default(),
            snapshots,
            received_snapshots,
            tasks: FuturesUnordered::new(),
            last_lease_tasks: VecMap::new(),
            ticks: 0,
            shards,
        };
        if let Some(control) = driver.control_state()
            && let Some(roster) = Roster::read(&control)?
        {
            driver.follow_roster(Arc::new(roster));
        }
        Ok(driver)
    }

    /// Ends only by an error, which stops the node.
    pub(super) async fn run(
        mut self,
        requests: mpsc::UnboundedReceiver<LeaseRequest>,
    ) -> Result<Infallible, Error> {
        // A simulation has one thread for everything.
        let _mark = (!self.shards.env().is_simulated()).then(RaftThreadMark::set);
        let store = self.shards.store().clone();
        let ended = store.failure().interrupt(self.take_turns(requests)).await;
        if store.failure().is_set() {
            self.resign().await;
        }
        ended?
    }

    async fn take_turns(
        &mut self,
        mut requests: mpsc::UnboundedReceiver<LeaseRequest>,
    ) -> Result<Infallible, Error> {
        let Arrivals { mut probes, mut entries } = Arrivals::serve(&self.shards.0.transport);
        let mut ticks = interval(self.timing.probe() / TICKS_A_PROBE);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut bytes_since_yield = 0;
        loop {
            let has_more = !self.effects.touched.is_empty();
            let writing = OptionFuture::from(self.writing.as_mut().map(|it| &mut it.done));
            let mut is_tick_due = false;
            let mut first_entries = None;
            let mut first_request = None;
            tokio::select! {
                biased;
                _ = ticks.tick() => is_tick_due = true,
                Some(written) = writing => self.written(written)?,
                Some(result) = self.tasks.next() => self.task_ended(result?),
                Some(snapshot) = self.received_snapshots.recv() => self.install(snapshot)?,
                Some(arrival) = probes.recv() => self.receive(arrival)?,
                Some(arrival) = entries.recv() => first_entries = Some(arrival),
                Some(request) = requests.recv() => first_request = Some(request),
                () = tokio::task::yield_now(), if has_more => {}
            }
            for arrival in one_turn(None, || probes.try_recv().ok(), |it| it.bytes) {
                self.receive(arrival)?;
            }
            if is_tick_due {
                self.tick();
            }
            for arrival in one_turn(first_entries, || entries.try_recv().ok(), |it| it.bytes) {
                self.receive(arrival)?;
            }
            for request in one_turn(first_request, || requests.try_recv().ok(), LeaseRequest::bytes)
            {
                self.handle(request);
            }
            bytes_since_yield += self.flush()?;
            if bytes_since_yield >= TURN_BYTES {
                bytes_since_yield = 0;
                tokio::task::yield_now().await;
            }
        }
    }

    /// Passes on every lead, so that no shard has to wait until its lease has run out.
    async fn resign(&mut self) {
        let now = self.now();
        for replica in self.replicas.values_mut().filter(|replica| replica.is_leader()) {
            replica.resign(now, &mut self.effects);
        }
        self.send_packets(now);
        tokio::time::sleep(RESIGN_TIME).await;
    }

    fn now(&self) -> Moment {
        self.shards.env().now()
    }

    fn receive(&mut self, arrival: Arrival) -> Result<(), Error> {
        // Read for each packet: the time for which an answer withholds this node's vote must start
        // no earlier than the probe that it answers.
        let now = self.now();
        if self.peers.heard(&arrival, now) {
            self.effects.outgoing.entry(arrival.sender.clone()).or_default();
        }
        let sender = &arrival.sender;
        let packet = arrival.packet;
        let has_room = self.effects.round.batch.bytes() < UNWRITTEN_BYTES_MAX;
        for (shard, message) in
            packet.messages.into_iter().filter(|(_, it)| has_room || !it.has_entries())
        {
            let to = message.to;
            if let Some(replica) = self.replicas.get_mut(&shard).filter(|it| it.id() == to) {
                if let Some(message) = message.into_raft() {
                    replica.check_history(&message)?;
                    replica.receive(message, sender, now, &mut self.effects);
                }
            } else if self.may_create(shard, to) {
                self.effects.outgoing.entry(sender.clone()).or_default().missing.push((shard, to));
            }
        }
        for (shard, id) in packet.missing {
            if let Some(replica) = self.replicas.get_mut(&shard) {
                replica.send_snapshot(id, now, &mut self.effects);
            }
        }
        for (shard, claim) in packet.claims {
            self.shards.directory().learn(shard, claim);
        }
        Ok(())
    }

    fn handle(&mut self, LeaseRequest { shard, term, action }: LeaseRequest) {
        let Some(replica) = self.replicas.get_mut(&shard) else { return };
        self.effects.touched.insert(shard);
        match action {
            LeaseAction::Propose { writes, reply } => {
                self.shards.activity().proposals.fetch_add(1, Relaxed);
                replica.propose(term, writes, reply);
            }
            LeaseAction::Settle { reply } => replica.settle(term, reply),
            LeaseAction::Opened => {
                replica.opened(term);
                self.publish_claim(shard, self.now());
            }
            LeaseAction::Release { transfer } => {
                replica.release(term, transfer, self.shards.env().now(), &mut self.effects);
            }
        }
    }

    fn task_ended(&mut self, result: TaskResult) {
        let now = self.now();
        match result {
            TaskResult::LeaseClosed => {}
            TaskResult::SnapshotEnded(snapshot, index) => {
                if let Some(replica) = self.replicas.get_mut(&snapshot.shard) {
                    replica.snapshot_ended(&snapshot, index, now);
                    self.effects.touched.insert(snapshot.shard);
                }
            }
            TaskResult::LogRead(LogRead { shard, replica: id, indexes }, entries) => {
                if let Some(replica) = self.replicas.get_mut(&shard).filter(|it| it.id() == id) {
                    replica.send_evicted(indexes.start, entries);
                    self.effects.touched.insert(shard);
                }
            }
            TaskResult::RosterRead(roster) => {
                self.is_reading_roster = false;
                if let Some(roster) = roster {
                    self.follow_roster(roster);
                }
            }
        }
    }

    /// Whether `id` is newer than every replica of `shard` that this node has had.
    fn may_create(&self, shard: ShardId, id: ReplicaId) -> bool {
        let present = self.replicas.get(&shard).map(|it| it.id());
        present.max(self.tombstones.get(&shard).copied()) < Some(id)
    }

    fn install(&mut self, snapshot: ReceivedSnapshot) -> Result<(), Error> {
        let ReceivedSnapshot { shard, to, sender, head, slot, done } = snapshot;
        let now = self.now();
        if let Some(replica) = self.replicas.get(&shard) {
            replica.check_snapshot_history(&head)?;
        }
        if self.may_create(shard, to) && head.members.peers.contains_key(&to) {
            if head.has_answered {
                return Err(StartRefusal::Forgot(shard).into());
            }
            // A node has one replica of a shard, so a newer id means that the older was removed.
            self.destroy(shard);
            let unused = Slot::fresh(self.shards.env());
            self.replicas
                .insert(shard, Replica::blank(shard, to, unused, self.timing, now)?.into());
        }
        let mut taken = false;
        if let Some(replica) = self.replicas.get_mut(&shard).filter(|replica| replica.id() == to) {
            taken = replica.install(head, slot, &sender, now, &mut self.effects);
            replica.collect(now, &self.shards.0.context, &mut self.effects)?;
        }
        if taken {
            self.shards.activity().snapshots.fetch_add(1, Relaxed);
        } else {
            self.effects.round.freed.push(slot);
        }
        let _ = done.send(());
        Ok(())
    }

    fn destroy(&mut self, shard: ShardId) {
        if let Some(replica) = self.replicas.remove(&shard) {
            tracing::debug!(%shard, replica = %replica.id(), "deleting a removed replica");
            self.tombstones.insert(shard, replica.id());
            replica.destroy(&mut self.effects);
        }
    }

    /// Carries out what the replicas want. Returns how many bytes that gave the store.
    fn flush(&mut self) -> Result<usize, Error> {
        let now = self.now();
        let bytes_before = self.effects.round.batch.bytes();
        self.effects.round.receipts.reserve(self.effects.touched.len());
        for shard in std::mem::take(&mut self.effects.touched) {
            if let Some(replica) = self.replicas.get_mut(&shard) {
                replica.collect(now, &self.shards.0.context, &mut self.effects)?;
            }
        }
        let bytes = self.effects.round.batch.bytes() - bytes_before;
        self.start_tasks();
        let WriteRound { batch, receipts, freed } = &self.effects.round;
        if self.writing.is_none() && !(batch.is_empty() && receipts.is_empty() && freed.is_empty())
        {
            let mut round = std::mem::take(&mut self.effects.round);
            let syncs = round.batch.needs_sync();
            let done = self.shards.store().write(std::mem::take(&mut round.batch));
            self.writing = Some(Writing { done, round, since: now, syncs });
        }
        if self.effects.round.batch.bytes() < UNWRITTEN_BYTES_SOFT {
            self.peers.confirm_taken(&mut self.effects.outgoing);
        }
        self.send_packets(now);
        Ok(bytes)
    }

    fn send_packets(&mut self, now: Moment) {
        for (node, packet) in std::mem::take(&mut self.effects.outgoing) {
            let packet = Packet { report: self.sender_report(now), ..packet };
            self.peers.send(&self.shards.0.transport, &node, packet, now);
        }
    }

    fn sender_report(&self, now: Moment) -> SenderReport {
        SenderReport {
            leaving: self.shards.is_leaving()
                || self.is_stalled(now)
                || !self.shards.is_release_accepted(),
            declines_leads: self.decline.lasts(now),
            roster: self.roster_version(),
            delays: self.delays,
        }
    }

    fn start_tasks(&mut self) {
        for task in self.effects.new_leases.drain(..) {
            let (running, ended) = oneshot::channel();
            let earlier = self.last_lease_tasks.insert(task.lease.shard(), ended);
            let shards = self.shards.clone();
            let hooks = self.hooks.clone();
            self.tasks.push(self.shards.0.lease_thread.run(Box::pin(async move {
                OptionFuture::from(earlier).await;
                task.run(shards, hooks).await;
                drop(running);
                Ok(TaskResult::LeaseClosed)
            })));
        }
        for snapshot in self.effects.snapshots.drain(..) {
            let snapshots = self.snapshots.clone();
            self.tasks.push(self.shards.0.reader.run(Box::pin(async move {
                let sent = snapshot.cancelled.run_until_cancelled(snapshots.send(&snapshot)).await;
                Ok(TaskResult::SnapshotEnded(snapshot, sent.transpose()?.flatten()))
            })));
        }
        for read in self.effects.log_reads.drain(..) {
            let store = self.shards.store().clone();
            self.tasks.push(self.shards.read(move || {
                let entries =
                    layout::read_log(&*store, read.shard, read.indexes.clone(), RUN_BYTES);
                Ok(TaskResult::LogRead(read, entries.unwrap_or_default()))
            }));
        }
        // One read at a time, so that an older roster never follows a newer.
        if !self.is_reading_roster
            && std::mem::take(&mut self.is_roster_outdated)
            && let Some(control) = self.control_state()
        {
            self.is_reading_roster = true;
            let read = move || Ok(TaskResult::RosterRead(Roster::read(&control)?.map(Arc::new)));
            self.tasks.push(self.shards.read(read));
        }
    }

    fn written(&mut self, result: Result<(), storage::Error>) -> Result<(), Error> {
        result?;
        let Writing { round, since, syncs, .. } =
            self.writing.take().expect("a write has just ended");
        let now = self.now();
        self.shards.activity().writes.record(now.since(since), 1);
        if syncs {
            self.last_sync_ended = now;
            self.last_sync_took = now.since(since);
        }
        for receipt in round.receipts {
            let WriteReceipt { shard, replica: id, .. } = receipt;
            if let Some(replica) = self.replicas.get_mut(&shard).filter(|it| it.id() == id) {
                let advanced = replica.written(receipt, now, &mut self.effects);
                self.is_roster_outdated |= advanced && shard == ShardId::CONTROL;
            }
        }
        for slot in round.freed {
            self.shards.0.fresh.retain(|_, (used, _)| *used != slot);
            sweep::spawn(&self.shards, slot);
        }
        Ok(())
    }

    fn control_state(&self) -> Option<State> {
        let control = self.replicas.get(&ShardId::CONTROL)?;
        Some(State::new(self.shards.store().view(), control.slot()))
    }

    fn follow_roster(&mut self, roster: Arc<Roster>) {
        let targets = roster.shards_and_control().filter_map(|id| Some((id, roster.target(id)?)));
        self.targets = targets.collect();
        self.shards.0.membership.remember(roster.members.values().map(|it| it.address).collect());
        self.shards.releases().learn(roster.clone());
        *self.shards.0.roster.lock() = Some(roster);
    }

    fn roster_version(&self) -> u64 {
        self.shards.0.roster.lock().as_ref().map_or(0, |roster| roster.version)
    }
}

/// What one turn takes of a queue, beginning with the input that has woken the loop.
fn one_turn<T>(
    mut first: Option<T>,
    mut next: impl FnMut() -> Option<T>,
    bytes: impl Fn(&T) -> usize,
) -> impl Iterator<Item = T> {
    let mut total = 0;
    let inputs = std::iter::from_fn(move || {
        let input =
            if total < TURN_BYTES { first.take().or_else(&mut next)? } else { return None };
        total += bytes(&input);
        Some(input)
    });
    inputs.take(TURN_MAX)
}
