//! The one loop that drives all of a node's replicas.
//!
//! Each turn takes what has arrived, collects what the replicas have ready, and sends one packet
//! to each peer. One batch is written at a time, off this loop; the next fills meanwhile.

mod claims;
mod peers;
mod readiness;
mod resign;
mod upkeep;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, OptionFuture};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::{MissedTickBehavior, interval},
};

pub(super) use self::peers::serve as packets;
use self::{
    claims::Claims,
    peers::Peers,
    readiness::{Joining, LastSync},
};
use super::{
    Bar, Error, Shards,
    effects::{Effects, Round},
    layout::{Descriptor, ShardRecord, Slot, Tombstone},
    lease::{Lease, LeaseContext, Outcome},
    members::Target,
    replica::Replica,
    roster::Roster,
    snapshot::{Order, Received, Snapshots},
    state::{State, Writes},
    sweep,
    tenure::Tenants,
    timers::Timing,
    wire::{Delays, Packet},
};
use crate::{
    env::Moment,
    ids::{NodeName, ReplicaId, ShardId},
    storage,
};

/// Inputs of one kind taken in a turn, so that no kind starves the others or the timers.
const TURN_MAX: usize = 1024;

/// With this much waiting for the disk, entries from peers are dropped, and sent again later.
/// Probes are still answered.
const UNWRITTEN_BYTES_MAX: usize = 64 * 1024 * 1024;

/// Ticks in a probe interval. A tick is the precision of campaigns.
const TICKS_A_PROBE: u32 = 4;

pub(super) enum Command {
    Propose { lease: Lease, writes: Writes, outcome: Outcome },
    Settle { lease: Lease, outcome: Outcome },
    Opened(Lease),
    Release { lease: Lease, transfer: bool },
    Install(Box<Received>),
    SnapshotEnded { order: Order, is_whole: bool },
}

/// A round on its way to the disk.
struct Writing {
    done: BoxFuture<'static, Result<(), storage::Error>>,
    round: Round,
    since: Moment,
    syncs: bool,
}

pub(super) struct Driver {
    shards: Shards,
    context: LeaseContext,
    timing: Timing,
    tenants: Tenants,
    replicas: BTreeMap<ShardId, Replica>,
    tombstones: BTreeMap<ShardId, ReplicaId>,
    targets: BTreeMap<ShardId, Target>,
    effects: Effects,
    writing: Option<Writing>,
    last_sync: LastSync,
    /// As of the last probe.
    delays: Delays,
    joining: Joining,
    peers: Peers,
    claims: Claims,
    snapshots: Arc<Snapshots>,
    /// Tenures and outgoing snapshots.
    tasks: JoinSet<Result<(), Error>>,
    /// For each shard, closes when its last tenure has.
    tenure_closed: BTreeMap<ShardId, oneshot::Receiver<()>>,
    ticks: u32,
}

impl Driver {
    /// Loads this node's replicas and drives them. Ends only by an error, which stops the node.
    pub(super) async fn run(
        shards: Shards,
        founding: &Roster,
        tenants: Tenants,
        commands: mpsc::UnboundedReceiver<Command>,
    ) -> Result<std::convert::Infallible, Error> {
        let mut driver = Self::load(shards, founding, tenants)?;
        let store = driver.context.store.clone();
        let ended = store.failure().interrupt(Self::drive(&mut driver, commands)).await;
        if store.failure().is_set() {
            driver.resign().await;
        }
        ended?
    }

    async fn drive(
        driver: &mut Self,
        mut commands: mpsc::UnboundedReceiver<Command>,
    ) -> Result<std::convert::Infallible, Error> {
        let mut packets = peers::serve(&driver.shards.0.transport);
        let mut ticks = interval(driver.timing.probe() / TICKS_A_PROBE);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut arrived = Vec::new();
        let mut asked = Vec::new();
        loop {
            let has_more = !driver.effects.touched.is_empty();
            let writing = OptionFuture::from(driver.writing.as_mut().map(|it| &mut it.done));
            tokio::select! {
                biased;
                _ = ticks.tick() => driver.tick(),
                Some(written) = writing => driver.written(written)?,
                Some(task) = driver.tasks.join_next() => task.map_err(Error::panicked)??,
                _ = packets.recv_many(&mut arrived, TURN_MAX) => {}
                _ = commands.recv_many(&mut asked, TURN_MAX) => {}
                () = tokio::task::yield_now(), if has_more => {}
            }
            arrived.extend(std::iter::from_fn(|| packets.try_recv().ok()).take(TURN_MAX));
            asked.extend(std::iter::from_fn(|| commands.try_recv().ok()).take(TURN_MAX));
            for (sender, packet) in arrived.drain(..) {
                driver.receive(&sender, packet)?;
            }
            for command in asked.drain(..) {
                driver.obey(command)?;
            }
            driver.flush()?;
        }
    }

