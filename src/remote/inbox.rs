//! Calls that arrive, from a peer or from this node's own outbox.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::{
    Endpoint, Envelope, Remotes, Responder,
    bundle::{Arrived, Bundle, read_calls},
    epochs::Stamp,
    outbox::{Key, Outgoing, Sink},
    wire::{Aim, Answered, Frame, Head, Spot, Via},
};
use crate::{
    actor::{Exit, Failure, Reason},
    codec::{self, frame},
    ids::{ShardId, Term},
    placement, trace,
    transport::{Link, Receiver},
};

/// Answers that are handed to their stream under one hold of its lock.
const ANSWERS_AT_ONCE: usize = 16;

/// A sharded actor, and the term in which its caller expects this node to serve it.
#[derive(Clone, Copy)]
pub(crate) struct CallTarget<'a> {
    pub(crate) shard: ShardId,
    pub(crate) term: Term,
    pub(crate) key: &'a str,
    /// The caller is an actor of the same shard.
    pub(crate) from_within: bool,
}

/// Keeps the sharded actors of one kind.
pub(crate) trait ShardHost: Send + Sync + 'static {
    /// Redirects the responder unless this node serves the shard in that term.
    fn deliver(&self, to: CallTarget<'_>, envelope: &Envelope, responder: Responder);

    /// The end of the present activation, if there is one.
    fn watch(&self, _shard: ShardId, _key: &str) -> Option<BoxFuture<'static, Exit>> {
        None
    }
}

/// What a target is on this node.
pub(super) enum Resolved<'a> {
    Actor(Arc<dyn Endpoint>),
    Sharded(Arc<dyn ShardHost>, ShardId, &'a str),
}

impl Receiver for Remotes {
    fn message(&self, link: &Link, payload: Bytes) -> Result<(), codec::Error> {
        #[cfg(test)]
        codec::fuzz::observe::<Frame<'static>>("bincode", &payload, |bytes| {
            let payload = Bytes::copy_from_slice(bytes);
            let mut rest = &payload[..];
            frame::decode_next(&mut rest).is_ok_and(|frame| match frame {
                Frame::Calls(..) => read_calls(&payload, rest).is_ok(),
                Frame::Answers(_) => {
                    std::iter::from_fn(|| next_answer(&mut rest)).all(|it| it.is_ok())
                }
                _ => rest.is_empty(),
            })
        });
        let mut rest = &payload[..];
        let frame = frame::decode_next(&mut rest)?;
        if !matches!(frame, Frame::Calls(..) | Frame::Answers(_)) {
            frame::expect_end(rest)?;
        }
        match frame {
            Frame::Calls(head, aim) => {
                self.accept(head, aim, read_calls(&payload, rest)?, Some(link.clone()));
            }
            Frame::Answers(origin) => {
                // Read before the stream is locked, since its senders wait meanwhile.
                let mut answers = Vec::with_capacity(ANSWERS_AT_ONCE.min(rest.len() / 2));
                while let Some(next) = next_answer(&mut rest) {
                    let (call, answer) = next?;
                    answers.push((call, answer.map(|body| payload.slice_ref(body.0))));
                    if answers.len() == ANSWERS_AT_ONCE || rest.is_empty() {
                        self.0.outbox.answered(self, origin, answers.drain(..));
                    }
                }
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

fn next_answer<'a>(rest: &mut &'a [u8]) -> Option<Result<Answered<'a>, codec::Error>> {
    (!rest.is_empty()).then(|| frame::decode_next(rest))
}

impl Remotes {
    pub(super) fn accept(&self, head: Head, aim: Aim<'_>, calls: Vec<Arrived>, link: Option<Link>) {
        let Head { origin, via, stamp } = head;
        let bundle = Arc::new(Bundle { remotes: self.clone(), link, origin, calls });
        if via == Via::Relay {
            return self.relay(&bundle, aim, stamp);
        }
        let target = self.resolve(aim);
        for (index, Arrived { envelope, first_stamp, .. }) in bundle.calls.iter().enumerate() {
            let responder = Responder::new(&bundle, index);
            // A call with a request key is not given up, but sent again in its order.
            let admits = |stamp| self.0.epochs.admits(stamp);
            if envelope.request.is_none() && !(first_stamp.is_none_or(admits) && admits(stamp)) {
                responder.fail(Failure::NotDelivered(Reason::Timeout));
            } else {
                trace::as_sender(envelope.trace.as_ref(), || {
                    deliver(&target, via, envelope, responder)
                });
            }
        }
    }

    fn relay(&self, bundle: &Arc<Bundle>, aim: Aim<'_>, stamp: Stamp) {
        let key = Key::new(self, aim.to_target(self.node())).relayed();
        let now = Instant::now();
        for (index, Arrived { envelope, deadline, .. }) in bundle.calls.iter().enumerate() {
            // Giving up first lets the caller hear "not delivered" instead of nothing.
            let deadline = deadline.map(|at| at - at.saturating_duration_since(now) / 16);
            let sink = Sink::Relay(Responder::new(bundle, index));
            let mut call = Outgoing::new(envelope.clone(), deadline, sink, None);
            call.first_stamp = Some(stamp);
            if let Err(full) = self.0.outbox.push(self, &key, call)
                && let Sink::Relay(responder) = full.call.sink
            {
                responder.refuse(Reason::MailboxFull);
            }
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

fn deliver(
    target: &Result<Resolved<'_>, Reason>,
    via: Via,
    envelope: &Envelope,
    responder: Responder,
) {
    match (target, via) {
        (&Ok(Resolved::Sharded(ref host, shard, key)), Via::Leader(term) | Via::Within(term)) => {
            let from_within = via == Via::Within(term);
            host.deliver(CallTarget { shard, term, key, from_within }, envelope, responder);
        }
        (Ok(Resolved::Sharded(..)), _) => responder.refuse(Reason::NoLeader),
        (Ok(Resolved::Actor(endpoint)), _) => {
            if let Err((responder, reason)) = endpoint.deliver(envelope, responder) {
                responder.refuse(reason);
            }
        }
        (Err(reason), _) => responder.refuse(reason.clone()),
    }
}
