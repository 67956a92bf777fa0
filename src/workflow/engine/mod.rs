//! Hosts workflows on the shards.
//!
//! One actor, the [`Director`], has all workflows of a shard, and that shard's partitions of the
//! task queues. So an activity's end, the commands that follow it, their jobs, and the claim of the
//! next worker are one log entry. It writes through the entities' ledger, and shares their
//! mail, alarms and request keys.

mod activities;
mod advance;
mod director;
mod ending;
mod formats;
mod mail;
mod orders;
mod records;
mod runs;
mod waiters;

use std::sync::Arc;

use dashmap::DashMap;
use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::oneshot;

use self::director::{Call, Director, Tick, Wake};
use super::{Registry, wire::KIND};
use crate::{
    actor::{Address, Async, Exit, Reason},
    entity::{Annex, Lodger, Unaccompanied},
    ids::ShardId,
    jobs::Hosting,
    remote::{CallTarget, Envelope, Remotes, Responder, ShardHost},
    shard::{Lease, Table},
};

/// The directors of the shards that this node leads.
pub(super) struct Directors {
    registry: Arc<Registry>,
    remotes: Remotes,
    hosting: Hosting,
    /// The last of each shard.
    open: DashMap<ShardId, (Arc<Lease>, Address<Async<Director>>)>,
}

/// Ends a director with its lease.
struct Tenure(Address<Async<Director>>);

impl Drop for Tenure {
    fn drop(&mut self) {
        self.0.kill();
    }
}

impl Directors {
    pub(super) fn new(registry: Arc<Registry>, remotes: Remotes, hosting: Hosting) -> Self {
        Self { registry, remotes, hosting, open: DashMap::with_shard_amount(16) }
    }
}

impl ShardHost for Directors {
    fn deliver(&self, to: CallTarget<'_>, envelope: &Envelope, mut responder: Responder) {
        let open = self.open.get(&to.shard).map(|open| open.clone());
        let Some((lease, director)) = open.filter(|(lease, _)| lease.term() == to.term) else {
            return responder.redirect();
        };
        responder.guard(lease);
        let call =
            Call { key: to.key.into(), envelope: envelope.clone(), responder: Some(responder) };
        if let Err((Unaccompanied(Some(mut call)), reason)) =
            director.deliver(Unaccompanied(Some(call)))
        {
            call.responder
                .take()
                .into_iter()
                .for_each(|responder| responder.refuse(reason.clone()));
        }
    }

    fn watch(&self, _: ShardId, _: &str) -> Option<BoxFuture<'static, Exit>> {
        None
    }
}

impl Lodger for Directors {
    fn table(&self) -> Table {
        Table::Jobs
    }

    fn open(&self, annex: Annex) -> BoxFuture<'static, ()> {
        let lease = Arc::new(annex.lease().clone());
        let (yard, mut news) = self.hosting.yard();
        let registry = self.registry.clone();
        let remotes = self.remotes.clone();
        let factory = move || {
            Async::new(Director::new(
                registry.clone(),
                remotes.clone(),
                annex.blank(),
                yard.blank(),
            ))
        };
        let label = format!("workflows/{}", lease.shard()).into();
        let director = self.remotes.actors().activate_as(label, factory, None, lease.clone());
        self.open.insert(lease.shard(), (lease, director.clone()));
        let tenure = Tenure(director);
        let tend = async move {
            loop {
                // A director whose mailbox stays full tends after each of those messages.
                let told = tenure.0.tell(Tick).await;
                if told.is_err_and(|error| *error.reason() == Reason::Stopped) {
                    return;
                }
                news.next().await;
            }
        };
        tend.boxed()
    }

    fn kind(&self) -> Option<&'static str> {
        Some(KIND)
    }

    fn wake(&self, shard: ShardId, key: Arc<str>, done: oneshot::Sender<()>) {
        if let Some(director) = self.open.get(&shard).map(|open| open.1.clone()) {
            let _ = director.deliver(Unaccompanied(Some(Wake(key, done))));
        }
    }
}
