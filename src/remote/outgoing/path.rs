//! Chooses the way to a target: on this node, over a link to its node, or through a replica that
//! relays to its shard's leader.

use super::key::StreamKey;
use crate::{
    actor::{LeaseInfo, Reason},
    ids::{NodeName, ShardId, Term},
    remote::{context::CallContext, wire::Via},
    transport::{Lane, Link},
};

pub(super) struct Path {
    /// `None` if the target is on this node.
    pub(super) link: Option<Link>,
    pub(super) via: Via,
}

/// The node that serves `shard`, if this one reaches it. A relay does not count, since a dead
/// leader's claim names some too.
pub(in crate::remote) fn reachable_leader(
    context: &CallContext,
    shard: ShardId,
) -> Option<NodeName> {
    let leader = context.locator.locate(shard).filter(|it| it.serving)?;
    Path::to(context, &leader.node, Via::Leader(leader.term))?.destination(context)
}

impl Path {
    /// `ended_term` is the latest term that is known to serve no more.
    pub(super) fn choose(
        context: &CallContext,
        key: &StreamKey,
        lease_info: Option<LeaseInfo>,
        ended_term: Option<Term>,
    ) -> Result<Self, Reason> {
        if let Some(term) = key.from_within.filter(|term| Some(*term) > ended_term)
            && lease_info.is_some_and(|lease_info| lease_info.is_moving)
        {
            return Ok(Self { link: None, via: Via::Within(term) });
        }
        if let Some(node) = key.target.place.node() {
            return Self::to(context, node, Via::Node).ok_or(Reason::Unreachable);
        }
        let leader = context.leader_of(&key.target.place);
        let leader =
            leader.filter(|it| it.serving && Some(it.term) > ended_term).ok_or(Reason::NoLeader)?;
        let mut relays = leader.relays.iter().filter(|_| key.may_relay);
        let by_relay =
            |node| Self::to(context, node, Via::Relay).filter(|path| path.link.is_some());
        let via = if key.from_within == Some(leader.term) { Via::Within } else { Via::Leader };
        Self::to(context, &leader.node, via(leader.term))
            .or_else(|| relays.find_map(by_relay))
            .ok_or(Reason::NoLeader)
    }

    /// Where it ends. `None` if it leads to a relay.
    pub(super) fn destination(&self, context: &CallContext) -> Option<NodeName> {
        let node = self.link.as_ref().map_or(context.transport.identity(), Link::peer);
        (self.via != Via::Relay).then(|| node.name.clone())
    }

    fn to(context: &CallContext, node: &NodeName, via: Via) -> Option<Self> {
        let transport = &context.transport;
        if *node == transport.identity().name {
            return Some(Self { link: None, via });
        }
        Some(Self { link: Some(transport.link(node, Lane::Calls)?), via })
            .filter(|path| !path.is_silent())
    }

    pub(super) fn is_closed(&self) -> bool {
        self.link.as_ref().is_some_and(|link| !link.is_open())
    }

    /// A call sent into silence would most likely end with its outcome unknown; held back, it can
    /// still follow the shard.
    pub(super) fn is_silent(&self) -> bool {
        self.link.as_ref().is_some_and(Link::is_suspect)
    }

    /// Whether the shard is served in a later term than this path leads to.
    pub(super) fn is_superseded(&self, context: &CallContext, key: &StreamKey) -> bool {
        let leader = || context.leader_of(&key.target.place);
        self.via.term().is_some_and(|term| leader().is_some_and(|it| it.term > term))
    }
}
