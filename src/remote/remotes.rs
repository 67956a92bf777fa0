//! A node's handle to calls between nodes, and the registry of what they can reach on this one.

use std::{
    any::{Any, TypeId, type_name},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::RwLock;

use super::{
    Endpoint, Envelope, ErasedProtocol, Locator, ShardHost,
    context::CallContext,
    endpoint::Exports,
    outgoing::OutgoingCalls,
    scope::{SerdeScope, scoped},
    watches::Watches,
    wire::{WirePlace, WireTarget},
};
use crate::{
    actor::{Actors, Reason},
    codec,
    collections::VecMap,
    ids::{NodeName, ShardId},
    membership::{Liveness, Membership},
    placement,
    transport::Transport,
};

/// How often [`Remotes::flush`] looks whether calls are left.
const FLUSH_INTERVAL: Duration = Duration::from_millis(10);

scoped_tls::scoped_thread_local!(pub(super) static SERDE_NODE: RemotesState);

/// Cheap to clone.
#[derive(Clone)]
pub(crate) struct Remotes(pub(super) Arc<RemotesState>);

pub(super) struct RemotesState {
    /// For the addresses that are decoded while this is in [`SERDE_NODE`].
    pub(super) this: Weak<Self>,
    pub(super) context: Arc<CallContext>,
    pub(super) outgoing: Arc<OutgoingCalls>,
    pub(super) exports: Exports,
    pub(super) watches: Watches,
    protocols: Vec<Arc<ErasedProtocol>>,
    /// By the name of their protocol.
    hosts: RwLock<VecMap<Arc<str>, Arc<dyn ShardHost>>>,
    closed: AtomicBool,
}

impl Remotes {
    /// `protocols` have passed [`ErasedProtocol::check`].
    pub(crate) fn new(
        actors: Actors,
        transport: Transport,
        membership: Membership,
        locator: Arc<dyn Locator>,
        protocols: Vec<ErasedProtocol>,
    ) -> Self {
        let context = Arc::new(CallContext {
            requests: super::request_numbers::RequestNumbers::new(actors.env().random()),
            epochs: Default::default(),
            lateness: Default::default(),
            permits: Default::default(),
            actors,
            transport,
            membership,
            locator,
        });
        Self(Arc::new_cyclic(|this| RemotesState {
            this: this.clone(),
            outgoing: Arc::new(OutgoingCalls::new(context.clone())),
            context,
            exports: Exports::default(),
            watches: Watches::default(),
            protocols: protocols.into_iter().map(Arc::new).collect(),
            hosts: RwLock::default(),
            closed: AtomicBool::new(false),
        }))
    }

    pub(crate) fn node(&self) -> &NodeName {
        &self.0.context.transport.identity().name
    }

    pub(crate) fn actors(&self) -> &Actors {
        &self.0.context.actors
    }

    /// From now on `host` gets the calls to the shards' actors of the protocol `kind`.
    pub(crate) fn host(&self, kind: Arc<str>, host: Arc<dyn ShardHost>) {
        self.0.hosts.write().insert(kind, host);
    }

    /// The actor or pool registered here as `name`, if its type has a protocol.
    pub(crate) fn find(&self, name: &str) -> Option<Arc<dyn Endpoint>> {
        self.0.protocols.iter().find_map(|it| (it.find)(&self.0.context.actors, name))
    }

    pub(super) fn protocol<A: 'static>(&self) -> Result<&Arc<ErasedProtocol>, Reason> {
        let found = self.0.protocols.iter().find(|it| it.actor == TypeId::of::<A>());
        found.ok_or_else(|| no_protocol(type_name::<A>()))
    }

    pub(crate) fn name_of<A: 'static>(&self) -> Result<Arc<str>, Reason> {
        Ok(self.protocol::<A>()?.name.clone())
    }

    /// The name of `A`'s protocol, and `message` as an envelope to it, within `limit` if it can be.
    pub(crate) fn encode<A: 'static>(
        &self,
        message: &dyn Any,
        limit: usize,
    ) -> Result<(Arc<str>, Envelope), Reason> {
        let protocol = self.protocol::<A>()?;
        Ok((protocol.name.clone(), protocol.codec(message)?.envelope(&*self.0, message, limit)?))
    }

    /// Runs users' serde code. It may meet addresses, and a panic in it fails only this message.
    pub(crate) fn scope<T>(
        &self,
        code: impl FnOnce() -> Result<T, codec::Error>,
    ) -> Result<T, codec::Error> {
        scoped(&*self.0, code)
    }

    pub(crate) fn shard_count(&self) -> Option<u16> {
        self.0.context.locator.shard_count()
    }

    /// The node that serves `shard`, if this one reaches it.
    #[cfg(feature = "http")]
    pub(crate) fn reachable_leader(&self, shard: ShardId) -> Option<NodeName> {
        super::outgoing::reachable_leader(&self.0.context, shard)
    }

    /// The live replica of `shard` that is this node, or else in its zone, or else in its region.
    pub(crate) fn nearest_replica(&self, shard: ShardId) -> Option<NodeName> {
        let location = self.0.context.locator.locate(shard)?;
        let view = self.0.context.membership.view();
        let me = view.members.get(self.node())?;
        let replicas = [&location.node]
            .into_iter()
            .chain(&location.relays)
            .filter_map(|node| view.members.get(node));
        let live = replicas.filter(|it| it.liveness == Liveness::Live);
        let nearest =
            live.min_by_key(|it| (it.region != me.region, it.zone != me.zone, it.name != me.name));
        self.0.context.locator.count_read(shard, nearest?.name == me.name);
        nearest.map(|member| member.name.clone())
    }

    /// Gives calls that are under way up to `limit` to arrive.
    pub(crate) async fn flush(&self, limit: Duration) {
        let emptied = async {
            while !self.0.outgoing.is_empty() {
                tokio::time::sleep(FLUSH_INTERVAL).await;
            }
        };
        let _ = tokio::time::timeout(limit, emptied).await;
    }

    /// Fails all calls, now and later, and lets go of everything that holds this handle.
    pub(crate) fn close(&self) {
        self.0.closed.store(true, Relaxed);
        self.0.outgoing.close();
        let _hosts = std::mem::take(&mut *self.0.hosts.write());
        self.0.exports.clear();
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.closed.load(Relaxed)
    }

    pub(super) fn resolve<'a>(&self, target: WireTarget<'a>) -> Result<LocalTarget<'a>, Reason> {
        let me = self.0.context.transport.identity();
        let unknown =
            || Reason::Unknown(format!("node {} has no {}", me.name, target.to_target(&me.name)));
        let (key, shard) = match target.place {
            WirePlace::Exported(generation, id) => {
                let exported = self.0.exports.get(id).filter(|_| generation == me.generation);
                return exported.map(LocalTarget::Actor).ok_or(Reason::Stopped);
            }
            WirePlace::Named(name) => {
                let protocol = self.0.protocols.iter().find(|it| *it.name == *target.kind);
                let found = protocol.and_then(|it| (it.find)(&self.0.context.actors, name));
                return found.map(LocalTarget::Actor).ok_or_else(unknown);
            }
            WirePlace::Keyed(key) => {
                (key, self.shard_count().map(|count| placement::shard_of(key.as_bytes(), count)))
            }
            WirePlace::Shard(shard) => ("", Some(shard)),
        };
        let host = self.0.hosts.read().get(target.kind).cloned().ok_or_else(unknown)?;
        Ok(LocalTarget::Sharded(host, shard.ok_or(Reason::NoLeader)?, key))
    }
}

/// What a target is on this node.
pub(super) enum LocalTarget<'a> {
    Actor(Arc<dyn Endpoint>),
    Sharded(Arc<dyn ShardHost>, ShardId, &'a str),
}

impl SerdeScope for RemotesState {
    #[inline]
    fn enter(&self, code: &mut dyn FnMut()) {
        SERDE_NODE.set(self, code);
    }
}

impl SerdeScope for Remotes {
    fn enter(&self, code: &mut dyn FnMut()) {
        self.0.enter(code);
    }
}

fn no_protocol(actor: &str) -> Reason {
    Reason::Unknown(format!("{actor} has no protocol on this node; give it to the node's builder"))
}
