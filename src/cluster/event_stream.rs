//! Turns what the layers publish into a stream of events for the host application.

use std::{
    fmt, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{
    FutureExt, Stream, StreamExt,
    stream::{self, BoxStream, SelectAll},
};
use tokio::{
    sync::broadcast::{self, Receiver, Sender, error::RecvError},
    task::unconstrained,
    time::{MissedTickBehavior, interval},
};

use super::Event;
use crate::{
    actor::{Exit, RestartOutcome},
    architect::Decision,
    collections::{VecMap, VecSet},
    ids::{Generation, NodeName, ShardId, Term},
    membership::{Liveness, Member},
    node::{Layers, Node},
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
        self.actors().spawn_background(EventWatcher::new(self, sender).run());
        Events(events_of(receiver, |event| event))
    }
}

/// Where the receiver has fallen behind, there is an [`Event::Missed`].
fn events_of<T: Clone + Send + 'static>(
    receiver: Receiver<T>,
    event: fn(T) -> Event,
) -> BoxStream<'static, Event> {
    let events = stream::unfold(receiver, move |mut receiver| async move {
        let event = match receiver.recv().await {
            Ok(news) => event(news),
            Err(RecvError::Lagged(count)) => Event::Missed { count },
            Err(RecvError::Closed) => return None,
        };
        Some((event, receiver))
    });
    events.fuse().boxed()
}

/// Feeds one stream, for as long as that exists. It runs apart from the schedulers, so no handler
/// can block it.
struct EventWatcher {
    layers: Arc<Layers>,
    reader: Sender<Event>,
    /// The events that the layers announce themselves. The others are found by polling.
    announced: SelectAll<BoxStream<'static, Event>>,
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

impl EventWatcher {
    fn new(node: &Node, reader: Sender<Event>) -> Self {
        let layers = node.layers().clone();
        let mut watcher = Self {
            reader,
            announced: stream::select_all([
                events_of(layers.architect.log.broadcast().listen(), decided),
                events_of(node.workflows().broadcast().listen(), blocked),
                events_of(layers.actors.restart_outcomes().listen(), actor_ended),
            ]),
            peers: VecMap::new(),
            members: VecSet::new(),
            draining: VecSet::new(),
            leads: VecSet::new(),
            is_ready: None,
            layers,
        };
        if !watcher.layers.has_stopped() {
            watcher.poll_state();
        }
        watcher
    }

    async fn run(mut self) {
        let mut views = self.layers.membership.changes();
        let mut claims = self.layers.shards.directory().changes();
        let mut ticks = interval(POLL_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while self.reader.receiver_count() > 0 && !self.layers.has_stopped() {
            tokio::select! {
                biased;
                _ = ticks.tick() => self.poll_state(),
                Ok(()) = views.changed() => self.poll_state(),
                Ok(()) = claims.changed() => self.poll_state(),
                Some(event) = self.announced.next() => self.send(event),
            }
        }
    }

    fn send(&self, event: Event) {
        // If the reader is gone, the watcher ends at its next turn.
        let _ = self.reader.send(event);
    }

    fn poll_state(&mut self) {
        let layers = self.layers.clone();
        let view = layers.membership.view();
        let hosts = view.members.values().filter(|it| !it.is_client());
        let others = hosts.filter(|it| it.name != layers.transport.identity().name);
        for member in others {
            self.observe_peer(member);
        }
        self.peers.retain(|name, _| view.members.contains_key(name));

        if let Some(roster) = layers.shards.roster() {
            let draining: VecSet<_> = roster.draining.keys().cloned().collect();
            for node in draining.difference(&self.draining).cloned() {
                self.send(Event::NodeDraining { node });
            }
            let members: VecSet<_> = roster.members.keys().cloned().collect();
            for node in self.members.difference(&members).cloned() {
                self.send(Event::NodeRemoved { node });
            }
            self.members = members;
            self.draining = draining;
            let led = |shard| Some((shard, layers.shards.serving(shard)?.term()));
            self.set_leads(roster.shards().filter_map(led).collect());
        }
        self.set_readiness(layers.shards.unready());
    }

    fn observe_peer(&mut self, member: &Member) {
        let node = || member.name.clone();
        let generation = member.generation;
        // Gossip lists a node before it believes it alive, which is no suspicion.
        let is_new = self.peers.get(&member.name).is_none_or(|it| it.generation != generation);
        if is_new && member.liveness == Liveness::Live {
            let peer = KnownPeer { generation, liveness: Liveness::Live, is_leaving: false };
            self.peers.insert(node(), peer);
            self.send(Event::NodeJoined { node: node() });
        }
        let known = self.peers.get_mut(&member.name);
        let Some(peer) = known.filter(|it| it.liveness != Liveness::Left) else { return };
        let is_newly_leaving = member.leaving && !mem::replace(&mut peer.is_leaving, true);
        let has_changed = mem::replace(&mut peer.liveness, member.liveness) != member.liveness;
        if is_newly_leaving {
            self.send(Event::NodeLeaving { node: node() });
        }
        if has_changed {
            self.send(match member.liveness {
                Liveness::Live => Event::NodeRecovered { node: node() },
                Liveness::Suspect => Event::NodeSuspected { node: node() },
                Liveness::Left => Event::NodeLeft { node: node() },
            });
        }
    }

    fn set_leads(&mut self, leads: VecSet<(ShardId, Term)>) {
        for &(shard, _) in self.leads.difference(&leads) {
            self.send(Event::LeadLost { shard });
        }
        for &(shard, _) in leads.difference(&self.leads) {
            self.send(Event::LeadGained { shard });
        }
        self.leads = leads;
    }

    fn set_readiness(&mut self, unready: Option<String>) {
        let is_ready = unready.is_none();
        if self.is_ready.replace(is_ready) != Some(is_ready) {
            self.send(unready.map_or(Event::Ready, |reason| Event::NotReady { reason }));
        }
    }
}

/// Its task is dropped when the node stops, however that came about.
impl Drop for EventWatcher {
    fn drop(&mut self) {
        // Bounded, because a node that runs on may keep announcing.
        for _ in 0..WAITING_MAX * self.announced.len() {
            let Some(Some(event)) = unconstrained(self.announced.next()).now_or_never() else {
                break;
            };
            self.send(event);
        }
        self.set_leads(VecSet::new());
        self.set_readiness(Some("it has stopped".into()));
    }
}

fn decided(decision: Decision) -> Event {
    Event::Decided { decision: Box::new(decision) }
}

fn blocked(Blocked { kind, id, blockage }: Blocked) -> Event {
    Event::WorkflowBlocked { kind, id, blockage }
}

fn actor_ended((outcome, actor, exit): (RestartOutcome, String, Exit)) -> Event {
    match outcome {
        RestartOutcome::Restarted => Event::ActorRestarting { actor, exit },
        RestartOutcome::GivenUp => Event::ActorGivenUp { actor, exit },
    }
}
