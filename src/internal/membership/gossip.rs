//! The task beside chitchat: writes this node's state, reads the others', and publishes the view.

use std::{collections::BTreeMap, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use chitchat::{Chitchat, ChitchatConfig, ChitchatHandle, ChitchatId, FailureDetectorConfig};
use parking_lot::Mutex;
use tokio::time::{Instant, MissedTickBehavior, sleep};

use super::{
    Config, Error, Liveness, Member, View,
    filter::IncarnationFilter,
    record::{AGE_KEY, ENTRY_BYTES_MAX, NodeRecord, Phase},
    seeds::Seeds,
    shared::MembershipState,
    socket::{BoundSocket, GossipSocket},
    tracker::{MemberTracker, NameStatus, SILENT_INTERVALS},
};
use crate::{
    collections::{VecMap, VecSet},
    env::Datagrams,
    ids::{Generation, NodeName},
    transport::{LogThrottle, Peer},
};

/// How long dead nodes and deleted keys are kept. Each dead incarnation is listed in every message
/// for half of this time.
const RETENTION: Duration = Duration::from_secs(10 * 60);

/// Bounds the work that a stream of datagrams or of published values can cause.
const REFRESH_INTERVAL_MIN: Duration = Duration::from_millis(10);

/// A peer that has not heard the farewell after these hears it from the others.
const FAREWELL_ROUNDS: u32 = 20;
const FAREWELL_INTERVAL: Duration = Duration::from_millis(50);

/// A node that answers probes for this many intervals, but no gossip, is worth a warning.
const UNHEARD_INTERVALS: u32 = 40;

pub(super) struct Gossip {
    shared: Arc<MembershipState>,
    chitchat: ChitchatHandle,
    seeds: Seeds,
    tracker: MemberTracker,
    interval: Duration,
    /// As last written to chitchat.
    record: NodeRecord,
    /// Since when each address has accepted probes without being a live member.
    unheard: VecMap<SocketAddr, Instant>,
    log: LogThrottle,
}

impl Gossip {
    pub(super) async fn start(
        shared: Arc<MembershipState>,
        datagrams: Box<dyn Datagrams>,
        seeds: Seeds,
        config: Config,
    ) -> Result<Self, Error> {
        let identity = shared.transport.identity();
        let interval = config.gossip_interval;
        let record = NodeRecord {
            name: identity.name.clone(),
            store: identity.store,
            zone: config.zone,
            region: config.region,
            capabilities: config.capabilities,
            cluster: shared.transport.cluster(),
            phase: Phase::Up,
        };
        if interval.is_zero() {
            return Err(Error::Stopped("the gossip interval is zero".into()));
        }
        if record.to_json().len() > ENTRY_BYTES_MAX {
            return Err(Error::Stopped(format!(
                "zone, region and capabilities exceed {ENTRY_BYTES_MAX} bytes"
            )));
        }
        // The store's id and not the name, so that every entry of a digest has the same small size.
        let id = ChitchatId::new(record.store.to_string(), identity.generation.0, identity.address);
        let socket = GossipSocket::new(shared.clone(), datagrams)?;
        let socket = BoundSocket(Mutex::new(Some(socket)));
        let settings = settings(id.clone(), config.listen, interval);
        let chitchat = chitchat::spawn_chitchat(settings, Vec::new(), &socket)
            .await
            .map_err(|cause| Error::Stopped(cause.to_string()))?;
        chitchat.with_chitchat(|chitchat| record.write(chitchat.self_node_state())).await;
        let mut gossip = Self {
            shared,
            chitchat,
            seeds,
            tracker: MemberTracker::new(id, interval, Instant::now()),
            interval,
            record,
            unheard: VecMap::new(),
            log: LogThrottle::default(),
        };
        gossip.refresh(true).await;
        Ok(gossip)
    }

    pub(super) async fn run(mut self) {
        let outcome = self.run_rounds().await;
        // Waited for, so that the port is free by the time anyone hears of the end.
        self.chitchat.abort();
        let _aborted = self.chitchat.termination_watcher().await;
        self.shared.ended.send_replace(Some(outcome));
    }

    async fn run_rounds(&mut self) -> Result<(), Error> {
        let mut terminated = pin!(self.chitchat.termination_watcher());
        let mut rounds = tokio::time::interval(self.interval);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let shared = self.shared.clone();
        loop {
            let stale = async {
                sleep(REFRESH_INTERVAL_MIN).await;
                shared.view_is_stale.notified().await;
            };
            let round = tokio::select! {
                biased;
                end = &mut terminated => {
                    let cause = end.map_or_else(|cause| cause.to_string(), |()| "no cause".into());
                    return Err(Error::Stopped(cause));
                }
                _ = rounds.tick() => true,
                () = stale => false,
            };
            let name_status = self.refresh(round).await;
            if self.record.phase == Phase::Left {
                self.say_farewell().await;
                return Ok(());
            }
            if let NameStatus::LostTo(holder) = name_status {
                self.shared.own.lock().advance(Phase::Yielded);
                self.refresh(false).await;
                self.say_farewell().await;
                return Err(Error::NameInUse { name: self.record.name.clone(), holder });
            }
        }
    }

    /// Brings chitchat, the view and the address book up to date. `round` is set once an interval.
    async fn refresh(&mut self, round: bool) -> NameStatus {
        let chitchat = self.chitchat.chitchat();
        let mut chitchat = chitchat.lock().await;
        let now = Instant::now();
        self.write_own(&mut chitchat);
        let seen =
            self.tracker.observe(chitchat.node_states(), &chitchat.live_nodes().collect(), now);
        let name_status = self.tracker.name_status(&self.record, now);
        if round && name_status != NameStatus::Sole {
            chitchat.self_node_state().set(AGE_KEY, self.tracker.age(now).as_millis());
        }
        self.limit_incarnations(&chitchat);
        drop(chitchat);

        self.gossip_with(seen.maybe_live);
        let probed = self.seeds.has_changed();
        let mut view = self.shared.view.borrow().clone();
        let before = view.clone();
        if seen.changed || probed || round {
            let members = self.tracker.members(&before.members, now);
            view = Arc::new(View { members, seeds: self.seeds.report() });
            self.shared.transport.set_peers(address_book(&view.members));
            if round || view != before {
                self.shared.view.send_replace(view.clone());
            }
            self.note_changes(&before, &view);
        }
        if probed || round {
            self.gossip_with_non_members(&view, now);
        }
        name_status
    }

    fn write_own(&mut self, chitchat: &mut Chitchat) {
        let cluster = self.shared.transport.cluster();
        let mut own = self.shared.own.lock();
        own.write_values(chitchat.self_node_state());
        if (self.record.cluster, self.record.phase) != (cluster, own.phase) {
            self.record.cluster = cluster;
            self.record.phase = own.phase;
            self.record.write(chitchat.self_node_state());
        }
    }

    fn limit_incarnations(&self, chitchat: &Chitchat) {
        let states = chitchat.node_states();
        let listed = states.len().saturating_sub(chitchat.scheduled_for_deletion_nodes().count());
        let known = || states.keys().map(|id| Generation(id.generation_id)).collect();
        *self.shared.filter.lock() = IncarnationFilter::among(listed, known);
    }

    fn note_changes(&self, before: &View, view: &View) {
        for (name, member) in &view.members {
            let same = |old: &Member| (old.since, old.liveness) == (member.since, member.liveness);
            if *name != self.record.name && !before.members.get(name).is_some_and(same) {
                let Member { address, generation, liveness, .. } = member;
                tracing::info!(member = %name, %address, %generation, ?liveness, "a member changed");
                self.seeds.probe_soon();
            }
        }
    }

    /// Gossips with the nodes that accept our probes and are not live members: that is how a node
    /// joins, and how the sides of a partition meet after they have forgotten each other.
    fn gossip_with_non_members(&mut self, view: &View, now: Instant) {
        let mut non_members = self.seeds.accepting();
        non_members.retain(|_, node| {
            let member = view.members.get(&node.name).filter(|m| m.generation == node.generation);
            member.is_none_or(|member| member.liveness == Liveness::Suspect)
        });
        self.unheard.retain(|address, _| non_members.contains_key(address));
        for (&address, node) in &non_members {
            let since = *self.unheard.entry(address).or_insert(now);
            if now - since > self.interval * UNHEARD_INTERVALS
                && self.log.allows("unheard", address.ip())
            {
                let node = &node.name;
                tracing::warn!(%node, %address, "a node answers on TCP but not on UDP; is that blocked?");
            }
        }
        self.gossip_with(non_members.into_keys());
    }

    /// Gossips with every live member until each knows that this node has gone.
    async fn say_farewell(&self) {
        let view = self.shared.view.borrow().clone();
        let live = view.members.values().filter(|member| member.liveness == Liveness::Live);
        *self.shared.uninformed.lock() = live.map(|member| member.address).collect();
        for _ in 0..FAREWELL_ROUNDS {
            let uninformed = self.shared.uninformed.lock().clone();
            if uninformed.is_empty() {
                return;
            }
            self.gossip_with(uninformed);
            sleep(FAREWELL_INTERVAL).await;
        }
    }

    fn gossip_with(&self, addresses: impl IntoIterator<Item = SocketAddr>) {
        let mut addresses = VecSet::from_iter(addresses);
        addresses.remove(&self.shared.transport.identity().address);
        for address in addresses {
            // Fails only if chitchat has ended, which the termination watcher reports.
            let _ = self.chitchat.gossip(address);
        }
    }
}

impl Drop for Gossip {
    fn drop(&mut self) {
        // chitchat's task belongs to the runtime, which in a simulation outlives this thread.
        self.chitchat.abort();
        if self.shared.ended.borrow().is_none() {
            self.shared.ended.send_replace(Some(Err(Error::Stopped("its task ended".into()))));
        }
    }
}

fn settings(id: ChitchatId, listen: SocketAddr, interval: Duration) -> ChitchatConfig {
    ChitchatConfig {
        chitchat_id: id,
        // Our datagrams' header tells clusters apart, and the seeds are resolved and sought by us.
        cluster_id: String::new(),
        seed_nodes: Vec::new(),
        gossip_interval: interval,
        listen_addr: listen,
        failure_detector_config: FailureDetectorConfig {
            // Its phi is the silence divided by the mean time between heartbeats.
            phi_threshold: SILENT_INTERVALS.into(),
            // Half a minute or so: follows a network that gets worse.
            sampling_window_size: 256,
            // An outage must not count as a slow heartbeat.
            max_interval: interval * SILENT_INTERVALS,
            initial_interval: interval,
            dead_node_grace_period: RETENTION,
        },
        marked_for_deletion_grace_period: RETENTION,
        catchup_callback: None,
        extra_liveness_predicate: None,
    }
}

fn address_book(members: &BTreeMap<NodeName, Member>) -> BTreeMap<NodeName, Peer> {
    let peer = |&Member { address, generation, liveness, .. }: &Member| Peer {
        address,
        generation,
        live: liveness == Liveness::Live,
    };
    members.iter().map(|(name, member)| (name.clone(), peer(member))).collect()
}
