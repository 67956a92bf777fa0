//! Finds out who listens at the seeds and at remembered addresses, and whether they would have us.
//!
//! A probe is a TCP handshake, because unlike gossip it gets an answer that names a cause. The
//! answer also names the seed's cluster, which is the only one that a fresh node talks to.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{Error, Liveness, Seed, SeedStability, shared::MembershipState};
use crate::{
    actor::Backoff,
    collections::{VecMap, VecSet},
    ids::ClusterId,
    transport::{DialError, DialRefusal, Identity, PeerInfo, is_client},
};

/// How long silent seeds may delay the start.
const START_WAIT: Duration = Duration::from_secs(1);

/// How long a seed may say that our name is in use: ample time to see a predecessor dead.
const NAME_WAIT: Duration = Duration::from_secs(5);
const NAME_WAIT_INTERVALS: u32 = 20;

/// After a lost packet a new lookup is the quickest way on. But a resolver whose first server is
/// down tries the next only after 5 s, so the wait doubles each time that it was too short.
const RESOLVE_TIMEOUT_MIN: Duration = Duration::from_secs(2);
const RESOLVE_TIMEOUT_MAX: Duration = Duration::from_secs(32);

/// A name may list thousands of addresses, and each probe takes a file descriptor.
const PROBES_MAX: usize = 64;

/// Platforms add nodes that start together to a name over a few seconds.
const STEADY_AFTER: Duration = Duration::from_secs(3);

/// Nothing shortens this pause between two probes of a seed.
const PROBE_INTERVAL_MIN: Duration = Duration::from_millis(50);

/// A seed that answers is asked again only to notice new addresses behind its name.
const ANSWERED_INTERVAL: Duration = Duration::from_secs(10);

/// Founding and joining rest on what the seeds say, so a node without a cluster asks often.
const FOUNDING_INTERVAL: Duration = Duration::from_secs(1);

/// Probes for as long as it lives.
pub(super) struct Seeds {
    prober: Arc<Prober>,
    changes: watch::Receiver<Vec<SeedTarget>>,
    _tasks: JoinSet<()>,
}

struct Prober {
    shared: Arc<MembershipState>,
    /// One for each seed, and a last one for the remembered addresses.
    targets: watch::Sender<Vec<SeedTarget>>,
    probe_soon: watch::Sender<()>,
}

/// One seed and the results of probing its addresses.
#[derive(Default)]
struct SeedTarget {
    seed: Option<String>,
    /// `None` until the first attempt has ended.
    resolved: Option<Result<(), String>>,
    addresses: VecMap<SocketAddr, ProbeResult>,
    /// Since when every lookup has given these addresses.
    listed_since: Option<Instant>,
    listing: SeedStability,
}

#[derive(Clone, Default)]
enum ProbeResult {
    #[default]
    Pending,
    Accepted(PeerInfo),
    Refused(DialRefusal),
    Silent(String),
}

impl Seeds {
    pub(super) fn start(shared: &Arc<MembershipState>, seeds: &[String]) -> Self {
        let targets = seeds.iter().cloned().map(Some).chain([None]);
        let targets = targets.map(|seed| SeedTarget { seed, ..SeedTarget::default() }).collect();
        let prober = Arc::new(Prober {
            shared: shared.clone(),
            targets: watch::Sender::new(targets),
            probe_soon: watch::Sender::default(),
        });
        let mut tasks = JoinSet::new();
        for index in 0..=seeds.len() {
            tasks.spawn_local(prober.clone().keep_probing(index));
        }
        Self { changes: prober.targets.subscribe(), prober, _tasks: tasks }
    }

