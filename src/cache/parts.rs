//! The actors of the shards that this node leads, and how a shard is split and merged.
//!
//! A key's operations all go to one part, in order. A split or a merge replaces the whole cast of
//! parts. The new ones queue their operations, and begin when the old ones have none left.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use tokio::sync::watch;

use super::{
    Copies, SettingError, ShardLoad,
    actor::{Compress, Part},
    errand::{Errand, Meter},
    operation::{Call, Led},
};
use crate::{
    actor::{Address, Exit, Failure, Reason, RemoteDelivery},
    entity::{Definition, Load, Species},
    ids::ShardId,
    remote::{
        Bound, CallTarget, Endpoint, Envelope, Gate, Kind, Place, Protocol, Remotes, Responder,
        ShardHost,
    },
    shard::Lease,
};

const MESSAGE: &str = "op";

pub(super) fn protocol() -> Arc<Protocol<Part>> {
    Arc::new(Protocol::new("greenroom.cache").frame::<Call>(MESSAGE))
}

pub(super) struct Parts {
    protocol: Arc<Protocol<Part>>,
    copies: Arc<Copies>,
    remotes: Remotes,
    houses: RwLock<BTreeMap<ShardId, Arc<House>>>,
    /// What an operation takes in a simulation, where no time passes within a handler.
    pub(super) simulated_nanos: Arc<AtomicU64>,
}

/// One shard under one lease.
struct House {
    led: Arc<Led>,
    lease: Arc<Lease>,
    back_door: Arc<BackDoor>,
    meter: Arc<Meter>,
    /// The present cast, and the one before it for as long as that has operations.
    casts: RwLock<(Arc<Cast>, Weak<Cast>)>,
}

/// The gate for calls from the shard's own actors. It stays open in a hand-over until they have
/// stopped.
struct BackDoor {
    lease: Lease,
    is_open: AtomicBool,
}

impl Gate for BackDoor {
    fn admits(&self) -> bool {
        self.is_open.load(SeqCst) && self.lease.is_held()
    }
}

/// The parts of a shard between two changes of their number. Every operation holds on to the cast
/// that it was given to, so a cast that has been replaced is dropped with its last operation.
pub(super) struct Cast {
    /// Each starts with its first operation.
    parts: Box<[OnceLock<Address<Part>>]>,
    pub(super) meter: Arc<Meter>,
    predecessors: Option<watch::Receiver<()>>,
    /// Dropping it lets the next cast begin.
    done: watch::Sender<()>,
}

impl Cast {
    fn new(parts: usize, meter: Arc<Meter>, predecessors: Option<&Self>) -> Arc<Self> {
        Arc::new(Self {
            parts: (0..parts).map(|_| OnceLock::new()).collect(),
            meter,
            predecessors: predecessors.map(|cast| cast.done.subscribe()),
            done: watch::Sender::new(()),
        })
    }

    fn started(&self) -> impl Iterator<Item = &Address<Part>> {
        self.parts.iter().filter_map(OnceLock::get)
    }
}

impl Drop for Cast {
    fn drop(&mut self) {
        self.started().for_each(|part| _ = part.stop());
    }
}

impl House {
    fn cast(&self) -> Arc<Cast> {
        self.casts.read().0.clone()
    }

    fn started(&self) -> Vec<Address<Part>> {
        let (present, earlier) = self.casts.read().clone();
        let casts = [Some(present), earlier.upgrade()];
        casts.iter().flatten().flat_map(|cast| cast.started()).cloned().collect()
    }

    /// One change at a time, so that a shard has two casts at the most.
    fn recast(&self, parts: usize) -> Result<(), SettingError> {
        let mut casts = self.casts.write();
        if casts.1.strong_count() > 0 {
            return Err(SettingError::Changing(self.lease.shard()));
        }
        *casts = (Cast::new(parts, self.meter.clone(), Some(&casts.0)), Arc::downgrade(&casts.0));
        Ok(())
    }

    fn load(&self) -> ShardLoad {
        let operations_by_stripe = self.meter.operations();
        ShardLoad {
            shard: self.lease.shard(),
            parts: self.cast().parts.len(),
            operations: operations_by_stripe.iter().sum(),
            operations_by_stripe,
            mailbox_depth: self.started().iter().filter_map(Address::mailbox_depth).sum(),
            busy: self.meter.busy(),
        }
    }
}

impl Parts {
    pub(super) fn new(copies: Arc<Copies>, remotes: Remotes) -> Self {
        let (houses, simulated_nanos) = Default::default();
        Self { protocol: protocol(), copies, remotes, houses, simulated_nanos }
    }

    pub(super) fn set_parts(&self, shard: ShardId, parts: usize) -> Result<(), SettingError> {
        let house = self.house(shard).filter(|house| house.lease.is_serving());
        let house = house.ok_or(SettingError::NotLed(shard))?;
        if house.cast().parts.len() == parts { Ok(()) } else { house.recast(parts) }
    }

    pub(super) fn loads(&self) -> Vec<ShardLoad> {
        self.served().iter().map(|house| house.load()).collect()
    }

