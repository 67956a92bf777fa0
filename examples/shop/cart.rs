//! A cart: a durable entity, which needs no database.

use std::collections::BTreeMap;

use greenroom::{
    actix::Message,
    entity::{Command, Durable, Effects, EntitySpec, State},
};
use serde::{Deserialize, Serialize};

/// How many there are of each product.
pub type Items = BTreeMap<String, u32>;

#[derive(Default, Serialize, Deserialize)]
pub struct Cart(Items);

/// Adds one of a product, and replies with the number that the cart then has.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u32)]
pub struct Add {
    pub sku: String,
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(Items)]
pub struct List;

pub fn entity() -> EntitySpec<Durable<Cart>> {
    Durable::<Cart>::named("cart").command::<Add>("add").command::<List>("list")
}

impl State for Cart {}

impl Command<Add> for Cart {
    fn handle(&mut self, Add { sku }: Add, _: &mut Effects<Durable<Self>>) -> u32 {
        let count = self.0.entry(sku).or_default();
        *count = count.saturating_add(1);
        *count
    }
}

impl Command<List> for Cart {
    fn handle(&mut self, _: List, _: &mut Effects<Durable<Self>>) -> Items {
        self.0.clone()
    }
}