    /// Waits until the seeds have accepted or refused this node. Silence counts in its favour.
    pub(super) async fn admission(&self, gossip_interval: Duration) -> Result<(), Error> {
        let name_wait = NAME_WAIT.max(gossip_interval * NAME_WAIT_INTERVALS);
        let began = Instant::now();
        let mut name_refused = None;
        let mut targets = self.prober.targets.subscribe();
        loop {
            let (objection, pending) = self.objection(&targets.borrow_and_update());
            let deadline = match objection {
                Some(Error::NameInUse { .. }) => {
                    *name_refused.get_or_insert_with(Instant::now) + name_wait
                }
                _ if !pending => Instant::now(),
                // A slow seed may yet accept us, and every probe ends by itself.
                Some(_) => began + name_wait,
                None => began + START_WAIT,
            };
            if Instant::now() >= deadline {
                return objection.map_or(Ok(()), Err);
            }
            // Either way the results are looked at again.
            let _ = timeout_at(deadline, targets.changed()).await;
        }
    }

    /// What speaks against starting, and whether some seed has yet to be heard.
    fn objection(&self, targets: &[SeedTarget]) -> (Option<Error>, bool) {
        let transport = &self.prober.shared.transport;
        let seeds = || targets.iter().filter_map(|it| Some((it.seed.as_ref()?, it)));
        let pending = seeds().any(|(_, target)| target.is_pending());
        // Another cluster may have a dead seed's address. A member waits for its other seeds then,
        // or members that start one after another would each give up.
        let awaits_others =
            transport.cluster().is_some() && seeds().any(|(_, target)| target.is_unreached());
        let mut foreign = None;
        let mut accepted = false;
        for (seed, target) in seeds() {
            for outcome in target.addresses.values() {
                match outcome {
                    ProbeResult::Accepted(by) => accepted |= by.identity != *transport.identity(),
                    ProbeResult::Refused(DialRefusal::NameInUse { name, holder }) => {
                        let error = Error::NameInUse { name: name.clone(), holder: *holder };
                        return (Some(error), pending);
                    }
                    ProbeResult::Refused(cause) if !awaits_others || is_final(cause) => {
                        let seed = seed.clone();
                        let cause = cause.to_string();
                        foreign.get_or_insert(Error::Refused { seed, cause });
                    }
                    ProbeResult::Refused(_) | ProbeResult::Pending | ProbeResult::Silent(_) => {}
                }
            }
        }
        (foreign.filter(|_| !accepted), pending)
    }

    /// Whether a probe has ended since the last call.
    pub(super) fn has_changed(&mut self) -> bool {
        self.changes.borrow_and_update().has_changed()
    }

    pub(super) fn report(&self) -> Vec<Seed> {
        self.prober.targets.borrow().iter().filter_map(SeedTarget::report).collect()
    }

    /// Who accepted us at the latest probe and may be talked to, by the address that was probed.
    pub(super) fn accepting(&self) -> VecMap<SocketAddr, Identity> {
        let targets = self.prober.targets.borrow();
        let outcomes = targets.iter().flat_map(|target| &target.addresses);
        let accepted = outcomes.filter_map(|(at, outcome)| Some((*at, outcome.accepted()?)));
        let transport = &self.prober.shared.transport;
        let trusted = accepted.filter(|(_, by)| by.cluster.is_none_or(|it| transport.trusts(it)));
        trusted.map(|(at, by)| (at, by.identity.clone())).collect()
    }

    /// Probes again soon, because a node came or went.
    pub(super) fn probe_soon(&self) {
        self.prober.probe_soon.send_replace(());
    }
}

/// Whether a member gives up at this refusal without waiting for its other seeds.
fn is_final(refusal: &DialRefusal) -> bool {
    match refusal {
        DialRefusal::Version { .. } => true,
        // A cluster must not revive beside the one that has replaced it.
        DialRefusal::ClusterId { dialer, listener } => listener.is_restored_from(*dialer),
        _ => false,
    }
}

