//! Calls to one target that arrive together, and share what would otherwise be made for each.

use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    Envelope,
    admission::{Lateness, Queued},
    epochs::EpochStamp,
    scope::SerdeScope,
    wire::{BATCH_CALLS_MAX, CallAnswer, Frame, ReplyAddress, WireCall},
};
use crate::{
    codec::{
        self,
        frame::{self, Raw},
    },
    transport::{JOINED_BYTES_MAX, Link, LinkService},
};

/// The longest reply that shares a message with others. The rest is for the numbers around it.
const JOINED_REPLY_BYTES_MAX: usize = JOINED_BYTES_MAX - 64;

/// The node on which a batch has arrived.
pub(super) trait ReceivingNode: SerdeScope {
    /// Takes the answer to a call that this node made to itself.
    fn answer_own(&self, origin: ReplyAddress, call: u64, answer: CallAnswer);

    fn lateness(&self) -> &Lateness;
}

pub(super) struct CallBatch {
    pub(super) node: Arc<dyn ReceivingNode>,
    /// `None` for calls from this node.
    pub(super) link: Option<Link>,
    pub(super) origin: ReplyAddress,
    pub(super) calls: Vec<ReceivedCall>,
    /// `None` if they are all tells.
    pub(super) queued: Option<Queued>,
}

pub(super) struct ReceivedCall {
    pub(super) number: u64,
    pub(super) envelope: Envelope,
    /// `None` for a tell.
    pub(super) deadline: Option<Instant>,
    /// For a call that has been relayed, its caller's.
    pub(super) first_stamp: Option<EpochStamp>,
}

/// The calls in `rest`, which is the end of `payload`.
pub(super) fn read_calls(
    payload: &Bytes,
    mut rest: &[u8],
) -> Result<Vec<ReceivedCall>, codec::Error> {
    let mut calls = Vec::<ReceivedCall>::new();
    let mut now = None;
    while !rest.is_empty() {
        let before = rest.len();
        let WireCall { call, name, body, budget, request, trace, first_stamp } =
            frame::decode_next(&mut rest)?;
        if calls.len() == BATCH_CALLS_MAX {
            return Err(codec::Error::new(format!("over {BATCH_CALLS_MAX} calls in a message")));
        }
        if calls.is_empty() {
            // Guesses their number: as a rule they are as long as the first, less its name.
            let each = before - rest.len() - name.map_or(0, str::len);
            calls.reserve_exact(BATCH_CALLS_MAX.min(1 + rest.len().div_ceil(each - 1)));
        }
        let name = name.map(Into::into).or_else(|| calls.last().map(|it| it.envelope.name.clone()));
        let name = name.ok_or_else(|| codec::Error::new("the first call has no name"))?;
        let deadline = budget.map(|budget| {
            let now = *now.get_or_insert_with(Instant::now);
            now.checked_add(budget).unwrap_or(now)
        });
        let envelope = Envelope { name, body: payload.slice_ref(body.0), request, trace };
        calls.push(ReceivedCall { number: call, envelope, deadline, first_stamp });
    }
    Ok(calls)
}

impl CallBatch {
    pub(super) fn answer(&self, call: u64, answer: CallAnswer) {
        let ReplyAddress { stream, path } = self.origin;
        let Some(link) = &self.link else {
            return self.node.answer_own(self.origin, call, answer);
        };
        let is_small = match &answer {
            CallAnswer::Reply(body) => body.len() <= JOINED_REPLY_BYTES_MAX,
            CallAnswer::Failed(_) => false,
            CallAnswer::Taken | CallAnswer::Redirect | CallAnswer::AskAgain => true,
        };
        let answered = (call, answer.map(|body| Raw(body)));
        let write = |bytes: &mut Vec<u8>, is_first: bool| {
            if is_first {
                frame::append(bytes, &Frame::Answers(self.origin));
            }
            frame::append(bytes, &answered);
        };
        if !(is_small && link.answer_jointly(LinkService::Calls, stream, path, write)) {
            link.answer(LinkService::Calls, stream, frame::build(|bytes| write(bytes, true)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(
        names: impl IntoIterator<Item = Option<&'static str>>,
    ) -> Result<Vec<ReceivedCall>, codec::Error> {
        let payload = frame::build(|bytes| {
            for (name, call) in names.into_iter().zip(0..) {
                let body = Raw(&[]);
                frame::append(
                    bytes,
                    &WireCall {
                        call,
                        name,
                        body,
                        budget: None,
                        request: None,
                        trace: None,
                        first_stamp: None,
                    },
                );
            }
        });
        read_calls(&payload, &payload)
    }

    #[test]
    fn a_call_without_a_name_has_that_of_the_one_before() {
        let calls = read([Some("a"), None, Some("b"), None]).unwrap();
        assert!(calls.iter().map(|call| &*call.envelope.name).eq(["a", "a", "b", "b"]));
        assert!(read([None]).err().unwrap().to_string().contains("has no name"));
    }

    #[test]
    fn a_message_with_too_many_calls_is_refused() {
        assert_eq!(read([Some("a"); BATCH_CALLS_MAX]).unwrap().len(), BATCH_CALLS_MAX);
        let error = read([Some("a"); BATCH_CALLS_MAX + 1]).err().unwrap();
        assert!(error.to_string().contains("over 64 calls"), "{error}");
    }
}
