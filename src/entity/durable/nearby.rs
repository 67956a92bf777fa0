//! Calls with an idempotency key, and reads from the nearest replica.

use std::{sync::Arc, time::Duration};

use actix::{Actor, Context, Handler, Message};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

use super::{DurableEntities, Entity};
use crate::{
    actor::{Address, Spec},
    placement,
    remote::{Envelope, ErasedProtocol, Place, Protocol, Remotes, Shortcut, Target},
};

/// The name of each node's [`ReplicaReader`], and of its protocol.
const READER: &str = "greenroom.reader";

/// A replica that takes longer is no shortcut.
const READ_TIMEOUT: Duration = Duration::from_millis(500);

impl<A: Entity> Address<A> {
    /// The same entity, for one command under an idempotency key of up to 1,024 bytes. Sent again
    /// under that key, from any node, the command gets its first reply and is not applied again;
    /// another command under that key is refused with [`KeyReused`](crate::actor::Reason::KeyReused).
    ///
    /// A key holds for one entity, for at least `entities.key_retention`.
    pub fn keyed(&self, key: &str) -> Self {
        self.rerouted(|route| route.request = Some(key.into()))
    }

    /// The same entity, for asks that may be answered by the nearest replica: this node, or else
    /// one in its zone or region. The answer shows every write that was acknowledged more than
    /// `staleness`, plus the delay of one message from the leader, before it.
    ///
    /// A command that writes goes to the leader as usual, and so does every ask while the replica
    /// is too far behind. Replicas hear from the leader ten times a lease, so below about a third
    /// of `cluster.lease` most go there.
    pub fn nearby(&self, staleness: Duration) -> Self {
        self.rerouted(|route| route.shortcut = Some(Arc::new(Nearby(staleness))))
    }
}

struct Nearby(Duration);

impl Shortcut for Nearby {
    fn ask(
        &self,
        remotes: &Remotes,
        target: &Target,
        envelope: &Envelope,
    ) -> Option<BoxFuture<'static, Option<Bytes>>> {
        let Place::Keyed(key) = &target.place else { return None };
        let node =
            remotes.nearest_replica(placement::shard_of(key.as_bytes(), remotes.shard_count()?))?;
        let read = Read {
            kind: target.kind.clone(),
            key: key.clone(),
            envelope: envelope.clone(),
            staleness: self.0,
        };
        let asked = remotes
            .address::<ReplicaReader>(Place::Named { node, name: READER.into() })
            .ask_within(read, READ_TIMEOUT);
        Some(Box::pin(async { asked.await.ok().flatten() }))
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype("Option<Bytes>")]
pub(crate) struct Read {
    kind: Arc<str>,
    key: Arc<str>,
    envelope: Envelope,
    staleness: Duration,
}

/// Runs reads on this node's replicas. It is an actor, because that runs users' code.
pub(crate) struct ReplicaReader(DurableEntities);

impl ReplicaReader {
    pub(crate) fn kind() -> ErasedProtocol {
        ErasedProtocol::of(&Arc::new(Protocol::<Self>::new(READER).message::<Read>("read")))
    }

    pub(crate) fn spec(durable_entities: DurableEntities) -> Spec<Self> {
        Spec::new(READER, move || Self(durable_entities.clone()))
    }
}

impl Actor for ReplicaReader {
    type Context = Context<Self>;
}

impl Handler<Read> for ReplicaReader {
    type Result = Option<Bytes>;

    fn handle(&mut self, read: Read, _: &mut Context<Self>) -> Option<Bytes> {
        let DurableEntities { types, catalog, shards, .. } = &self.0;
        let shard = placement::shard_of(read.key.as_bytes(), catalog.remotes.shard_count()?);
        let stored = shards.replica_state(shard, read.staleness)?;
        types.get(&read.kind)?.read(&stored, &read.key, &read.envelope)
    }
}
