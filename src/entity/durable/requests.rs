//! Finds the first answer to a request that comes again.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::atomic::Ordering::SeqCst,
};

use bytes::Bytes;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    Entity,
    definition::Rules,
    ledger::{Ledger, read, unreadable},
    records::{Answered, Class, EntityId},
};
use crate::{
    actor::Failure,
    codec::{cbor::Record, value},
    remote::{Envelope, RequestKey, Responder},
    shard::{Table, Writes, after},
};

pub(super) struct Request {
    pub(super) class: Class,
    key: Bytes,
    pub(super) fingerprint: u64,
    attempt: Attempt,
}

/// What is known of other attempts under a request's key.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Attempt {
    /// It came straight to the term that it was sent to. So only a repeat can have been handled
    /// before it, and only in that term.
    First,
    Repeat,
    Unknown,
}

/// An internal key is the calling node, a hash of the entity, and from here on the number.
const NUMBER_AT: usize = 16;

impl Request {
    /// Under the key that the calling node made up.
    pub(super) fn internal(
        RequestKey { caller, number, is_repeat, .. }: &RequestKey,
        id: &EntityId,
    ) -> Self {
        let entity = xxh3_64_with_seed(id.key.as_bytes(), xxh3_64(id.kind.as_bytes()));
        let key = [*caller, entity, *number].map(u64::to_be_bytes).concat().into();
        let attempt = if *is_repeat { Attempt::Repeat } else { Attempt::Unknown };
        Self { class: Class::Internal, key, fingerprint: 0, attempt }
    }

    /// For an internal key, whose call has come by `responder`.
    pub(super) fn brought_by(self, responder: &Responder) -> Self {
        let is_first = self.attempt == Attempt::Unknown && !responder.is_relayed();
        if is_first { Self { attempt: Attempt::First, ..self } } else { self }
    }

    /// Under the caller's idempotency key, which holds for one entity.
    pub(super) fn keyed(envelope: &Envelope, id: &EntityId) -> Option<Self> {
        let key = id.key(envelope.request.as_ref()?.key.as_ref()?.as_bytes()).into();
        let fingerprint = fingerprint(&envelope.name, &envelope.body);
        Some(Self { class: Class::Caller, key, fingerprint, attempt: Attempt::Unknown })
    }

    /// The generations that may have it, the present one first.
    fn generations(&self, ledger: &Ledger) -> impl Iterator<Item = u64> + use<> {
        let present = ledger.clock.lock().generations[self.class as usize].number;
        (present.saturating_sub(1)..=present).rev()
    }

    pub(super) fn write(&self, reply: &Bytes, ledger: &Ledger, writes: &mut Writes) {
        let generation = ledger.clock.lock().generations[self.class as usize].number;
        if self.attempt == Attempt::Repeat {
            ledger.repeats_before.fetch_max(generation + 1, SeqCst);
        }
        let answered = Answered { fingerprint: self.fingerprint, reply: reply.clone() };
        writes.put(Table::Requests, &self.class.key(generation, &self.key), answered.to_record());
    }
}

/// The same for equal commands.
fn fingerprint(name: &str, body: &[u8]) -> u64 {
    let content = value::fingerprint(body).map(u64::to_be_bytes);
    xxh3_64_with_seed(content.as_ref().map_or(body, |it| it), xxh3_64(name.as_bytes()))
}

impl Answered {
    /// Whether format 1 recorded it for this command, which it encoded differently.
    pub(super) fn is_for_compact<A: Entity>(
        &self,
        envelope: &Envelope,
        rules: &Rules<A>,
        ledger: &Ledger,
    ) -> bool {
        let command = rules.commands.iter().find(|(name, ..)| **name == *envelope.name);
        let compact = || Ok(command.and_then(|(.., to_compact)| to_compact(&envelope.body)));
        let compact = ledger.remotes.scope(compact).ok().flatten();
        compact.is_some_and(|body| fingerprint(&envelope.name, &body) == self.fingerprint)
    }
}

/// One entity's requests that have been submitted, and may not show in the store yet.
#[derive(Default)]
pub(super) struct Recent {
    answers: BTreeMap<Bytes, Answered>,
    /// With the number of each one's submission.
    order: VecDeque<(u64, Bytes)>,
}

impl Recent {
    pub(super) fn find(
        &mut self,
        request: &Request,
        ledger: &Ledger,
    ) -> Result<Option<Answered>, Failure> {
        #[cfg(test)]
        if crate::env::sabotage::is_off(crate::env::sabotage::Guard::Deduplication) {
            return Ok(None);
        }
        let visible = ledger.visible();
        while let Some((_, key)) = self.order.pop_front_if(|(number, _)| *number <= visible) {
            self.answers.remove(&key);
        }
        if let Some(answered) = self.answers.get(&request.key) {
            return Ok(Some(answered.clone()));
        }
        let repeats_before = ledger.repeats_before.load(SeqCst);
        request
            .generations(ledger)
            .filter(|it| request.attempt != Attempt::First || *it < repeats_before)
            .find_map(|it| {
                let stored = ledger.lease.state();
                read(&stored, Table::Requests, &request.class.key(it, &request.key)).transpose()
            })
            .transpose()
    }

    /// Whether the same node has had a later request to this entity recorded.
    pub(super) fn is_overtaken(
        &self,
        internal: &Request,
        ledger: &Ledger,
    ) -> Result<bool, Failure> {
        let from = Bytes::from(after(&internal.key));
        let to = Bytes::from([&internal.key[..NUMBER_AT], &[u8::MAX; 9]].concat());
        let generations = internal.generations(ledger);
        let stored = ledger.lease.state();
        for generation in generations {
            let [from, to] = [&from, &to].map(|key| Class::Internal.key(generation, key));
            if !stored.range(Table::Requests, &from, &to, 0).map_err(unreadable)?.is_empty() {
                return Ok(true);
            }
        }
        Ok(self.answers.range(from..to).next().is_some())
    }

    pub(super) fn remember(&mut self, submission: u64, request: Request, reply: Bytes) {
        self.order.push_back((submission, request.key.clone()));
        self.answers.insert(request.key, Answered { fingerprint: request.fingerprint, reply });
    }
}
