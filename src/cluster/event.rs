//! What can happen on a node and around it.

use serde::Serialize;

use crate::{
    actor::Exit,
    architect::Decision,
    ids::{NodeName, ShardId},
    workflow::Blockage,
};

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
