//! Turns what the layers publish into a stream of events for the host application.

use std::{
    fmt, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use tokio::{
    sync::broadcast::{
        self, Receiver, Sender,
        error::{RecvError, TryRecvError},
    },
    time::{MissedTickBehavior, interval},
};

use super::Event;
use crate::{
    actor::{Exit, Fate},
    architect::Decision,
    collections::{VecMap, VecSet},
    ids::{Generation, NodeName, ShardId, Term},
    membership::{Liveness, Member},
    node::{Node, Parts},
    remote::Locator,
    workflow::Blocked,
};

/// The events that wait for one reader. Gaining and losing the most shards that there can be fits.
const WAITING_MAX: usize = 1024;

/// Nothing announces that a lease has run out, or that readiness has changed.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The stream of [`Node::events`]. It neither slows the node down nor keeps it running.
#[must_use]
pub struct Events(BoxStream<'static, Event>);

impl Events {
    /// The next event, or `None` once the node has stopped. Safe to cancel.
    pub async fn recv(&mut self) -> Option<Event> {
        self.0.next().await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}

impl Node {
    /// What happens from now on, until the node stops.
    ///
    /// The stream begins with the present state: the other nodes that are alive, the drains under
    /// way, the shards that this node leads, and whether it is ready. At its end every lead has
    /// been lost and the node is not ready. A reader that falls 1,024 events behind loses the
    /// oldest, and gets [`Event::Missed`].
    pub fn events(&self) -> Events {
        let (sender, receiver) = broadcast::channel(WAITING_MAX);
        self.actors().keep(EventWatcher::new(self, sender).run());
        let events = stream::unfold(receiver, |mut receiver| async move {
            let event = match receiver.recv().await {
                Ok(event) => event,
                Err(RecvError::Lagged(count)) => Event::Missed { count },
                Err(RecvError::Closed) => return None,
            };
            Some((event, receiver))
        });
        Events(events.fuse().boxed())
    }
}

/// Feeds one stream, for as long as that exists. It runs apart from the schedulers, so no handler
/// can block it.
struct EventWatcher {
    parts: Arc<Parts>,
    events: EventSender,
    actor_exits: Receiver<(Fate, String, Exit)>,
    decisions: Receiver<Decision>,
    blocked: Receiver<Blocked>,
    // The rest is what the reader has been told.
    peers: VecMap<NodeName, KnownPeer>,
    members: VecSet<NodeName>,
    draining: VecSet<NodeName>,
    /// With the term, so that a lead that was lost and regained between two polls shows.
    leads: VecSet<(ShardId, Term)>,
    is_ready: Option<bool>,
}

struct KnownPeer {
    generation: Generation,
    liveness: Liveness,
    is_leaving: bool,
}

struct EventSender(Sender<Event>);

impl EventWatcher {
    fn new(node: &Node, sender: Sender<Event>) -> Self {
        let parts = node.parts().clone();
        let mut watcher = Self {
            events: EventSender(sender),
            actor_exits: parts.actors.fates().listen(),
            decisions: node.decision_log().bulletin().listen(),
            blocked: node.workflows().bulletin().listen(),
            peers: VecMap::new(),
            members: VecSet::new(),
            draining: VecSet::new(),
            leads: VecSet::new(),
            is_ready: None,
            parts,
        };
        if !watcher.parts.has_stopped() {
            watcher.poll_state();
        }
        watcher
    }

    async fn run(mut self) {
        let mut views = self.parts.membership.changes();
        let mut claims = self.parts.shards.directory().changes();
        let mut ticks = interval(POLL_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while self.events.has_reader() && !self.parts.has_stopped() {
            tokio::select! {
                biased;
                _ = ticks.tick() => self.poll_state(),
                Ok(()) = views.changed() => self.poll_state(),
                Ok(()) = claims.changed() => self.poll_state(),
                news = self.decisions.recv() => self.events.forward(news, decided),
                news = self.blocked.recv() => self.events.forward(news, blocked),
                news = self.actor_exits.recv() => self.events.forward(news, actor_ended),
            }
        }
    }

    fn poll_state(&mut self) {
        let parts = self.parts.clone();
        let view = parts.membership.view();
        let hosts = view.members.values().filter(|it| !it.is_client());
        let others = hosts.filter(|it| it.name != parts.transport.identity().name);
        for member in others {
            self.observe_peer(member);
        }
        self.peers.retain(|name, _| view.members.contains_key(name));

        if let Some(roster) = parts.shards.roster() {
            let draining: VecSet<_> = roster.draining.keys().cloned().collect();
            for node in draining.difference(&self.draining).cloned() {
                self.events.send(Event::NodeDraining { node });
            }
            let members: VecSet<_> = roster.members.keys().cloned().collect();
            for node in self.members.difference(&members).cloned() {
                self.events.send(Event::NodeRemoved { node });
            }
            self.members = members;
            self.draining = draining;
            let led = |shard| Some((shard, parts.shards.serving(shard)?.term()));
            self.set_leads(roster.shards().filter_map(led).collect());
        }
        self.set_readiness(parts.shards.unready());
    }

    fn observe_peer(&mut self, member: &Member) {
        let node = || member.name.clone();
        let generation = member.generation;
        // Gossip lists a node before it believes it alive, which is no suspicion.
        let is_new = self.peers.get(&member.name).is_none_or(|it| it.generation != generation);
        if is_new && member.liveness == Liveness::Live {
            let peer = KnownPeer { generation, liveness: Liveness::Live, is_leaving: false };
            self.peers.insert(node(), peer);
            self.events.send(Event::NodeJoined { node: node() });
        }
        let known = self.peers.get_mut(&member.name);
        let Some(peer) = known.filter(|it| it.liveness != Liveness::Left) else { return };
        if member.leaving && !mem::replace(&mut peer.is_leaving, true) {
            self.events.send(Event::NodeLeaving { node: node() });
        }
        if mem::replace(&mut peer.liveness, member.liveness) != member.liveness {
            self.events.send(match member.liveness {
                Liveness::Live => Event::NodeRecovered { node: node() },
                Liveness::Suspect => Event::NodeSuspected { node: node() },
                Liveness::Left => Event::NodeLeft { node: node() },
            });
        }
    }

    fn set_leads(&mut self, leads: VecSet<(ShardId, Term)>) {
        for &(shard, _) in self.leads.difference(&leads) {
            self.events.send(Event::LeadLost { shard });
        }
        for &(shard, _) in leads.difference(&self.leads) {
            self.events.send(Event::LeadGained { shard });
        }
        self.leads = leads;
    }

    fn set_readiness(&mut self, unready: Option<String>) {
        let is_ready = unready.is_none();
        if self.is_ready.replace(is_ready) != Some(is_ready) {
            self.events.send(unready.map_or(Event::Ready, |reason| Event::NotReady { reason }));
        }
    }
}

/// Its task is dropped when the node stops, however that came about.
impl Drop for EventWatcher {
    fn drop(&mut self) {
        self.events.forward_rest(&mut self.decisions, decided);
        self.events.forward_rest(&mut self.blocked, blocked);
        self.events.forward_rest(&mut self.actor_exits, actor_ended);
        self.set_leads(VecSet::new());
        self.set_readiness(Some("it has stopped".into()));
    }
}

impl EventSender {
    fn has_reader(&self) -> bool {
        self.0.receiver_count() > 0
    }

    fn send(&self, event: Event) {
        // If the reader is gone, the watcher ends at its next turn.
        let _ = self.0.send(event);
    }

    fn forward<T>(&self, news: Result<T, RecvError>, event: fn(T) -> Event) {
        match news {
            Ok(news) => self.send(event(news)),
            Err(RecvError::Lagged(count)) => self.send(Event::Missed { count }),
            Err(RecvError::Closed) => unreachable!("the watcher's parts hold the sender"),
        }
    }

    fn forward_rest<T: Clone>(&self, source: &mut Receiver<T>, event: fn(T) -> Event) {
        for _ in 0..source.len() {
            match source.try_recv() {
                Ok(news) => self.send(event(news)),
                Err(TryRecvError::Lagged(count)) => self.send(Event::Missed { count }),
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

fn actor_ended((fate, actor, exit): (Fate, String, Exit)) -> Event {
    match fate {
        Fate::Restarted => Event::ActorRestarting { actor, exit },
        Fate::GivenUp => Event::ActorGivenUp { actor, exit },
    }
}
