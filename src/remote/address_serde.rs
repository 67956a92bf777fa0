//! Encodes and decodes addresses inside messages, for the node that [`Remotes::scope`] names.

use std::any::type_name;

use actix::{Actor, Context};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::{Place, Protocol, Remotes, Target, TypedEndpoint, remotes::SERDE_NODE};
use crate::actor::Address;

impl Remotes {
    fn export<A: Actor<Context = Context<A>>>(&self, address: &Address<A>) -> Option<Target> {
        if let Some(route) = address.remote_route() {
            return Some(route.target().clone());
        }
        let erased = self.protocol::<A>().ok()?;
        let id = address.local_id()?;
        let protocol = erased.protocol.clone().downcast::<Protocol<A>>().ok()?;
        self.0.exports.add(id, &|| TypedEndpoint::endpoint(&protocol, address.clone()));
        let me = self.0.context.transport.identity();
        let place = Place::Exported { node: me.name.clone(), generation: me.generation, id };
        Some(Target { kind: erased.name.clone(), place })
    }

    fn import<A: Actor<Context = Context<A>>>(&self, target: &Target) -> Option<Address<A>> {
        self.protocol::<A>().ok().filter(|it| it.name == target.kind)?;
        let me = self.0.context.transport.identity();
        if let Place::Exported { node, generation, id } = &target.place
            && (node, generation) == (&me.name, &me.generation)
            && let Some(endpoint) = self.0.exports.get(*id)
        {
            return endpoint.address().downcast_ref().cloned();
        }
        Some(self.address(target.place.clone()))
    }
}

fn serde_node() -> Result<Remotes, &'static str> {
    SERDE_NODE
        .is_set()
        .then(|| SERDE_NODE.with(|node| node.this.upgrade().map(Remotes)))
        .flatten()
        .ok_or("an address can be encoded only inside a message or a hand-over")
}

/// Works inside messages, replies and handed-over state, if the actor has a [`Protocol`].
impl<A: Actor<Context = Context<A>>> Serialize for Address<A> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let target = serde_node().map_err(ser::Error::custom)?.export(self);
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
        let other_kind = || format!("{target} is no {} on this node", type_name::<A>());
        serde_node()
            .map_err(de::Error::custom)?
            .import(&target)
            .ok_or_else(|| de::Error::custom(other_kind()))
    }
}
