//! Addresses inside messages.
//!
//! serde passes no context, so the node that is encoding or decoding is named in a thread-local
//! for just that long.

use std::{
    any::type_name,
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use actix::{Actor, Context};
use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::{Bound, Endpoint, Place, Protocol, Remotes, Target};
use crate::{actor::Address, codec};

scoped_tls::scoped_thread_local!(static CODING_FOR: Remotes);

/// Local actors whose addresses have been sent out.
#[derive(Default)]
pub(super) struct Exports(Mutex<Table>);

#[derive(Default)]
struct Table {
    endpoints: HashMap<u64, Arc<dyn Endpoint>>,
    /// Actors that have ended are dropped at this size, so the table follows the live ones.
    sweep_at: usize,
}

impl Exports {
    pub(super) fn get(&self, id: u64) -> Option<Arc<dyn Endpoint>> {
        self.0.lock().endpoints.get(&id).cloned()
    }

    fn add(&self, id: u64, endpoint: impl FnOnce() -> Arc<dyn Endpoint>) {
        let mut table = self.0.lock();
        if table.endpoints.len() >= table.sweep_at {
            table.endpoints.retain(|_, endpoint| !endpoint.is_closed());
            table.sweep_at = (table.endpoints.len() * 2).max(1024);
        }
        table.endpoints.entry(id).or_insert_with(endpoint);
    }

    pub(super) fn clear(&self) {
        self.0.lock().endpoints.clear();
    }
}

impl Remotes {
    /// Runs users' serde code. It may meet addresses, and a panic in it fails only this message.
    pub(crate) fn scope<T>(
        &self,
        code: impl FnOnce() -> Result<T, codec::Error>,
    ) -> Result<T, codec::Error> {
        let result = CODING_FOR.set(self, || catch_unwind(AssertUnwindSafe(code)));
        result.unwrap_or_else(|_| Err(codec::Error::new("its serde implementation panicked")))
    }

    fn export<A: Actor<Context = Context<A>>>(&self, address: &Address<A>) -> Option<Target> {
        if let Some(route) = address.remote_route() {
            return Some(route.target().clone());
        }
        let kind = self.kind::<A>()?;
        let id = address.local_id()?;
        let protocol = kind.protocol.clone().downcast::<Protocol<A>>().ok()?;
        self.0.exports.add(id, || Bound::endpoint(&protocol, address.clone()));
        let me = self.0.transport.identity();
        let place = Place::Exported { node: me.name.clone(), generation: me.generation, id };
        Some(Target { kind: kind.name.clone(), place })
    }

    fn import<A: Actor<Context = Context<A>>>(&self, target: Target) -> Option<Address<A>> {
        self.kind::<A>().filter(|kind| kind.name == target.kind)?;
        let me = self.0.transport.identity();
        if let Place::Exported { node, generation, id } = &target.place
            && (node, generation) == (&me.name, &me.generation)
            && let Some(endpoint) = self.0.exports.get(*id)
        {
            return endpoint.address().downcast_ref().cloned();
        }
        Some(self.address(target.place))
    }
}

fn coding_for() -> Result<Remotes, &'static str> {
    CODING_FOR
        .is_set()
        .then(|| CODING_FOR.with(Clone::clone))
        .ok_or("an address can be encoded only inside a message or a hand-over")
}

/// Works inside messages, replies and handed-over state, if the actor has a [`Protocol`].
impl<A: Actor<Context = Context<A>>> Serialize for Address<A> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let target = coding_for().map_err(ser::Error::custom)?.export(self);
        let cause = || match self.route() {
            Some(route) => {
                format!("the address of {} works on its own node only", route.describe())
            }
            None => format!("{} has no protocol, so its address cannot be sent", type_name::<A>()),
        };
        target.ok_or_else(|| ser::Error::custom(cause()))?.serialize(serializer)
    }
}

impl<'de, A: Actor<Context = Context<A>>> Deserialize<'de> for Address<A> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let target = Target::deserialize(deserializer)?;
        let other_kind = format!("{target} is no {} on this node", type_name::<A>());
        coding_for()
            .map_err(de::Error::custom)?
            .import(target)
            .ok_or_else(|| de::Error::custom(other_kind))
    }
}
