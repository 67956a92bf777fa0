//! Keeps a node's activations within its memory: the idlest make room for new ones, and when none
//! can, new ones are refused.

mod budget;
mod ceiling;
mod shedder;
#[cfg(test)]
mod tests;

pub(super) use self::budget::{ActivationFence, Counted, TypeCounts};
pub(crate) use self::{
    budget::{ACTOR_BYTES, MemoryBudget},
    ceiling::{MemoryLimits, RESERVE_DIVISOR},
    shedder::Shedder,
};
