//! The activations of one type of sharded actor, shard by shard.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use actix::{Actor, Context};
use bytes::Bytes;
use dashmap::DashMap;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{Activation, Load, Sharded, Species, hand_over::STATE_BYTES_MAX};
use crate::{
    actor::{Address, Exit, Reason},
    ids::{ShardId, Term},
    remote::{Bound, Endpoint, Host, Letter, Place, Remotes, Ticket},
    shard::Lease,
};

pub(super) struct Population<A: Actor<Context = Context<A>>> {
    sharded: Arc<Sharded<A>>,
    remotes: Remotes,
    houses: DashMap<ShardId, Arc<House<A>>>,
}

/// One shard under one lease.
struct House<A: Actor<Context = Context<A>>> {
    lease: Arc<Lease>,
    inside: Mutex<Inside<A>>,
}

struct Inside<A: Actor<Context = Context<A>>> {
    residents: BTreeMap<Arc<str>, Resident<A>>,
    messages: u64,
    /// Where the next sweep starts.
    swept_to: Option<Arc<str>>,
}

struct Resident<A: Actor<Context = Context<A>>> {
    address: Address<A>,
    /// Its count of handled messages, and since when that has stood.
    handled: u64,
    idle_since: Instant,
}

/// Residents looked at in one sweep of one shard, which holds the shard's lock meanwhile.
const SWEEP_MAX: usize = 2048;

impl<A: Actor<Context = Context<A>>> Population<A> {
    pub(super) fn new(sharded: Sharded<A>, remotes: Remotes) -> Self {
        Self { sharded: Arc::new(sharded), remotes, houses: DashMap::with_shard_amount(16) }
    }

    fn house(&self, shard: ShardId) -> Option<Arc<House<A>>> {
        self.houses.get(&shard).map(|house| house.clone())
    }

    fn activate(
        &self,
        lease: &Arc<Lease>,
        key: &Arc<str>,
        mut state: Option<Bytes>,
    ) -> Resident<A> {
        let activation =
            Activation { key: key.clone(), shard: lease.shard(), remotes: self.remotes.clone() };
        let sharded = self.sharded.clone();
        let factory = move || {
            let mut actor = (sharded.factory)(&activation);
            // Only the first instance resumes: after a panic the state would be out of date.
            if let (Some(state), Some(luggage)) = (state.take(), &sharded.luggage)
                && let Err(error) =
                    activation.remotes.scope(|| (luggage.unpack)(&mut actor, &state))
            {
                let (kind, key) = (&*sharded.protocol.name, &*activation.key);
                tracing::error!(kind, ?key, %error, "cannot take over an actor's state; starting afresh");
            }
            actor
        };
        let address = self.remotes.actors().activate(factory, lease.clone());
        Resident { address, handled: 0, idle_since: Instant::now() }
    }

    /// The key's live activation, started if there is none. `None` once the shard has stopped
    /// serving: checked under the lock, so that `stop` sees every activation.
    fn resident(&self, house: &House<A>, key: &str) -> Option<Address<A>> {
        let mut inside = house.inside.lock();
        inside.messages += 1;
        if let Some(resident) = inside.residents.get(key).filter(|it| !it.address.is_closed()) {
            return Some(resident.address.clone());
        }
        house.lease.is_serving().then(|| {
            let key = key.into();
            let resident = self.activate(&house.lease, &key, None);
            let address = resident.address.clone();
            inside.residents.insert(key, resident);
            address
        })
    }

    fn addresses(&self, shard: ShardId) -> Vec<(Arc<str>, Address<A>)> {
        let Some(house) = self.house(shard) else { return Vec::new() };
        let inside = house.inside.lock();
        inside.residents.iter().map(|(key, it)| (key.clone(), it.address.clone())).collect()
    }
}

impl<A: Actor<Context = Context<A>>> Host for Population<A> {
    fn deliver(&self, shard: ShardId, term: Term, key: &str, letter: &Letter, mut ticket: Ticket) {
        let serves = |house: &Arc<House<A>>| house.lease.term() == term && house.lease.is_serving();
        let Some(house) = self.house(shard).filter(serves) else { return ticket.redirect() };
        ticket.guard(house.lease.clone());
        // An activation can be passivated between being found and being written to; its
        // successor is new, so a second try is enough unless the node is stopping.
        for _ in 0..2 {
            let Some(address) = self.resident(&house, key) else { return ticket.redirect() };
            match self.sharded.protocol.deliver(&address, letter, ticket) {
                Ok(()) => return,
                Err((returned, _)) if address.is_closed() => ticket = returned,
                Err((returned, reason)) => return returned.refuse(reason),
            }
        }
        ticket.refuse(Reason::Stopped);
    }