    fn load(shards: Shards, founding: &Roster, tenants: Tenants) -> Result<Self, Error> {
        let context = shards.0.context.clone();
        let view = context.store.view();
        let timing = Timing(founding.lease);
        let mut replicas = BTreeMap::new();
        let mut tombstones = BTreeMap::new();
        let mut effects = Effects::default();
        for shard in founding.shards_and_control() {
            Descriptor::add_spare(&*view, shard, &mut effects.round.batch)?;
            let replica = Replica::load(&context.store, shard, timing, context.env.now())?;
            replicas.extend(replica.map(|replica| (shard, replica)));
            tombstones.extend(Tombstone::read(&*view, shard)?.map(|last| (shard, last.0)));
        }
        sweep::all_but(&context.store, &replicas.values().map(Replica::slot).collect())?;
        let transport = shards.0.transport.clone();
        let rate = shards.0.config.snapshot_rate;
        let mut driver = Self {
            snapshots: Snapshots::serve(context.clone(), transport, rate),
            last_sync: LastSync { ended: context.env.now(), took: Duration::ZERO },
            shards,
            context,
            timing,
            tenants,
            replicas,
            tombstones,
            targets: BTreeMap::new(),
            effects,
            writing: None,
            delays: Delays::default(),
            joining: Joining::default(),
            peers: Peers::default(),
            claims: Claims::default(),
            tasks: JoinSet::new(),
            tenure_closed: BTreeMap::new(),
            ticks: 0,
        };
        driver.read_roster()?;
        Ok(driver)
    }

