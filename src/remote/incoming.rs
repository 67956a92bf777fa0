//! Delivers the calls that arrive, from a peer or from this node itself.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    CallTarget, Envelope, Priority, Remotes, Responder,
    admission::{Lateness, Queued},
    batch::{CallBatch, ReceivedCall, ReceivingNode, read_calls},
    epochs::EpochStamp,
    outgoing::{LocalBatch, OutgoingCall, ReplySink, StreamKey},
    remotes::{LocalTarget, RemotesState},
    wire::{BatchHeader, CallAnswer, CallId, Frame, ReplyAddress, Via, WireAnswer, WireTarget},
};
use crate::{
    actor::{Failure, Reason},
    codec::{self, frame},
    trace,
    transport::{Link, LinkService, Receiver},
};

/// Answers that are handed to their stream under one hold of its lock.
const ANSWERS_AT_ONCE: usize = 16;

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
            Frame::Calls(header, target) => {
                self.accept(header, target, read_calls(&payload, rest)?, Some(link.clone()));
            }
            Frame::Answers(origin) => {
                // Read before the stream is locked, since its senders wait meanwhile.
                let mut answers = Vec::with_capacity(ANSWERS_AT_ONCE.min(rest.len() / 2));
                while let Some(next) = next_answer(&mut rest) {
                    let (call, answer) = next?;
                    answers.push((call, answer.map(|body| payload.slice_ref(body.0))));
                    if answers.len() == ANSWERS_AT_ONCE || rest.is_empty() {
                        self.0.outgoing.answered(origin, answers.drain(..));
                    }
                }
            }
            Frame::Watch(id, target) => self.serve_watch(link, id, &target),
            Frame::Unwatch(id) => self.0.watches.unwatch(link, id),
            Frame::Ended(id, exit) => self.0.watches.ended(id, exit),
        }
        Ok(())
    }

    fn opened(&self, _: &Link) {
        self.0.outgoing.wake();
    }

    fn closed(&self, link: &Link) {
        self.0.outgoing.wake();
        self.0.watches.closed(link);
    }
}

fn next_answer<'a>(rest: &mut &'a [u8]) -> Option<Result<WireAnswer<'a>, codec::Error>> {
    (!rest.is_empty()).then(|| frame::decode_next(rest))
}

impl ReceivingNode for RemotesState {
    fn answer_own(&self, origin: ReplyAddress, call: u64, answer: CallAnswer) {
        self.outgoing.answered(origin, [(call, answer)]);
    }

    fn lateness(&self) -> &Lateness {
        &self.context.lateness
    }
}

impl Remotes {
    /// Queues a call in its stream. One to this node may be delivered before this returns.
    #[inline]
    pub(super) fn send(
        &self,
        key: &StreamKey,
        call: OutgoingCall,
    ) -> Result<CallId, Box<OutgoingCall>> {
        self.0.outgoing.push(&|batch| self.accept_own(batch), key, call)
    }

    /// Takes calls from peers, and moves this node's own along.
    pub(crate) async fn run(&self) -> Infallible {
        self.0.context.transport.serve(LinkService::Calls, Arc::new(self.clone()));
        self.0.outgoing.run(&|batch| self.accept_own(batch)).await
    }

    fn accept_own(&self, LocalBatch { target, header, calls }: LocalBatch) {
        self.accept(header, target.to_wire(), calls, None);
    }

    pub(super) fn accept(
        &self,
        header: BatchHeader,
        target: WireTarget<'_>,
        calls: Vec<ReceivedCall>,
        link: Option<Link>,
    ) {
        let BatchHeader { origin, via, stamp } = header;
        let queued = calls.iter().any(|call| call.deadline.is_some()).then(|| Queued {
            since: Instant::now(),
            kind: xxh3_64(target.kind.as_bytes()),
            stream: stamp.stream,
        });
        let batch = Arc::new(CallBatch { node: self.0.clone(), link, origin, calls, queued });
        if via == Via::Relay {
            return self.relay(&batch, target, stamp);
        }
        let found = self.resolve(target);
        for (index, ReceivedCall { envelope, first_stamp, .. }) in batch.calls.iter().enumerate() {
            let responder = Responder::new(&batch, index);
            // A call with a request key is not given up, but sent again in its order.
            let admits = |stamp| self.0.context.epochs.admits(stamp);
            if envelope.request.is_none() && !(first_stamp.is_none_or(admits) && admits(stamp)) {
                responder.fail(Failure::NotDelivered(Reason::Timeout));
            } else {
                trace::as_sender(envelope.trace.as_ref(), || {
                    deliver(&found, via, envelope, responder)
                });
            }
        }
    }

    fn relay(&self, batch: &Arc<CallBatch>, target: WireTarget<'_>, stamp: EpochStamp) {
        let key = StreamKey::new(&self.0.context, target.to_target(self.node())).relayed();
        // The calls of a batch are of one stream.
        let priority = batch.calls.first().map_or(Priority::New, |call| call.envelope.priority());
        let key = key.ranked(priority);
        let now = Instant::now();
        for (index, ReceivedCall { envelope, deadline, .. }) in batch.calls.iter().enumerate() {
            // Giving up first lets the caller hear "not delivered" instead of nothing.
            let deadline = deadline.map(|at| at - at.saturating_duration_since(now) / 16);
            let sink = ReplySink::Relay(Responder::new(batch, index));
            let mut call = OutgoingCall::new(envelope.clone(), deadline, sink, None);
            call.first_stamp = Some(stamp);
            if let Err(call) = self.send(&key, call)
                && let ReplySink::Relay(responder) = call.sink
            {
                responder.refuse(Reason::MailboxFull);
            }
        }
    }
}

fn deliver(
    target: &Result<LocalTarget<'_>, Reason>,
    via: Via,
    envelope: &Envelope,
    responder: Responder,
) {
    match (target, via) {
        (
            &Ok(LocalTarget::Sharded(ref host, shard, key)),
            Via::Leader(term) | Via::Within(term),
        ) => {
            let from_within = via == Via::Within(term);
            host.deliver(CallTarget { shard, term, key, from_within }, envelope, responder);
        }
        (Ok(LocalTarget::Sharded(..)), _) => responder.refuse(Reason::NoLeader),
        (Ok(LocalTarget::Actor(endpoint)), _) => {
            if let Err((responder, reason)) = endpoint.deliver(envelope, responder) {
                responder.refuse(reason);
            }
        }
        (Err(reason), _) => responder.refuse(reason.clone()),
    }
}