    fn watch(&self, shard: ShardId, key: &str) -> Option<BoxFuture<'static, Exit>> {
        Some(Box::pin(self.house(shard)?.inside.lock().residents.get(key)?.address.watch()))
    }
}

impl<A: Actor<Context = Context<A>>> Species for Population<A> {
    fn name(&self) -> &Arc<str> {
        &self.sharded.protocol.name
    }

    fn endpoint(&self, key: &str) -> Arc<dyn Endpoint> {
        Bound::endpoint(&self.sharded.protocol, self.remotes.address(Place::Keyed(key.into())))
    }

    fn open(&self, lease: &Lease, handed_over: Vec<(Arc<str>, Bytes)>) {
        let lease = Arc::new(lease.clone());
        let resume = |(key, state)| {
            let resident = self.activate(&lease, &key, Some(state));
            (key, resident)
        };
        let residents = handed_over.into_iter().map(resume).collect();
        let inside = Mutex::new(Inside { residents, messages: 0, swept_to: None });
        self.houses.insert(lease.shard(), Arc::new(House { lease, inside }));
    }

    fn stop(&self, shard: ShardId, limit: Duration) -> BoxFuture<'static, Vec<(Arc<str>, Bytes)>> {
        let (residents, states) = (self.addresses(shard), Arc::new(Mutex::new(Vec::new())));
        for (key, address) in &residents {
            let (key, states) = (key.clone(), states.clone());
            let (sharded, remotes) = (self.sharded.clone(), self.remotes.clone());
            address.stop_with(move |actor| {
                let Some(luggage) = &sharded.luggage else { return };
                let error = match remotes.scope(|| (luggage.pack)(actor)) {
                    Ok(None) => return,
                    Ok(Some(state)) if state.len() <= STATE_BYTES_MAX => return states.lock().push((key, state)),
                    Ok(Some(state)) => format!("it has {} bytes, and the limit is {STATE_BYTES_MAX}", state.len()),
                    Err(error) => error.to_string(),
                };
                let kind = &*sharded.protocol.name;
                tracing::error!(kind, ?key, %error, "cannot hand over an actor's state; it is lost");
            });
        }
        let kind = self.name().clone();
        Box::pin(async move {
            let all_stopped = async {
                for (_, address) in &residents {
                    address.watch().await;
                }
            };
            if timeout(limit, all_stopped).await.is_err() {
                let late = residents.iter().filter(|(_, address)| !address.is_closed());
                let late = late.inspect(|(_, address)| address.kill()).count();
                tracing::warn!(%kind, %shard, late, "actors did not stop in time and were killed");
            }
            let mut states = std::mem::take(&mut *states.lock());
            states.sort();
            states
        })
    }

    fn kill(&self, shard: ShardId) {
        self.addresses(shard).iter().for_each(|(_, address)| address.kill());
        self.houses.remove(&shard);
    }

    fn sweep(&self, shard: ShardId) {
        let Some(house) = self.house(shard) else { return };
        let (now, mut idle, mut ended) = (Instant::now(), Vec::new(), Vec::new());
        let mut inside = house.inside.lock();
        let from = inside.swept_to.take().unwrap_or_default();
        let mut residents = inside.residents.range_mut(from..);
        for (key, resident) in residents.by_ref().take(SWEEP_MAX) {
            let handled = resident.address.handled();
            if resident.address.is_closed() {
                ended.push(key.clone());
            } else if std::mem::replace(&mut resident.handled, handled) != handled {
                resident.idle_since = now;
            } else if self.sharded.idle.is_some_and(|limit| now - resident.idle_since >= limit) {
                resident.idle_since = now;
                idle.push(resident.address.clone());
            }
        }
        inside.swept_to = residents.next().map(|(key, _)| key.clone());
        for key in ended {
            inside.residents.remove(&key);
        }
        drop(inside);
        idle.iter().for_each(Address::passivate);
    }

    fn add_load(&self, loads: &mut BTreeMap<ShardId, Load>) {
        let houses: Vec<_> = self.houses.iter().map(|house| house.clone()).collect();
        for house in houses {
            let (inside, load) =
                (house.inside.lock(), loads.entry(house.lease.shard()).or_default());
            load.actors += inside.residents.len();
            load.messages += inside.messages;
        }
    }
}
