//! Calls that arrive, from a peer or from this node's own outbox.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::{
    Endpoint, Letter, Remotes, Ticket,
    outbox::{Key, Outgoing, Sink},
    wire::{Aim, Attempt, Frame, Spot, Via, Written},
};
use crate::{
    actor::{Exit, Failure, Reason},
    codec::{self, frame},
    ids::{ShardId, Term},
    placement, trace,
    transport::{Link, Receiver},
};

/// A sharded actor, and the term in which its caller expects this node to serve it.
#[derive(Clone, Copy)]
pub(crate) struct Addressee<'a> {
    pub(crate) shard: ShardId,
    pub(crate) term: Term,
    pub(crate) key: &'a str,
    /// The caller is an actor of the same shard.
    pub(crate) from_within: bool,
}

/// Keeps the sharded actors of one kind.
pub(crate) trait Host: Send + Sync + 'static {
    /// Redirects the ticket unless this node serves the shard in that term.
    fn deliver(&self, to: Addressee<'_>, letter: &Letter, ticket: Ticket);

    /// The end of the present activation, if there is one.
    fn watch(&self, shard: ShardId, key: &str) -> Option<BoxFuture<'static, Exit>>;
}

/// What a target is on this node.
pub(super) enum Resolved<'a> {
    Actor(Arc<dyn Endpoint>),
    Sharded(Arc<dyn Host>, ShardId, &'a str),
}

impl Receiver for Remotes {
    fn message(&self, link: &Link, payload: Bytes) -> Result<(), codec::Error> {
        #[cfg(test)]
        codec::fuzz::observe::<Frame<'static>>("bincode", &payload, |bytes| {
            frame::decode_borrowed::<Frame<'_>>(bytes).is_ok()
        });
        match frame::decode_borrowed(&payload)? {
            Frame::Call(attempt, aim, Written { name, body, request, trace }) => {
                let letter =
                    Letter { name: name.into(), body: payload.slice_ref(body.0), request, trace };
                self.accept(attempt, aim, letter, Some(link.clone()));
            }
            Frame::Answer(id, answer) => {
                self.0.outbox.answered(self, id, answer.map(|body| payload.slice_ref(body.0)));
            }
            Frame::Watch(id, target) => self.watch_for(link, id, &target),
            Frame::Unwatch(id) => self.0.watches.unwatch(link, id),
            Frame::Ended(id, exit) => self.0.watches.ended(id, exit),
        }
        Ok(())
    }

    fn opened(&self, _: &Link) {
        self.0.outbox.wake();
    }

    fn closed(&self, link: &Link) {
        self.0.outbox.wake();
        self.0.watches.closed(link);
    }
}

impl Remotes {
    pub(super) fn accept(
        &self,
        attempt: Attempt,
        aim: Aim<'_>,
        letter: Letter,
        link: Option<Link>,
    ) {
        let Attempt { id, via, budget, stamp, first_stamp } = attempt;
        let after = |budget| Instant::now().checked_add(budget).unwrap_or_else(Instant::now);
        let ticket = Ticket::new(self.clone(), link, id, budget.map(after));
        if via == Via::Relay {
            // Giving up first lets the caller hear "not delivered" instead of nothing.
            let deadline = budget.map(|budget| after(budget - budget / 16));
            let mut call = Outgoing::new(letter, deadline, Sink::Relay(ticket), None);
            call.first_stamp = Some(stamp);
            let key = Key::new(self, aim.to_target(self.node())).relayed();
            if let Err(full) = self.0.outbox.push(self, &key, call)
                && let Sink::Relay(ticket) = full.call.sink
            {
                ticket.refuse(Reason::MailboxFull);
            }
            return;
        }
        // A call with a request key is not given up, but sent again in its order.
        let mut stamps = first_stamp.into_iter().chain([stamp]);
        if letter.request.is_none() && !stamps.all(|stamp| self.0.epochs.admits(stamp)) {
            return ticket.fail(Failure::NotDelivered(Reason::Timeout));
        }
        trace::as_sender(letter.trace.as_ref(), || self.deliver(aim, via, &letter, ticket));
    }

    fn deliver(&self, aim: Aim<'_>, via: Via, letter: &Letter, ticket: Ticket) {
        match (self.resolve(aim), via) {
            (Ok(Resolved::Sharded(host, shard, key)), Via::Leader(term) | Via::Within(term)) => {
                let from_within = via == Via::Within(term);
                host.deliver(Addressee { shard, term, key, from_within }, letter, ticket);
            }
            (Ok(Resolved::Sharded(..)), _) => ticket.refuse(Reason::NoLeader),
            (Ok(Resolved::Actor(endpoint)), _) => {
                if let Err((ticket, reason)) = endpoint.deliver(letter, ticket) {
                    ticket.refuse(reason);
                }
            }
            (Err(reason), _) => ticket.refuse(reason),
        }
    }

    pub(super) fn resolve<'a>(&self, aim: Aim<'a>) -> Result<Resolved<'a>, Reason> {
        let me = self.0.transport.identity();
        let unknown =
            || Reason::Unknown(format!("node {} has no {}", me.name, aim.to_target(&me.name)));
        let (key, shard) = match aim.spot {
            Spot::Exported(generation, id) => {
                let exported = self.0.exports.get(id).filter(|_| generation == me.generation);
                return exported.map(Resolved::Actor).ok_or(Reason::Stopped);
            }
            Spot::Named(name) => {
                let kind = self.0.kinds.iter().find(|kind| *kind.name == *aim.kind);
                let found = kind.and_then(|kind| (kind.find)(&self.0.actors, name));
                return found.map(Resolved::Actor).ok_or_else(unknown);
            }
            Spot::Keyed(key) => {
                (key, self.shard_count().map(|count| placement::shard_of(key.as_bytes(), count)))
            }
            Spot::Shard(shard) => ("", Some(shard)),
        };
        let host = self.0.hosts.read().get(aim.kind).cloned().ok_or_else(unknown)?;
        Ok(Resolved::Sharded(host, shard.ok_or(Reason::NoLeader)?, key))
    }
}