impl Prober {
    async fn keep_probing(self: Arc<Self>, index: usize) {
        let seed = self.targets.borrow()[index].seed.clone();
        let mut probe_soon = self.probe_soon.subscribe();
        let mut remembered = self.shared.remembered.subscribe();
        let mut stranger = self.shared.transport.trust().new_strangers();
        let mut retries = Backoff::PEER.retries(self.shared.transport.env().random());
        let mut resolve_timeout = RESOLVE_TIMEOUT_MIN;
        loop {
            let found = match &seed {
                Some(seed) => self.resolve(seed, &mut resolve_timeout).await,
                None => Ok(self.missing(&remembered.borrow_and_update())),
            };
            self.update(index, |target| target.set_addresses(found));
            let addresses: Vec<_> =
                self.targets.borrow()[index].addresses.keys().copied().collect();
            let probe = |address| self.probe(index, address);
            stream::iter(addresses).for_each_concurrent(PROBES_MAX, probe).await;
            let pause = if self.targets.borrow()[index].silent_cause().is_some() {
                retries.next_delay()
            } else {
                retries.reset();
                let is_fresh = self.shared.transport.cluster().is_none();
                if is_fresh { FOUNDING_INTERVAL } else { ANSWERED_INTERVAL }
            };
            sleep(PROBE_INTERVAL_MIN).await;
            tokio::select! {
                biased;
                _ = probe_soon.changed() => {}
                // The seeds may have just founded or joined its cluster.
                _ = stranger.changed() => {}
                _ = remembered.changed(), if seed.is_none() => {}
                () = sleep(pause.saturating_sub(PROBE_INTERVAL_MIN)) => {}
            }
        }
    }

    async fn resolve(
        &self,
        seed: &str,
        resolve_timeout: &mut Duration,
    ) -> Result<Vec<SocketAddr>, String> {
        if let Ok(address) = seed.parse() {
            return Ok(vec![address]);
        }
        let mut found =
            match timeout(*resolve_timeout, self.shared.transport.env().resolve(seed)).await {
                Ok(Ok(found)) if found.is_empty() => return Err("its name has no address".into()),
                Ok(Ok(found)) => found,
                Ok(Err(cause)) => return Err(format!("cannot resolve it: {cause}")),
                Err(_) => {
                    *resolve_timeout = RESOLVE_TIMEOUT_MAX.min(*resolve_timeout * 2);
                    return Err("cannot resolve it: no answer in time".into());
                }
            };
        // `localhost` has an address in each family, and the unused one would be silent for ever.
        let ours = self.shared.transport.identity().address;
        if found.iter().any(|address| address.is_ipv4() == ours.is_ipv4()) {
            found.retain(|address| address.is_ipv4() == ours.is_ipv4());
        }
        Ok(found)
    }

    /// Those of `addresses` at which gossip knows no live member.
    fn missing(&self, addresses: &[SocketAddr]) -> Vec<SocketAddr> {
        let view = self.shared.view.borrow().clone();
        let live = |address: &SocketAddr| {
            view.members.values().any(|m| m.address == *address && m.liveness == Liveness::Live)
        };
        addresses.iter().copied().filter(|address| !live(address)).collect()
    }

    async fn probe(&self, index: usize, address: SocketAddr) {
        let outcome = match self.shared.transport.probe(address).await {
            Ok(peer_info) => ProbeResult::Accepted(peer_info),
            // It has yet to ask its own seeds.
            Err(DialError::Refused(cause @ DialRefusal::Unvouched(_))) => {
                ProbeResult::Silent(cause.to_string())
            }
            Err(DialError::Refused(cause)) => ProbeResult::Refused(cause),
            Err(cause) => ProbeResult::Silent(cause.to_string()),
        };
        self.update(index, |target| drop(target.addresses.insert(address, outcome)));
    }

    fn update(&self, index: usize, change: impl FnOnce(&mut SeedTarget)) {
        self.targets.send_modify(|targets| change(&mut targets[index]));
        if self.shared.transport.cluster().is_none() {
            self.revise_trust();
        }
        self.shared.view_is_stale.notify_one();
    }