    pub(super) fn led(&self) -> Vec<Arc<Led>> {
        self.served().iter().map(|house| house.led.clone()).collect()
    }

    fn served(&self) -> Vec<Arc<House>> {
        self.houses.read().values().filter(|house| house.lease.is_serving()).cloned().collect()
    }

    fn house(&self, shard: ShardId) -> Option<Arc<House>> {
        self.houses.read().get(&shard).cloned()
    }

    /// The parts of a split shard are on consecutive schedulers.
    fn part<'a>(&self, house: &House, cast: &'a Cast, stripe: usize) -> &'a Address<Part> {
        let index = stripe % cast.parts.len();
        cast.parts[index].get_or_init(|| {
            let led = house.led.clone();
            let predecessors = cast.predecessors.clone();
            let scheduler = (cast.parts.len() > 1).then(|| house.lease.shard().index() + index);
            let factory = move || Part::new(led.clone(), predecessors.clone());
            self.remotes.actors().activate_on(scheduler, factory, house.lease.clone())
        })
    }
}

impl ShardHost for Parts {
    fn deliver(&self, to: CallTarget<'_>, envelope: &Envelope, mut responder: Responder) {
        let Some(house) = self.house(to.shard).filter(|it| it.lease.term() == to.term) else {
            return responder.redirect();
        };
        let gate: Arc<dyn Gate> =
            if to.from_within { house.back_door.clone() } else { house.lease.clone() };
        if !gate.admits() {
            return responder.redirect();
        }
        responder.guard(gate);
        if *envelope.name != *MESSAGE {
            let unknown = format!("the cache has no message {:?}", envelope.name);
            return responder.refuse(Reason::Unknown(unknown));
        }
        let cast = house.cast();
        let stripe = Call::stripe_in(&envelope.body);
        let errand = Errand::new(responder, cast.clone(), stripe);
        if let Err((errand, reason)) = self.part(&house, &cast, stripe).deliver::<Call, _>(errand) {
            errand.finish(Err(Failure::NotDelivered(reason)));
        }
    }

    fn watch(&self, shard: ShardId, _: &str) -> Option<BoxFuture<'static, Exit>> {
        Some(Box::pin(self.house(shard)?.started().first()?.watch()))
    }
}

impl Definition for Arc<Parts> {
    fn kind(&self) -> Kind {
        Kind::of(&self.protocol)
    }

    fn into_species(self: Box<Self>, _: &Remotes, _: &crate::shard::Releases) -> Arc<dyn Species> {
        *self
    }
}

impl Species for Parts {
    fn name(&self) -> &Arc<str> {
        &self.protocol.name
    }

    fn is_built_in(&self) -> bool {
        true
    }

    fn remembers(&self) -> bool {
        false
    }

    fn endpoint(&self, key: &str) -> Arc<dyn Endpoint> {
        Bound::endpoint(&self.protocol, self.remotes.address(Place::Keyed(key.into())))
    }

    fn open(&self, lease: &Lease, _: Vec<(Arc<str>, Bytes)>, _: Vec<Arc<str>>) {
        let meter = Arc::new(Meter::new(self.simulated_nanos.clone()));
        let house = House {
            led: Arc::new(Led::new(lease.clone(), self.copies.clone())),
            lease: Arc::new(lease.clone()),
            back_door: Arc::new(BackDoor { lease: lease.clone(), is_open: true.into() }),
            casts: RwLock::new((Cast::new(1, meter.clone(), None), Weak::new())),
            meter,
        };
        self.houses.write().insert(lease.shard(), Arc::new(house));
    }

    /// Nothing need be waited for: a write is in the copy before that is sealed, or is redirected.
    fn stop(&self, shard: ShardId, _: Duration) -> BoxFuture<'static, Vec<(Arc<str>, Bytes)>> {
        self.house(shard).inspect(|house| house.back_door.is_open.store(false, SeqCst));
        Box::pin(std::future::ready(Vec::new()))
    }

    fn kill(&self, shard: ShardId) {
        let house = self.houses.write().remove(&shard);
        house.iter().flat_map(|house| house.started()).for_each(|part| part.kill());
    }

    fn sweep(&self, shard: ShardId) {
        let Some(house) = self.house(shard).filter(|it| it.lease.is_serving()) else { return };
        let cast = house.cast();
        // What fails here is tried again by the next sweep.
        if cast.started().any(Address::is_closed) {
            let _ = house.recast(cast.parts.len());
        } else if self.copies.compresses() && house.led.table.untried_bytes() > 0 {
            let part = self.part(&house, &cast, 0);
            if part.mailbox_depth() < Some(self.remotes.actors().config().mailbox_capacity) {
                let _ = part.try_tell(Compress);
            }
        }
    }

    fn add_load(&self, loads: &mut BTreeMap<ShardId, Load>) {
        let houses: Vec<_> = self.houses.read().values().cloned().collect();
        for house in houses {
            let load = loads.entry(house.lease.shard()).or_default();
            load.actors += house.started().len();
            load.messages += house.load().operations;
        }
    }
}
