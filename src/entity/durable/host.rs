//! One type of durable entity on one node: it brings calls and wakes to the entities' actors.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;

use super::{
    Entity, EntitySpec,
    actor::{CommandCall, EntityActor, RunningEntity},
    feed_pages,
    loaded::{EncodedCommand, LoadedEntity},
    spec::EntityRules,
    wake::Wake,
};
use crate::{
    actor::{Address, Async, Exit, Failure},
    entity::{Activations, ShardedDefinition, ShardedSpec, typed::downcast},
    ids::ShardId,
    remote::{
        CallTarget, Endpoint, Envelope, ErasedProtocol, Place, Protocol, Remotes, Responder,
        ShardHost, TypedEndpoint,
    },
    runtime::{OwnerId, QueuedCall, Runtime, ServiceHost, ShardRuntime, deliver_to},
    shard::{Format, Release, Releases, State},
};

/// An [`EntitySpec`] with the entity's type erased, before its node runs.
pub(crate) struct DurableDefinition {
    pub(super) start: Start,
    /// With the highest version of each.
    formats: Vec<(Format, u32)>,
}

type Start = Box<dyn FnOnce(&Remotes, &Releases, &Runtime) -> Arc<dyn EntityType> + Send>;

impl DurableDefinition {
    pub(crate) fn new<A: Entity>(spec: EntitySpec<A>) -> (ErasedProtocol, Self) {
        let protocol = Arc::new(spec.protocol);
        let rules = Arc::new(spec.rules);
        let kind = ErasedProtocol::of(&protocol);
        let state = (Format::entity(&rules.kind), <A::State as super::State>::VERSION);
        let events = A::EVENT_VERSION.map(|version| (Format::events(&rules.kind), version));
        let commands = rules.commands.iter().map(|it| (Format::command(&rules.kind, &it.name), 1));
        let formats = commands.chain([state]).chain(events).collect();
        let start: Start = Box::new(move |remotes, releases, runtime| {
            let led_shards = runtime.led_shards().clone();
            let actors_rules = rules.clone();
            let actors = ShardedSpec::new(Protocol::new(&rules.kind), move |activation| {
                let shard = led_shards.get(activation.shard);
                let shard = shard.filter(|it| it.lease.term() == activation.term);
                let key = activation.key.clone();
                let run = |shard| RunningEntity::new(key, actors_rules.clone(), shard);
                Async::new(EntityActor(shard.map(|it| Arc::clone(&**it)).map(run)))
            });
            let mut actors = actors.passivate_after(spec.idle);
            actors.settings.is_durable = true;
            let actors = Activations::new(ShardedDefinition::new(actors).1, remotes, releases);
            Arc::new(EntityHost { protocol, rules, remotes: remotes.clone(), actors })
        });
        (kind, Self { start, formats })
    }

    pub(crate) fn describe(&self, release: &mut Release) {
        for (format, version) in &self.formats {
            release.add(format.clone(), *version, Some(*version));
        }
    }
}

/// An [`EntityHost`] with the entity's type erased.
pub(super) trait EntityType: ShardHost + ServiceHost {
    fn actors(&self) -> Arc<Activations>;

    fn feed_retention(&self) -> Option<Duration>;

    /// The entity of `key`, wherever it is; its commands carry `request` as their idempotency key.
    fn endpoint(&self, key: &str, request: Option<&str>) -> Arc<dyn Endpoint>;

    /// The reply that a replica's data gives, unless the command would write or fails.
    fn read(&self, stored: &State, key: &str, envelope: &Envelope) -> Option<Bytes>;
}

struct EntityHost<A: Entity> {
    protocol: Arc<Protocol<A>>,
    rules: Arc<EntityRules<A>>,
    remotes: Remotes,
    actors: Arc<Activations>,
}

impl<A: Entity> ShardHost for EntityHost<A> {
    fn deliver(&self, to: CallTarget<'_>, envelope: &Envelope, responder: Responder) {
        let arrived = self.remotes.actors().env().now();
        self.actors.deliver_with(to, responder, &|address, responder| {
            let address = downcast::<Async<EntityActor<A>>>(address);
            let call = QueuedCall::new(envelope, responder);
            deliver_to(address, CommandCall { call, arrived }).map_err(|(mut refused, reason)| {
                (refused.call.responder.take().expect("it was not handled"), reason)
            })
        });
    }

    fn watch(&self, shard: ShardId, key: &str) -> Option<BoxFuture<'static, Exit>> {
        self.actors.watch(shard, key)
    }
}

#[async_trait]
impl<A: Entity> ServiceHost for EntityHost<A> {
    async fn open(&self, shard: &Arc<ShardRuntime>) -> Result<(), Failure> {
        feed_pages::note_change(&shard.lease, &self.rules.kind, self.rules.feed.is_some()).await
    }

    fn wake(&self, shard: ShardId, key: Arc<str>, done: oneshot::Sender<()>) {
        if let Some(address) = self.actors.address(shard, &key) {
            let _ = deliver_to(downcast::<Async<EntityActor<A>>>(&*address), Wake(done));
        }
    }

    async fn expire(&self, shard: &ShardRuntime, cursor: &mut Vec<u8>) -> Result<bool, Failure> {
        let Some(retention) = self.rules.feed else { return Ok(false) };
        feed_pages::trim(shard, &self.rules.kind, retention, cursor).await
    }
}

impl<A: Entity> EntityType for EntityHost<A> {
    fn actors(&self) -> Arc<Activations> {
        self.actors.clone()
    }

    fn feed_retention(&self) -> Option<Duration> {
        self.rules.feed
    }

    fn endpoint(&self, key: &str, request: Option<&str>) -> Arc<dyn Endpoint> {
        let address: Address<A> = self.remotes.address(Place::Keyed(key.into()));
        TypedEndpoint::endpoint(
            &self.protocol,
            request.map(|request| address.keyed(request)).unwrap_or(address),
        )
    }

    fn read(&self, stored: &State, key: &str, envelope: &Envelope) -> Option<Bytes> {
        let id = OwnerId { kind: self.rules.kind.clone(), key: key.into() };
        let command = EncodedCommand::new(&envelope.name, &envelope.body);
        let mut entity = LoadedEntity::load(&id, stored, &self.remotes).ok()?;
        let outcome = entity.run(&id, &self.rules, &self.remotes, &command, &|_| true).ok()?;
        outcome.is_read().then_some(outcome.reply)
    }
}
