//! Finds the first answer to a request that comes again.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;

use super::{
    ledger::{Ledger, read},
    records::{Answered, Class, EntityId},
};
use crate::{
    actor::Failure,
    codec::cbor::Record,
    remote::{Letter, RequestKey},
    shard::{Table, Writes},
};

pub(super) struct Request {
    pub(super) class: Class,
    /// Unique in the shard. A caller's key holds for one entity.
    key: Bytes,
    pub(super) fingerprint: u64,
}

impl Request {
    pub(super) fn of(letter: &Letter, id: &EntityId) -> Option<Self> {
        Some(match letter.request.as_ref()? {
            RequestKey::Internal { caller, number, .. } => {
                let key = [*caller, *number].map(u64::to_be_bytes).concat().into();
                Self { class: Class::Internal, key, fingerprint: 0 }
            }
            RequestKey::Caller(key) => {
                let name = xxhash_rust::xxh3::xxh3_64(letter.name.as_bytes());
                let fingerprint = xxhash_rust::xxh3::xxh3_64_with_seed(&letter.body, name);
                Self { class: Class::Caller, key: id.key(key.as_bytes()).into(), fingerprint }
            }
        })
    }

    fn generation(&self, ledger: &Ledger) -> u64 {
        ledger.clock.lock().generations[self.class as usize].number
    }

    pub(super) fn write(&self, answered: &Answered, ledger: &Ledger, writes: &mut Writes) {
        writes.put(
            Table::Requests,
            &self.class.key(self.generation(ledger), &self.key),
            answered.to_record(),
        );
    }
}

/// One entity's requests that have been submitted, and may not show in the store yet.
#[derive(Default)]
pub(super) struct Recent {
    answers: HashMap<Bytes, Answered>,
    /// With the number of each one's submission.
    order: VecDeque<(u64, Bytes)>,
}

impl Recent {
    pub(super) fn find(
        &mut self,
        request: &Request,
        ledger: &Ledger,
    ) -> Result<Option<Answered>, Failure> {
        let visible = ledger.visible();
        while let Some((_, key)) = self.order.pop_front_if(|(number, _)| *number <= visible) {
            self.answers.remove(&key);
        }
        if let Some(answered) = self.answers.get(&request.key) {
            return Ok(Some(answered.clone()));
        }
        let (generation, stored) = (request.generation(ledger), ledger.lease.state());
        let mut generations = (generation.saturating_sub(1)..=generation).rev();
        generations
            .find_map(|it| {
                read(&stored, Table::Requests, &request.class.key(it, &request.key)).transpose()
            })
            .transpose()
    }

    pub(super) fn remember(&mut self, submission: u64, request: Request, answered: Answered) {
        self.order.push_back((submission, request.key.clone()));
        self.answers.insert(request.key, answered);
    }
}
