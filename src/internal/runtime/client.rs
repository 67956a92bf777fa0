//! The caller's side of a [`Service`](super::Service).

use std::{sync::Arc, time::Duration};

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    actor::{Failure, Reason},
    codec::cbor,
    remote::{Envelope, Place, Priority, Remotes, Target},
    shard::{Directory, Format, Releases},
};

/// The name of every call to a service. Stored request keys hold a hash of it.
pub(super) const REQUEST_NAME: &str = "order";

/// Calls one service, on whichever node leads the shard.
#[derive(Clone)]
pub(crate) struct ServiceClient {
    pub(crate) remotes: Remotes,
    pub(super) directory: Arc<Directory>,
    pub(super) address: Arc<str>,
    pub(super) priority: Priority,
}

impl ServiceClient {
    /// A client whose calls have this priority, in place of [`Priority::New`].
    pub(crate) fn with_priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Sends `request` until it is answered or the ask timeout has passed. The service applies it
    /// at most once.
    pub(crate) async fn ask<R: DeserializeOwned>(
        &self,
        place: Place,
        request: &impl Serialize,
    ) -> Result<R, Failure> {
        self.ask_with(place, request, None, Duration::ZERO).await
    }

    /// Like [`Self::ask`]. `extra_time` is for a service that defers its reply.
    pub(crate) async fn ask_with<R: DeserializeOwned>(
        &self,
        place: Place,
        request: &impl Serialize,
        idempotency_key: Option<Arc<str>>,
        extra_time: Duration,
    ) -> Result<R, Failure> {
        let body =
            cbor::encode_transient(request).map_err(|it| Failure::NotDelivered(it.into()))?;
        let target = Target { kind: self.address.clone(), place };
        let envelope = Envelope::new(REQUEST_NAME.into(), body);
        let timeout = Some(self.ask_timeout() + extra_time);
        let priority = match self.priority {
            Priority::New if !extra_time.is_zero() => Priority::Waiting,
            priority => priority,
        };
        let reply =
            self.remotes.ask_host_as(priority, target, envelope, idempotency_key, timeout).await?;
        cbor::decode(&reply).map_err(|error| Failure::OutcomeUnknown(error.into()))
    }

    /// Waits for this node to have a cluster.
    pub(crate) async fn shard_count(&self) -> Result<u16, Failure> {
        let counted = tokio::time::timeout(self.ask_timeout(), self.directory.counted());
        counted.await.map_err(|_| Failure::NotDelivered(Reason::NoLeader))
    }

    /// Waits until every node can read the version of `format` that this release writes.
    pub(crate) async fn put_to_use(&self, format: Format) -> Result<(), Failure> {
        let releases = self.releases();
        releases.require(&releases.written(format)).await.map_err(Failure::NotDelivered)
    }

    pub(crate) fn releases(&self) -> &Releases {
        self.directory.releases()
    }

    pub(crate) fn ask_timeout(&self) -> Duration {
        self.remotes.actors().config().ask_timeout
    }
}
