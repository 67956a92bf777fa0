//! Addresses and calls across nodes.
//!
//! An actor that other nodes call has a [`Protocol`]. Its [`Address`] then works from any node,
//! and can travel inside a message.

mod bundle;
mod dispatch;
mod endpoint;
mod epochs;
mod export;
mod inbox;
mod outbox;
mod protocol;
mod responder;
mod route;
mod watch;
mod wire;

use std::{
    any::{Any, TypeId, type_name},
    collections::BTreeMap,
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use actix::{Actor, Context};
use parking_lot::RwLock;

pub use self::protocol::Protocol;
pub(crate) use self::{
    dispatch::Dispatch,
    endpoint::{Bound, Endpoint, JsonError},
    inbox::{CallTarget, ShardHost},
    protocol::{Kind, Refused},
    responder::{Gate, Responder},
    route::Shortcut,
    wire::{Envelope, Place, RequestKey, Target},
};
use self::{export::Exports, outbox::Outbox, route::RemoteRoute, watch::Watches};
use crate::{
    actor::{Actors, Address, Reason},
    ids::{NodeName, ShardId, Term},
    membership::{Liveness, Membership},
    transport::{MESSAGE_BYTES_MAX, Service, Transport},
};

/// The longest key of a sharded actor or of the cache, in bytes. Keys travel with every call.
pub(crate) const KEY_BYTES_MAX: usize = 1024;

/// The largest encoded message or reply. The rest of a frame is for the names around it.
const BODY_BYTES_MAX: usize = MESSAGE_BYTES_MAX - 4 * KEY_BYTES_MAX;

/// How long after its first attempt a call to a durable entity may be sent again under an
/// internal key. Several failovers fit in it; the keys' retention follows from it.
pub(crate) const REPEAT_WINDOW: Duration = Duration::from_secs(10);

fn no_protocol(actor: &str) -> Reason {
    Reason::Unknown(format!("{actor} has no protocol on this node; give it to the node's builder"))
}

/// Who leads a shard.
pub(crate) struct Location {
    pub(crate) node: NodeName,
    pub(crate) term: Term,
    /// False once the leader has stopped serving in that term.
    pub(crate) serving: bool,
    /// Replicas that the leader can reach.
    pub(crate) relays: Vec<NodeName>,
}

pub(crate) trait Locator: Send + Sync + 'static {
    /// `None` until this node has a cluster.
    fn shard_count(&self) -> Option<u16>;

    fn locate(&self, shard: ShardId) -> Option<Arc<Location>>;

    /// A read goes to the shard's nearest replica, which may be on this node.
    fn count_read(&self, shard: ShardId, is_local: bool);

    /// Why a sharded type or its message was unknown, if that is because releases differ.
    fn withheld(&self, kind: &str, message: &str) -> Option<Reason>;

    fn changes(&self) -> tokio::sync::watch::Receiver<()>;
}

/// A node's handle to calls between nodes.
#[derive(Clone)]
pub(crate) struct Remotes(Arc<Shared>);

struct Shared {
    actors: Actors,
    transport: Transport,
    membership: Membership,
    locator: Arc<dyn Locator>,
    kinds: Vec<Arc<Kind>>,
    hosts: RwLock<BTreeMap<Arc<str>, Arc<dyn ShardHost>>>,
    outbox: Outbox,
    epochs: epochs::Epochs,
    exports: Exports,
    watches: Watches,
    closed: AtomicBool,
    /// Together they make internal request keys: a random number for this run, and a count.
    caller: u64,
    requests: AtomicU64,
}

impl Remotes {
    /// `kinds` have passed [`Kind::check`].
    pub(crate) fn new(
        actors: Actors,
        transport: Transport,
        membership: Membership,
        locator: Arc<dyn Locator>,
        kinds: Vec<Kind>,
    ) -> Self {
        Self(Arc::new(Shared {
            caller: actors.env().random(),
            requests: AtomicU64::new(0),
            actors,
            transport,
            membership,
            locator,
            kinds: kinds.into_iter().map(Arc::new).collect(),
            hosts: RwLock::default(),
            outbox: Outbox::default(),
            epochs: Default::default(),
            exports: Exports::default(),
            watches: Watches::default(),
            closed: AtomicBool::new(false),
        }))
    }

    pub(crate) fn node(&self) -> &NodeName {
        &self.0.transport.identity().name
    }

    pub(crate) fn actors(&self) -> &Actors {
        &self.0.actors
    }

    pub(crate) fn host(&self, kind: Arc<str>, host: Arc<dyn ShardHost>) {
        self.0.hosts.write().insert(kind, host);
    }

    /// The actor or pool registered here as `name`, if its type has a protocol.
    pub(crate) fn find(&self, name: &str) -> Option<Arc<dyn Endpoint>> {
        self.0.kinds.iter().find_map(|kind| (kind.find)(&self.0.actors, name))
    }

    fn kind<A: 'static>(&self) -> Option<&Arc<Kind>> {
        self.0.kinds.iter().find(|kind| kind.actor == TypeId::of::<A>())
    }

    pub(crate) fn name_of<A: 'static>(&self) -> Result<Arc<str>, Reason> {
        self.kind::<A>().map(|kind| kind.name.clone()).ok_or_else(|| no_protocol(type_name::<A>()))
    }

    /// The name of `A`'s protocol, and `message` as an envelope to it, within `limit` if it can be.
    pub(crate) fn encode<A: 'static>(
        &self,
        message: &dyn Any,
        limit: usize,
    ) -> Result<(Arc<str>, Envelope), Reason> {
        let kind = self.kind::<A>().ok_or_else(|| no_protocol(type_name::<A>()))?;
        Ok((kind.name.clone(), kind.encode(self, message, limit)?))
    }

    pub(crate) fn address<A: Actor<Context = Context<A>>>(&self, place: Place) -> Address<A> {
        Address::routed(Arc::new(RemoteRoute::new::<A>(self.clone(), place)))
    }

    pub(crate) fn shard_count(&self) -> Option<u16> {
        self.0.locator.shard_count()
    }

    /// The live replica of `shard` that is this node, or else in its zone, or else in its region.
    pub(crate) fn nearest_replica(&self, shard: ShardId) -> Option<NodeName> {
        let location = self.0.locator.locate(shard)?;
        let view = self.0.membership.view();
        let me = view.members.get(self.node())?;
        let replicas = [&location.node]
            .into_iter()
            .chain(&location.relays)
            .filter_map(|node| view.members.get(node));
        let live = replicas.filter(|it| it.liveness == Liveness::Live);
        let nearest =
            live.min_by_key(|it| (it.region != me.region, it.zone != me.zone, it.name != me.name));
        self.0.locator.count_read(shard, nearest?.name == me.name);
        nearest.map(|member| member.name.clone())
    }

    /// Takes calls from peers, and moves this node's own along.
    pub(crate) async fn run(&self) -> Infallible {
        self.0.transport.serve(Service::Calls, Arc::new(self.clone()));
        self.0.outbox.run(self).await
    }

    /// Gives calls that are under way up to `limit` to arrive.
    pub(crate) async fn flush(&self, limit: Duration) {
        let emptied = async {
            while !self.0.outbox.is_empty() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let _ = tokio::time::timeout(limit, emptied).await;
    }

    /// Fails all calls, now and later, and lets go of everything that holds this handle.
    pub(crate) fn close(&self) {
        self.0.closed.store(true, Relaxed);
        self.0.outbox.close(self);
        let _hosts = std::mem::take(&mut *self.0.hosts.write());
        self.0.exports.clear();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.closed.load(Relaxed)
    }
}
