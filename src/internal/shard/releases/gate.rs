//! Tells the layers above whether a format may be used, and has it put to use if it can be.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot, watch},
    time::Instant,
};

use super::{Format, Need, Release};
use crate::{
    actor::Reason,
    collections::{VecMap, VecSet},
    ids::NodeName,
    shard::Roster,
};

/// How long a first use waits for the control shard: two failovers, and less than an ask's default.
const FIRST_USE_TIMEOUT: Duration = Duration::from_secs(3);

/// Whether a format may be written.
pub(crate) enum Availability {
    /// It is in use.
    Open,
    /// No member is known to lack it, and the control shard is being asked to put it to use.
    Pending,
    /// Some member cannot read it.
    Shut(Reason),
}

type Waiter = Box<dyn FnOnce(Result<(), Reason>) + Send>;

/// A format that this node has asked to be put to use.
struct FirstUse {
    deadline: Instant,
    /// Each stands for a call or an actor, and is told by the deadline.
    waiters: Vec<Waiter>,
}

/// A node's view of what may be used. Its own release is in use, or not, like any other.
#[derive(Clone)]
pub(crate) struct Releases(Arc<Shared>);

struct Shared {
    node: NodeName,
    own: Release,
    /// The newest that this node has seen: in its own replica, or from another node.
    roster: watch::Sender<Option<Arc<Roster>>>,
    /// `None` once the node has stopped.
    wanted: Mutex<Option<VecMap<Need, FirstUse>>>,
    is_wanted: Notify,
    /// Whether the control shard failed to answer the last request for a first use.
    is_stuck: AtomicBool,
    /// Whether this node is known to be a member that reads all that is in use.
    is_fit: watch::Sender<bool>,
}

fn list<'a>(nodes: impl IntoIterator<Item = &'a NodeName>) -> String {
    nodes.into_iter().map(NodeName::as_str).collect::<Vec<_>>().join(", ")
}

fn awaits_upgrade(need: &Need, nodes: &[NodeName]) -> Reason {
    Reason::AwaitsUpgrade(format!("{need} is not in use, as these nodes lack it: {}", list(nodes)))
}

impl Releases {
    pub(in crate::shard) fn new(node: NodeName, own: Release) -> Self {
        Self(Arc::new(Shared {
            node,
            own,
            roster: watch::Sender::default(),
            wanted: Mutex::new(Some(VecMap::new())),
            is_wanted: Notify::new(),
            is_stuck: AtomicBool::new(false),
            is_fit: watch::Sender::new(false),
        }))
    }

    pub(super) fn own(&self) -> &Release {
        &self.0.own
    }

    pub(in crate::shard) fn roster(&self) -> Option<Arc<Roster>> {
        self.0.roster.borrow().clone()
    }

    pub(super) fn rosters(&self) -> watch::Receiver<Option<Arc<Roster>>> {
        self.0.roster.subscribe()
    }

    pub(in crate::shard) fn learn(&self, roster: Arc<Roster>) {
        self.0.roster.send_if_modified(|known| {
            let is_newer = known.as_ref().is_none_or(|known| known.version < roster.version);
            if is_newer {
                *known = Some(roster);
                self.0.is_stuck.store(false, Relaxed);
            }
            is_newer
        });
    }

    pub(super) fn declare_fit(&self) {
        self.0.is_fit.send_if_modified(|is_fit| !std::mem::replace(is_fit, true));
    }

    /// Waits until this node may be given what other nodes have stored. A client never may.
    pub(crate) async fn until_fit(&self) {
        let mut fitness = self.0.is_fit.subscribe();
        let _ = fitness.wait_for(|is_fit| *is_fit).await;
    }

    /// The version of `format` that this release writes, if it writes any.
    pub(crate) fn written(&self, format: Format) -> Need {
        let version = self.0.own.writes.get(&format).copied();
        format.at(version.unwrap_or(0))
    }

    fn availability(&self, need: &Need) -> Availability {
        let roster = self.0.roster.borrow();
        match &*roster {
            Some(roster) if need.is_met_by(&roster.releases.in_use) => Availability::Open,
            // A name that this very release lacks is a mistake, which has an error of its own.
            _ if !self.0.own.support.reads.contains_key(&need.format) => Availability::Open,
            None => Availability::Pending,
            Some(roster) => match &*roster.lacking(need) {
                [] => Availability::Pending,
                // It has just been upgraded, and the roster is about to say so.
                [only] if *only == self.0.node => Availability::Pending,
                nodes => Availability::Shut(awaits_upgrade(need, nodes)),
            },
        }
    }

    /// Whether `node` is known to run a release that does not read what is needed.
    pub(crate) fn is_lacked_by(&self, need: &Need, node: &NodeName) -> bool {
        self.roster().is_some_and(|roster| roster.lacking(need).contains(node))
    }

    /// Asks for the format's first use if that is pending. Once it is open
    /// it stays so, for as long as this node is a member.
    pub(crate) fn check(&self, need: &Need) -> Availability {
        let availability = self.availability(need);
        if matches!(availability, Availability::Pending) {
            self.want(need, None);
        }
        availability
    }