    fn receive(&mut self, sender: &NodeName, packet: Packet) -> Result<(), Error> {
        // Read for each packet: a promise must start no earlier than the message that it answers.
        let now = self.context.env.now();
        self.peers.heard(sender, &packet, now);
        let has_room = self.effects.round.batch.bytes() < UNWRITTEN_BYTES_MAX;
        for (shard, message) in
            packet.messages.into_iter().filter(|(_, it)| has_room || !it.has_entries())
        {
            let to = message.to;
            if let Some(replica) = self.replicas.get_mut(&shard).filter(|it| it.id() == to) {
                if let Some(message) = message.into_raft() {
                    if replica.has_forgotten(&message) {
                        return Err(Bar::Forgot(shard).into());
                    }
                    if replica.is_contradicted_by(&message) {
                        return Err(Bar::Contradicted(shard).into());
                    }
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
            self.shards.0.directory.learn(shard, claim);
        }
        Ok(())
    }

    fn obey(&mut self, command: Command) -> Result<(), Error> {
        let shard = match &command {
            Command::Propose { lease, .. }
            | Command::Settle { lease, .. }
            | Command::Opened(lease)
            | Command::Release { lease, .. } => lease.shard(),
            Command::SnapshotEnded { order, .. } => order.shard,
            Command::Install(received) => received.shard,
        };
        self.effects.touched.insert(shard);
        match (command, self.replicas.get_mut(&shard)) {
            (Command::Install(received), _) => self.install(*received)?,
            (_, None) => {}
            (Command::Propose { lease, writes, outcome }, Some(replica)) => {
                self.shards.activity().proposed();
                replica.propose(&lease, &writes, outcome);
            }
            (Command::Settle { lease, outcome }, Some(replica)) => replica.settle(&lease, outcome),
            (Command::Opened(lease), Some(replica)) => {
                replica.opened(&lease);
                self.publish_claim(shard, self.context.env.now());
            }
            (Command::Release { lease, transfer }, Some(replica)) => {
                replica.release(&lease, transfer, self.context.env.now(), &mut self.effects);
            }
            (Command::SnapshotEnded { order, is_whole }, Some(replica)) => {
                replica.snapshot_ended(&order, is_whole, self.context.env.now());
            }
        }
        Ok(())
    }

    /// Whether `id` is newer than every replica of `shard` that this node has had.
    fn may_create(&self, shard: ShardId, id: ReplicaId) -> bool {
        let present = self.replicas.get(&shard).map(Replica::id);
        present.max(self.tombstones.get(&shard).copied()) < Some(id)
    }

    fn install(&mut self, received: Received) -> Result<(), Error> {
        let Received { shard, to, sender, head, slot, done } = received;
        let now = self.context.env.now();
        if self.replicas.get(&shard).is_some_and(|it| it.is_contradicted_by_snapshot(&head)) {
            return Err(Bar::Contradicted(shard).into());
        }
        if self.may_create(shard, to) && head.members.peers.contains_key(&to) {
            if head.has_answered {
                return Err(Bar::Forgot(shard).into());
            }
            // A node has one replica of a shard, so a newer id means that the older was removed.
            self.destroy(shard);
            let unused = Slot::fresh(&*self.context.env);
            let store = self.context.store.clone();
            self.replicas
                .insert(shard, Replica::blank(store, shard, to, unused, self.timing, now)?);
        }
        let mut taken = false;
        if let Some(replica) = self.replicas.get_mut(&shard).filter(|replica| replica.id() == to) {
            taken = replica.install(head, slot, &sender, now, &mut self.effects);
            replica.collect(now, &self.context, &mut self.effects)?;
        }
        if taken {
            self.shards.activity().installed();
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

    /// Carries out what the replicas want.
    fn flush(&mut self) -> Result<(), Error> {
        let now = self.context.env.now();
        for shard in std::mem::take(&mut self.effects.touched) {
            if let Some(replica) = self.replicas.get_mut(&shard) {
                replica.collect(now, &self.context, &mut self.effects)?;
            }
        }
        self.send_packets(now);
        self.start_tasks();
        let Round { batch, receipts, freed } = &self.effects.round;
        if self.writing.is_none() && !(batch.is_empty() && receipts.is_empty() && freed.is_empty())
        {
            let mut round = std::mem::take(&mut self.effects.round);
            let syncs = round.batch.needs_sync();
            let done = self.context.store.write(std::mem::take(&mut round.batch));
            self.writing = Some(Writing { done, round, since: now, syncs });
        }
        Ok(())
    }

    fn start_tasks(&mut self) {
        for tenure in self.effects.tenures.drain(..) {
            let (closes, closed) = oneshot::channel();
            let earlier =
                OptionFuture::from(self.tenure_closed.insert(tenure.lease.shard(), closed));
            let shards = self.shards.clone();
            let tenants = self.tenants.clone();
            let task = async move {
                earlier.await;
                tenure.run(shards, tenants).await;
                drop(closes);
                Ok(())
            };
            self.tasks.spawn(self.shards.0.lease_thread.run(Box::pin(task)));
        }
        for order in self.effects.snapshots.drain(..) {
            let snapshots = self.snapshots.clone();
            let driver = self.context.driver.clone();
            self.tasks.spawn(async move {
                if let Some(sent) =
                    order.cancelled.run_until_cancelled(snapshots.send(&order)).await
                {
                    let _ = driver.send(Command::SnapshotEnded { order, is_whole: sent? });
                }
                Ok(())
            });
        }
    }

    fn written(&mut self, result: Result<(), storage::Error>) -> Result<(), Error> {
        result?;
        let Writing { round, since, syncs, .. } =
            self.writing.take().expect("a write has just ended");
        let now = self.context.env.now();
        self.shards.activity().writes.record(now.since(since), 1);
        if syncs {
            self.last_sync = LastSync { ended: now, took: now.since(since) };
        }
        let mut roster_changed = false;
        for receipt in round.receipts {
            let shard = receipt.shard;
            let id = receipt.replica;
            if let Some(replica) = self.replicas.get_mut(&shard).filter(|it| it.id() == id) {
                let advanced = replica.written(receipt, self.context.env.now(), &mut self.effects);
                roster_changed |= advanced && shard == ShardId::CONTROL;
            }
        }
        for slot in round.freed {
            self.shards.0.fresh.retain(|_, (used, _)| *used != slot);
            sweep::spawn(&self.context.store, slot);
        }
        if roster_changed { self.read_roster() } else { Ok(()) }
    }

    fn read_roster(&mut self) -> Result<(), Error> {
        let Some(control) = self.replicas.get(&ShardId::CONTROL) else { return Ok(()) };
        if let Some(roster) = Roster::read(&State::new(self.context.store.view(), control.slot()))?
        {
            let targets =
                roster.shards_and_control().filter_map(|id| Some((id, roster.target(id)?)));
            self.targets = targets.collect();
            self.shards
                .0
                .membership
                .remember(roster.members.values().map(|it| it.address).collect());
            let roster = Arc::new(roster);
            self.shards.releases().learn(roster.clone());
            self.shards.0.roster.send_replace(Some(roster));
        }
        Ok(())
    }
}
