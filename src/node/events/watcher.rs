//! Turns what the layers publish into one reader's events. It runs on the keeper's thread, which no
//! handler can block, and only while that reader exists.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::broadcast::{
        Receiver, Sender,
        error::{RecvError, TryRecvError},
    },
    time::{MissedTickBehavior, interval},
};

use super::Event;
use crate::{
    actor::{Exit, Fate},
    architect::Decision,
    ids::{Generation, NodeName, ShardId, Term},
    membership::{Liveness, Member},
    node::{Node, runtime::Parts},
    remote::Locator,
    workflow::Blocked,
};

/// Nothing announces that a lease has run out, or that readiness has changed.
const LOOK_EVERY: Duration = Duration::from_millis(100);

pub(super) struct Watcher {
    parts: Arc<Parts>,
    reader: Reader,
    fates: Receiver<(Fate, String, Exit)>,
    decisions: Receiver<Decision>,
    blocked: Receiver<Blocked>,
    // The rest is what the reader has been told.
    peers: BTreeMap<NodeName, Peer>,
    members: BTreeSet<NodeName>,
    draining: BTreeSet<NodeName>,
    /// With the term, so that a lead that was lost and regained between two looks shows.
    leads: BTreeSet<(ShardId, Term)>,
    is_ready: Option<bool>,
}

struct Peer {
    generation: Generation,
    liveness: Liveness,
    is_leaving: bool,
}

struct Reader(Sender<Event>);

impl Watcher {
    pub(super) fn new(node: &Node, sender: Sender<Event>) -> Self {
        let parts = node.0.parts.clone();
        let mut watcher = Self {
            reader: Reader(sender),
            fates: parts.actors.fates().listen(),
            decisions: parts.scaling.decisions.bulletin().listen(),
            blocked: node.workflows().bulletin().listen(),
            peers: BTreeMap::new(),
            members: BTreeSet::new(),
            draining: BTreeSet::new(),
            leads: BTreeSet::new(),
            is_ready: None,
            parts,
        };
        if !watcher.parts.has_stopped() {
            watcher.look();
        }
        watcher
    }

    pub(super) async fn run(mut self) {
        let mut views = self.parts.membership.changes();
        let mut claims = self.parts.shards.directory().changes();
        let mut ticks = interval(LOOK_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while self.reader.0.receiver_count() > 0 && !self.parts.has_stopped() {
            tokio::select! {
                biased;
                _ = ticks.tick() => self.look(),
                Ok(()) = views.changed() => self.look(),
                Ok(()) = claims.changed() => self.look(),
                news = self.decisions.recv() => self.reader.pass(news, decided),
                news = self.blocked.recv() => self.reader.pass(news, blocked),
                news = self.fates.recv() => self.reader.pass(news, fated),
            }
        }
    }

    fn look(&mut self) {
        let parts = self.parts.clone();
        let view = parts.membership.view();
        let hosts = view.members.values().filter(|it| !it.is_client());
        let others = hosts.filter(|it| it.name != *parts.remotes.node());
        others.for_each(|member| self.see(member));
        self.peers.retain(|name, _| view.members.contains_key(name));

        if let Some(roster) = parts.shards.roster() {
            let draining: BTreeSet<_> = roster.draining.keys().cloned().collect();
            for node in draining.difference(&self.draining).cloned() {
                self.reader.tell(Event::NodeDraining { node });
            }
            let members: BTreeSet<_> = roster.members.keys().cloned().collect();
            for node in self.members.difference(&members).cloned() {
                self.reader.tell(Event::NodeRemoved { node });
            }
            (self.members, self.draining) = (members, draining);
            let led = |shard| Some((shard, parts.shards.serving(shard)?.term()));
            self.set_leads(roster.shards().filter_map(led).collect());
        }
        self.set_readiness(parts.shards.unready());
    }

    fn see(&mut self, member: &Member) {
        let node = || member.name.clone();
        let generation = member.generation;
        // Gossip lists a node before it believes it alive, which is no suspicion.
        let is_new = self.peers.get(&member.name).is_none_or(|it| it.generation != generation);
        if is_new && member.liveness == Liveness::Live {
            let peer = Peer { generation, liveness: Liveness::Live, is_leaving: false };
            self.peers.insert(node(), peer);
            self.reader.tell(Event::NodeJoined { node: node() });
        }
        let known = self.peers.get_mut(&member.name);
        let Some(peer) = known.filter(|it| it.liveness != Liveness::Left) else { return };
        if member.leaving && !mem::replace(&mut peer.is_leaving, true) {
            self.reader.tell(Event::NodeLeaving { node: node() });
        }
        if mem::replace(&mut peer.liveness, member.liveness) != member.liveness {
            self.reader.tell(match member.liveness {
                Liveness::Live => Event::NodeRecovered { node: node() },
                Liveness::Suspect => Event::NodeSuspected { node: node() },
                Liveness::Left => Event::NodeLeft { node: node() },
            });
        }
    }

    fn set_leads(&mut self, leads: BTreeSet<(ShardId, Term)>) {
        for &(shard, _) in self.leads.difference(&leads) {
            self.reader.tell(Event::LeadLost { shard });
        }
        for &(shard, _) in leads.difference(&self.leads) {
            self.reader.tell(Event::LeadGained { shard });
        }
        self.leads = leads;
    }

    fn set_readiness(&mut self, hindrance: Option<String>) {
        let is_ready = hindrance.is_none();
        if self.is_ready.replace(is_ready) != Some(is_ready) {
            self.reader.tell(hindrance.map_or(Event::Ready, |reason| Event::NotReady { reason }));
        }
    }
}

/// The keeper drops its tasks when the node stops, however that came about.
impl Drop for Watcher {
    fn drop(&mut self) {
        self.reader.pass_rest(&mut self.decisions, decided);
        self.reader.pass_rest(&mut self.blocked, blocked);
        self.reader.pass_rest(&mut self.fates, fated);
        self.set_leads(BTreeSet::new());
        self.set_readiness(Some("it has stopped".into()));
    }
}

impl Reader {
    fn tell(&self, event: Event) {
        // If the reader is gone, the watcher ends at its next turn.
        let _ = self.0.send(event);
    }

    fn pass<T>(&self, news: Result<T, RecvError>, event: fn(T) -> Event) {
        match news {
            Ok(news) => self.tell(event(news)),
            Err(RecvError::Lagged(count)) => self.tell(Event::Missed { count }),
            Err(RecvError::Closed) => unreachable!("the watcher's parts hold the sender"),
        }
    }

    fn pass_rest<T: Clone>(&self, source: &mut Receiver<T>, event: fn(T) -> Event) {
        for _ in 0..source.len() {
            match source.try_recv() {
                Ok(news) => self.tell(event(news)),
                Err(TryRecvError::Lagged(count)) => self.tell(Event::Missed { count }),
                Err(TryRecvError::Empty | TryRecvError::Closed) => return,
            }
        }
    }
}

fn decided(decision: Decision) -> Event {
    Event::Decided { decision: Box::new(decision) }
}

fn blocked(Blocked { kind, id, blockage }: Blocked) -> Event {
    Event::WorkflowBlocked { kind, id, blockage }
}

fn fated((fate, actor, exit): (Fate, String, Exit)) -> Event {
    match fate {
        Fate::Restarted => Event::ActorRestarting { actor, exit },
        Fate::GivenUp => Event::ActorGivenUp { actor, exit },
    }
}
