//! The actor that takes one shard's operations on the node that leads it.

use std::{sync::Arc, time::Duration};

use actix::{Actor, Context, Handler, Message, MessageResult};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Copies, Entry, Version, copies::Cell, table::weight};
use crate::{entity::Sharded, remote::Protocol};

#[derive(Serialize, Deserialize)]
pub(super) enum Operation {
    Get(Arc<str>),
    Delete(Arc<str>),
    Set(Arc<str>, Bytes, Option<Duration>, Condition),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Condition {
    Always,
    /// `None`: only if the key has no value.
    Version(Option<Version>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Outcome {
    Found(Option<Entry>),
    Deleted(bool),
    Written(Version),
    Conflict(Option<Entry>),
    TooLarge {
        limit: usize,
    },
    /// The lead left between the mailbox and the handler. Nothing was done.
    Moved,
}

impl Message for Operation {
    type Result = Outcome;
}

/// The table lives outside the actor, so that replication goes on while its scheduler is blocked.
pub(crate) struct CacheActor {
    copies: Arc<Copies>,
    cell: Arc<Cell>,
}

impl CacheActor {
    pub(crate) fn sharded(copies: Arc<Copies>) -> Sharded<Self> {
        let protocol = Protocol::new("greenroom.cache").message::<Operation>("op");
        Sharded::new(protocol, move |it| Self {
            cell: copies.cell(it.shard()),
            copies: copies.clone(),
        })
        .passivate_after(None)
        .built_in()
    }
}

impl Actor for CacheActor {
    type Context = Context<Self>;
}

impl Handler<Operation> for CacheActor {
    type Result = MessageResult<Operation>;

    fn handle(&mut self, operation: Operation, _: &mut Context<Self>) -> Self::Result {
        let (mut copy, now, budget) = (self.cell.copy.lock(), Instant::now(), self.copies.budget());
        if copy.lead.as_ref().is_none_or(|lead| lead.sealed) {
            return MessageResult(Outcome::Moved);
        }
        let outcome = match operation {
            Operation::Get(key) => return MessageResult(Outcome::Found(copy.table.get(&key, now))),
            Operation::Delete(key) => {
                let existed = copy.table.get(&key, now).is_some();
                copy.write(key, None, budget, now);
                Outcome::Deleted(existed)
            }
            Operation::Set(key, value, ..) if weight(&key, &value) > budget => {
                Outcome::TooLarge { limit: budget.saturating_sub(weight(&key, &[])) }
            }
            Operation::Set(key, value, ttl, condition) => {
                match (condition, copy.table.get(&key, now)) {
                    (Condition::Version(expected), current)
                        if current.as_ref().map(|it| it.version) != expected =>
                    {
                        Outcome::Conflict(current)
                    }
                    _ => copy
                        .write(key, Some((value, ttl)), budget, now)
                        .map_or(Outcome::Moved, Outcome::Written),
                }
            }
        };
        copy.trim_backlog();
        drop(copy);
        self.cell.written.send_replace(());
        MessageResult(outcome)
    }
}