    /// Trusts the cluster that the seeds belong to, once all have been tried, if there is just one.
    fn revise_trust(&self) {
        let targets = self.targets.borrow();
        let seeds = || targets.iter().filter(|target| target.seed.is_some());
        if seeds().any(SeedTarget::is_pending) {
            return;
        }
        let mut clusters: BTreeSet<_> = seeds().flat_map(SeedTarget::clusters_of_hosts).collect();
        // A client may have outlived its cluster, so it counts only where no host has one.
        if clusters.is_empty() {
            clusters.extend(seeds().flat_map(SeedTarget::accepted).filter_map(|by| by.cluster));
        }
        let trust = self.shared.transport.trust();
        match clusters.len() {
            // The seed that vouched may be one that does not accept us just now.
            0 if seeds().any(|target| target.silent_cause().is_some()) => {}
            1 => trust.set_vouched(clusters.pop_first()),
            _ => trust.set_vouched(None),
        }
    }
}

impl SeedTarget {
    /// When resolving fails, the addresses found before are still worth a try.
    fn set_addresses(&mut self, found: Result<Vec<SocketAddr>, String>) {
        let listed_since = self.listed_since.take();
        self.resolved = Some(found.map(|found| {
            let known = |address| self.addresses.get(&address).cloned().unwrap_or_default();
            let found: VecMap<_, _> = found.into_iter().map(|it| (it, known(it))).collect();
            let unchanged = listed_since.filter(|_| found.keys().eq(self.addresses.keys()));
            self.listed_since = Some(unchanged.unwrap_or_else(Instant::now));
            self.addresses = found;
        }));
        let is_name = self.seed.as_ref().is_some_and(|seed| seed.parse::<SocketAddr>().is_err());
        self.listing = match self.listed_since {
            None => SeedStability::Changing,
            _ if !is_name || self.addresses.keys().all(|it| it.ip().is_loopback()) => {
                SeedStability::Fixed
            }
            Some(since) if since.elapsed() >= STEADY_AFTER => SeedStability::Steady,
            Some(_) => SeedStability::Changing,
        };
    }

    /// Whether some first attempt has yet to end.
    fn is_pending(&self) -> bool {
        self.resolved.is_none()
            || self.addresses.values().any(|it| matches!(it, ProbeResult::Pending))
    }

    /// Whether some node of it has said neither yes nor no.
    fn is_unreached(&self) -> bool {
        matches!(self.resolved, Some(Err(_)))
            || self.addresses.values().any(|it| matches!(it, ProbeResult::Silent(_)))
    }

    fn accepted(&self) -> impl Iterator<Item = &PeerInfo> {
        self.addresses.values().filter_map(ProbeResult::accepted)
    }

    fn clusters_of_hosts(&self) -> impl Iterator<Item = ClusterId> {
        self.accepted().filter(|by| !is_client(by.identity.generation)).filter_map(|by| by.cluster)
    }

    fn silent_cause(&self) -> Option<String> {
        match &self.resolved {
            None => Some("not resolved yet".into()),
            Some(Err(cause)) => Some(cause.clone()),
            Some(Ok(())) => self.addresses.iter().find_map(|(address, outcome)| match outcome {
                ProbeResult::Accepted(_) => None,
                ProbeResult::Pending => Some(format!("{address}: no answer yet")),
                ProbeResult::Refused(cause) => Some(format!("{address}: {cause}")),
                ProbeResult::Silent(cause) => Some(format!("{address}: {cause}")),
            }),
        }
    }

    fn report(&self) -> Option<Seed> {
        let nodes: VecSet<_> = self.accepted().map(|by| by.identity.name.clone()).collect();
        Some(Seed {
            seed: self.seed.clone()?,
            nodes: nodes.into_iter().collect(),
            clusters: self.clusters_of_hosts().collect(),
            silent: self.silent_cause(),
            listing: self.listing,
        })
    }
}

impl ProbeResult {
    fn accepted(&self) -> Option<&PeerInfo> {
        if let Self::Accepted(peer_info) = self { Some(peer_info) } else { None }
    }
}