    /// For needs that are stored together or not at all: none is asked for if one is shut. Gives
    /// the place of one that is pending, or fails with that of the first that is shut.
    pub(crate) fn check_all(&self, needs: &[Need]) -> Result<Option<usize>, (usize, Reason)> {
        let mut pending = Vec::new();
        for (at, need) in needs.iter().enumerate() {
            match self.availability(need) {
                Availability::Open => {}
                Availability::Pending => pending.push(at),
                Availability::Shut(reason) => return Err((at, reason)),
            }
        }
        pending.iter().for_each(|at| self.want(&needs[*at], None));
        Ok(pending.pop())
    }

    /// Whether a change of a workflow's code may be taken. Unlike other first uses it has the old
    /// code to fall back on, so it does not wait for a control shard that has failed to answer.
    pub(crate) fn allows_patch(&self, patch: Format) -> bool {
        let Release { support, writes } = &self.0.own;
        if support.reads.contains_key(&patch) && !writes.contains_key(&patch) {
            return false;
        }
        let need = patch.at(1);
        match self.availability(&need) {
            Availability::Pending if self.0.is_stuck.load(Relaxed) => {
                // Only by asking again does it learn that the control shard is back.
                self.want(&need, None);
                false
            }
            // One that is pending is asked for with the rest of its turn.
            Availability::Open | Availability::Pending => true,
            Availability::Shut(_) => false,
        }
    }

    /// Waits while it is pending.
    pub(crate) async fn require(&self, need: &Need) -> Result<(), Reason> {
        match self.availability(need) {
            Availability::Open => Ok(()),
            Availability::Shut(reason) => Err(reason),
            Availability::Pending => {
                let (tell, told) = oneshot::channel();
                self.when_settled(need, move |outcome| drop(tell.send(outcome)));
                told.await.unwrap_or(Err(Reason::Stopped))
            }
        }
    }

    /// Runs `then` on the Raft thread, where it must not read the store, or at once if the node has
    /// stopped.
    pub(crate) fn when_settled(
        &self,
        need: &Need,
        then: impl FnOnce(Result<(), Reason>) + Send + 'static,
    ) {
        self.want(need, Some(Box::new(then)));
    }

    /// Why a name was unknown to some node, if it is one that this node or another member has.
    pub(crate) fn withheld(&self, formats: impl IntoIterator<Item = Format>) -> Option<Reason> {
        let roster = self.roster()?;
        formats.into_iter().find_map(|format| {
            let is_own = self.0.own.support.reads.contains_key(&format);
            let is_new = (is_own || roster.is_read_by_any(&format))
                && !roster.releases.in_use.contains_key(&format);
            let need = format.at(0);
            let nodes = roster.lacking(&need);
            (is_new && !nodes.is_empty()).then(|| awaits_upgrade(&need, &nodes))
        })
    }

    fn want(&self, need: &Need, waiter: Option<Waiter>) {
        let mut guard = self.0.wanted.lock();
        let Some(wanted) = &mut *guard else {
            drop(guard);
            if let Some(waiter) = waiter {
                waiter(Err(Reason::Stopped));
            }
            return;
        };
        let fresh =
            || FirstUse { deadline: Instant::now() + FIRST_USE_TIMEOUT, waiters: Vec::new() };
        wanted.entry(need.clone()).or_insert_with(fresh).waiters.extend(waiter);
        self.0.is_wanted.notify_one();
    }

    /// Waits until something is wanted.
    pub(super) async fn wanted(&self) -> Vec<Need> {
        loop {
            let needs: Vec<_> =
                self.0.wanted.lock().iter().flat_map(VecMap::keys).cloned().collect();
            if !needs.is_empty() {
                return needs;
            }
            self.0.is_wanted.notified().await;
        }
    }

    /// Tells the waiters whose need has been decided, or whose time is up.
    pub(super) fn settle(&self, voters: &VecSet<NodeName>) {
        let mut settled = Vec::new();
        if let Some(wanted) = &mut *self.0.wanted.lock() {
            wanted.retain(|need, FirstUse { deadline, waiters }| {
                let outcome = match self.availability(need) {
                    Availability::Open => Ok(()),
                    Availability::Shut(reason) => Err(reason),
                    Availability::Pending if Instant::now() < *deadline => return true,
                    Availability::Pending => Err(self.give_up(need, voters)),
                };
                settled.push((outcome, std::mem::take(waiters)));
                false
            });
        }
        for (outcome, waiters) in settled {
            waiters.into_iter().for_each(|waiter| waiter(outcome.clone()));
        }
    }

    fn give_up(&self, need: &Need, voters: &VecSet<NodeName>) -> Reason {
        self.0.is_stuck.store(true, Relaxed);
        let Some(roster) = self.roster() else { return Reason::NoLeader };
        let of_unknown_release = roster.of_unknown_release(voters);
        Reason::AwaitsUpgrade(match of_unknown_release.is_empty() {
            true => format!(
                "the first use of {need} must be recorded, and the list of members has no leader"
            ),
            false => {
                format!(
                    "{need} is not in use, as these nodes may lack it: {}",
                    list(&of_unknown_release)
                )
            }
        })
    }

    pub(super) fn close(&self) {
        let wanted = self.0.wanted.lock().take().unwrap_or_default();
        wanted
            .into_values()
            .flat_map(|it| it.waiters)
            .for_each(|waiter| waiter(Err(Reason::Stopped)));
    }
}
