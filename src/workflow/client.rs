//! An application's handle to all its workflows.

use std::{fmt, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use serde::Serialize;
use tokio::time::timeout;

use super::{
    ActivityError, Error, Filter, Page, Service, Token, activity,
    limits::key_of,
    payload::Payload,
    target::Target,
    wire::{Door, Order, Reply, Verdict},
};
use crate::{
    actor::{Failure, Reason},
    ids::ShardId,
    jobs, placement,
    remote::Place,
    shard::Format,
};

/// All workflows of the cluster. Clones are cheap.
#[derive(Clone)]
pub struct Workflows(pub(super) Arc<Service>);

pub(super) fn unexpected() -> Error {
    Error::call(Failure::OutcomeUnknown(Reason::Encoding("the reply is to another call".into())))
}

impl Workflows {
    /// Up to `limit` workflows that match `filter`, from the place `after` that an earlier page
    /// gave. There is no index: it reads every workflow of the filter's type and prefix.
    ///
    /// # Errors
    /// If the filter's type is unknown, or a shard gives no answer in time.
    pub async fn list(
        &self,
        filter: &Filter,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Page, Error> {
        filter.kind.as_deref().map(|kind| self.0.registry.workflow(kind)).transpose()?;
        if filter.id_prefix.len().max(after.map_or(0, str::len)) > crate::remote::KEY_BYTES_MAX {
            return Err(Error::Invalid("the prefix or the place is longer than any id".into()));
        }
        let shards = self.shards().await?;
        let mut shard = after.map_or(0, |key| placement::shard_of(key.as_bytes(), shards).0);
        let mut workflows = Vec::new();
        let mut after = after.map(str::to_owned);
        while workflows.len() < limit.max(1) && shard < shards {
            let limit = limit.max(1) - workflows.len();
            let order = Order::List { filter: filter.clone(), after, limit };
            let Reply::Listed(page, last) =
                self.ask(Place::Shard(ShardId(shard)), None, order).await?
            else {
                return Err(unexpected());
            };
            workflows.extend(page);
            shard += u16::from(last.is_none());
            after = last;
        }
        Ok(Page { workflows, next: after })
    }

    /// The activities of one task queue, summed over the shards. Those that have been cancelled may
    /// count until a worker comes by.
    ///
    /// # Errors
    /// If there is no such queue, or a shard gives no answer in time.
    pub async fn task_queue_status(&self, name: &str) -> Result<jobs::Status, Error> {
        if !self.0.registry.queue_names.contains(name) {
            return Err(Error::Unknown(format!("there is no task queue {name:?}")));
        }
        let count = |shard| {
            self.ask(Place::Shard(ShardId(shard)), None, Order::Count { queue: name.into() })
        };
        let all = try_join_all((0..self.shards().await?).map(count)).await?;
        all.into_iter().try_fold(jobs::Status::default(), |sum, reply| match reply {
            Reply::Counted(status) => Ok(sum.plus(status)),
            _ => Err(unexpected()),
        })
    }

    /// Ends the activity that has `token` with `result`, whether or not an attempt is running.
    ///
    /// # Errors
    /// If the activity has ended, or its results have another type.
    pub async fn complete_activity(
        &self,
        token: Token,
        result: &impl Serialize,
    ) -> Result<(), Error> {
        let result = Payload::unchecked("the result", result).map_err(Error::unsent)?;
        self.report(token, None, Verdict::Completed(result)).await.map(drop)
    }

    /// Fails the present attempt of the activity that has `token`.
    ///
    /// # Errors
    /// If the activity has ended.
    pub async fn fail_activity(&self, token: Token, error: ActivityError) -> Result<(), Error> {
        let (error, is_final) = error.into_parts();
        self.report(token, None, Verdict::Failed { error, is_final }).await.map(drop)
    }

    /// A heartbeat for an activity that was left to an outside system. The result says whether the
    /// step has been cancelled.
    ///
    /// # Errors
    /// If the activity has ended, or the details have over 4 KiB.
    pub async fn heartbeat_activity(
        &self,
        token: Token,
        details: &impl Serialize,
    ) -> Result<bool, Error> {
        let details = activity::encode_details(details).map_err(Error::unsent)?;
        self.report(token, None, Verdict::Alive(details)).await
    }

    pub(crate) async fn report(
        &self,
        token: Token,
        request: Option<&str>,
        verdict: Verdict,
    ) -> Result<bool, Error> {
        if let Verdict::Alive(details) = &verdict {
            activity::within_limit(details.clone()).map_err(Error::unsent)?;
        }
        let shard = token.job.shard();
        if self.0.registry.is_empty() || shard.0 >= self.shards().await? {
            return Err(Error::NoActivity);
        }
        let order = Order::Report { token, verdict };
        match self.ask(Place::Shard(shard), request.map(Arc::from), order).await? {
            Reply::Flag(is_stopping) => Ok(is_stopping),
            _ => Err(unexpected()),
        }
    }

    pub(crate) fn target(&self, kind: &str, id: &str) -> Result<Target, Error> {
        self.0.registry.workflow(kind).map_err(|unknown| {
            let withheld = self.0.directory.releases().withheld([Format::workflow(kind)]);
            withheld.map_or(unknown, |why| Error::call(Failure::NotDelivered(why)))
        })?;
        let key = key_of(kind, id).map_err(Error::unsent)?.into();
        Ok(Target { all: self.clone(), key, request: None })
    }

    /// Waits until the version of `kind` that this release starts is in use.
    pub(super) async fn put_to_use(&self, kind: &str) -> Result<(), Error> {
        self.shards().await?;
        let releases = self.0.directory.releases();
        let need = releases.written(Format::workflow(kind));
        releases.require(&need).await.map_err(|why| Error::call(Failure::NotDelivered(why)))
    }

    /// 0 on a node without workflows, which has nothing to ask.
    async fn shards(&self) -> Result<u16, Error> {
        if self.0.registry.is_empty() {
            return Ok(0);
        }
        let counted = timeout(self.patience(), self.0.directory.counted());
        counted.await.map_err(|_| Error::call(Failure::NotDelivered(Reason::NoLeader)))
    }

    pub(super) fn patience(&self) -> Duration {
        self.0.remotes.actors().config().ask_timeout
    }

    pub(super) async fn ask(
        &self,
        place: Place,
        request: Option<Arc<str>>,
        order: Order,
    ) -> Result<Reply, Error> {
        let wait = match order {
            Order::Start { wait_ms, .. }
            | Order::Await { wait_ms }
            | Order::Describe { wait_ms } => Duration::from_millis(wait_ms),
            _ => Duration::ZERO,
        };
        let mut door = self.0.remotes.address::<Door>(place);
        let is_read = order.is_read();
        if request.is_some() && !is_read {
            door = door.rerouted(|route| route.request = request);
        }
        match door.ask_within(order, wait + self.patience()).await {
            Ok(reply) => Ok(reply?),
            Err(error) if is_read => {
                Err(Error::call(Failure::NotDelivered(error.reason().clone())))
            }
            Err(error) => Err(Error::call(error)),
        }
    }
}

impl fmt::Debug for Workflows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workflows").finish_non_exhaustive()
    }
}
