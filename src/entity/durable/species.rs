//! One type of durable entity on one node: sharded actors that are all [`Engine`]s.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;

use super::{
    Entity, EntitySpec, Ledgers,
    definition::Rules,
    engine::{Call, Engine, Wake},
    instance::{Instance, Order},
    records::EntityId,
};
use crate::{
    actor::{Address, Async, Exit, Failure, RemoteDelivery},
    entity::{ShardedSpec, Species, population::Population},
    ids::ShardId,
    remote::{
        Bound, CallTarget, Endpoint, Envelope, Kind, Place, Protocol, Remotes, Responder, ShardHost,
    },
    shard::{Format, Release, Releases, State},
};

/// An [`EntitySpec`] with the entity's type erased, before its node runs.
pub(crate) struct DurableDefinition {
    pub(crate) kind: Kind,
    pub(crate) build: Build,
    /// With the highest version of each.
    formats: Vec<(Format, u32)>,
}

impl DurableDefinition {
    pub(crate) fn describe(&self, release: &mut Release) {
        for (format, version) in &self.formats {
            release.add(format.clone(), *version, Some(*version));
        }
    }
}

pub(crate) type Build =
    Box<dyn FnOnce(&Remotes, &Releases, Ledgers) -> Arc<dyn DurableSpecies> + Send>;

pub(crate) trait DurableSpecies: ShardHost {
    fn population(&self) -> Arc<dyn Species>;

    fn feed_retention(&self) -> Option<std::time::Duration>;

    /// The entity of `key`, wherever it is; its commands carry `request` as their idempotency key.
    fn endpoint(&self, key: &str, request: Option<&str>) -> Arc<dyn Endpoint>;

    /// See [`Wake`].
    fn wake(&self, shard: ShardId, key: &str) -> oneshot::Receiver<()>;

    /// The reply that a replica's data gives, unless the command would write or fails.
    fn read(&self, stored: &State, key: &str, envelope: &Envelope) -> Option<Bytes>;
}

struct Hosted<A: Entity> {
    protocol: Arc<Protocol<A>>,
    rules: Arc<Rules<A>>,
    remotes: Remotes,
    population: Arc<Population<Async<Engine<A>>>>,
}

impl<A: Entity> From<EntitySpec<A>> for DurableDefinition {
    fn from(EntitySpec { protocol, rules, idle }: EntitySpec<A>) -> Self {
        let protocol = Arc::new(protocol);
        let rules = Arc::new(rules);
        let kind = Kind::of(&protocol);
        let state = (Format::entity(&rules.kind), <A::State as super::State>::VERSION);
        let events = A::EVENT_VERSION.map(|version| (Format::events(&rules.kind), version));
        let commands = rules.commands.iter().map(|it| (Format::command(&rules.kind, &it.0), 1));
        let formats = commands.chain([state]).chain(events).collect();
        let build: Build = Box::new(move |remotes, releases, ledgers| {
            let shared = rules.clone();
            let engines = ShardedSpec::new(Protocol::new(&rules.kind), move |activation| {
                Async::new(Engine::new(
                    activation.key.clone(),
                    shared.clone(),
                    ledgers.of(activation),
                ))
            });
            let population = Arc::new(Population::new(
                engines.passivate_after(idle).built_in(),
                remotes.clone(),
                releases.clone(),
            ));
            Arc::new(Hosted { protocol, rules, remotes: remotes.clone(), population })
        });
        Self { kind, build, formats }
    }
}

/// An engine's message. It answers for itself, also when it is dropped.
pub(crate) struct Unaccompanied<M>(pub(crate) Option<M>);

impl<M: actix::Message + Send + 'static> RemoteDelivery<M> for Unaccompanied<M> {
    fn wants_reply(&self) -> bool {
        false
    }

    fn take(&mut self) -> Option<M> {
        self.0.take()
    }

    fn finish(self, _: Result<M::Result, Failure>) {}
}

impl<A: Entity> ShardHost for Hosted<A> {
    fn deliver(&self, to: CallTarget<'_>, envelope: &Envelope, responder: Responder) {
        let arrived = self.remotes.actors().env().now();
        self.population.admit(to, responder, |address, responder| {
            let call = Call { envelope: envelope.clone(), responder: Some(responder), arrived };
            address.deliver(Unaccompanied(Some(call))).map_err(|(Unaccompanied(call), reason)| {
                (call.and_then(|mut call| call.responder.take()).expect("it was not taken"), reason)
            })
        });
    }

    fn watch(&self, shard: ShardId, key: &str) -> Option<BoxFuture<'static, Exit>> {
        self.population.watch(shard, key)
    }
}

impl<A: Entity> DurableSpecies for Hosted<A> {
    fn population(&self) -> Arc<dyn Species> {
        self.population.clone()
    }

    fn feed_retention(&self) -> Option<std::time::Duration> {
        self.rules.feed
    }

    fn endpoint(&self, key: &str, request: Option<&str>) -> Arc<dyn Endpoint> {
        let address: Address<A> = self.remotes.address(Place::Keyed(key.into()));
        Bound::endpoint(
            &self.protocol,
            request.map(|request| address.keyed(request)).unwrap_or(address),
        )
    }

    fn wake(&self, shard: ShardId, key: &str) -> oneshot::Receiver<()> {
        let (done, woken) = oneshot::channel();
        if let Some(address) = self.population.activation(shard, key) {
            let _ = address.deliver(Unaccompanied(Some(Wake(done))));
        }
        woken
    }

    fn read(&self, stored: &State, key: &str, envelope: &Envelope) -> Option<Bytes> {
        let id = EntityId { kind: self.rules.kind.clone(), key: key.into() };
        let order = Order { name: &envelope.name, body: &envelope.body, reminder: None };
        let outcome = Instance::load(&id, stored, &self.remotes)
            .ok()?
            .run(&id, &self.rules, &self.remotes, &order)
            .ok()?;
        outcome.is_read().then_some(outcome.reply)
    }
}
