//! What happens on a node and around it, as a stream for the host application.

mod watcher;

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use serde::Serialize;
use tokio::sync::broadcast::{self, error::RecvError};

use self::watcher::Watcher;
use super::Node;
use crate::{
    actor::Exit,
    architect::Decision,
    ids::{NodeName, ShardId},
    workflow::Blockage,
};

/// The events that wait for one reader. Gaining and losing the most shards that there can be fits.
const WAITING_MAX: usize = 1024;

/// Something that has happened, as one node saw it. In JSON, the field `event` names the variant.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// Another node is alive: for the first time, or after a restart. Clients are not told of.
    #[non_exhaustive]
    NodeJoined {
        /// Its name.
        node: NodeName,
    },
    /// There has been no news of it lately: it is dead, paused or cut off.
    #[non_exhaustive]
    NodeSuspected {
        /// Its name.
        node: NodeName,
    },
    /// A suspected node is heard of again, and has not restarted.
    #[non_exhaustive]
    NodeRecovered {
        /// Its name.
        node: NodeName,
    },
    /// Another node has begun to shut down.
    #[non_exhaustive]
    NodeLeaving {
        /// Its name.
        node: NodeName,
    },
    /// It has shut down. Unless it was drained it is still a member, and expected back.
    #[non_exhaustive]
    NodeLeft {
        /// Its name.
        node: NodeName,
    },
    /// A drain has begun, of this node or another.
    #[non_exhaustive]
    NodeDraining {
        /// Its name.
        node: NodeName,
    },
    /// A node is no member any more: it was drained, or replaced after it was lost.
    #[non_exhaustive]
    NodeRemoved {
        /// Its name.
        node: NodeName,
    },
    /// This node should get traffic.
    Ready,
    /// It should not.
    #[non_exhaustive]
    NotReady {
        /// Why not, at that moment. A change of the reason is no event.
        reason: String,
    },
    /// This node serves a shard. That is news, not a lock: it may be over when it is read.
    #[non_exhaustive]
    LeadGained {
        /// The shard.
        shard: ShardId,
    },
    /// It no longer does.
    #[non_exhaustive]
    LeadLost {
        /// The shard.
        shard: ShardId,
    },
    /// An actor, worker or supervisor of this node has ended, and will be started again.
    #[non_exhaustive]
    ActorRestarting {
        /// Its name, or else its type or number.
        actor: String,
        /// How it ended.
        exit: Exit,
    },
    /// It has failed too often, or is temporary. If its supervisor fails for that, an event for the
    /// supervisor follows.
    #[non_exhaustive]
    ActorGivenUp {
        /// Its name, or else its type or number.
        actor: String,
        /// How it ended.
        exit: Exit,
    },
    /// A workflow on a shard that this node leads cannot go on. Each new leader tries it again.
    #[non_exhaustive]
    WorkflowBlocked {
        /// The name of its type.
        kind: String,
        /// Its id.
        id: String,
        /// Why.
        blockage: Blockage,
    },
    /// This node's architect has made a decision, or has seen the outcome of one.
    #[non_exhaustive]
    Decided {
        /// The decision, as it now stands.
        decision: Box<Decision>,
    },
    /// The reader was too slow, and events were dropped here. A new stream begins with the present
    /// state.
    #[non_exhaustive]
    Missed {
        /// How many.
        count: u64,
    },
}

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
    /// way, the shards that this node leads, and whether it is ready. At its end every lead has been
    /// lost and the node is not ready. A reader that falls 1,024 events behind loses the oldest, and
    /// gets [`Event::Missed`].
    pub fn events(&self) -> Events {
        let (sender, receiver) = broadcast::channel(WAITING_MAX);
        self.actors().keep(Watcher::new(self, sender).run());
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
