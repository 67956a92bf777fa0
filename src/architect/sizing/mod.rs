//! The rule that sizes servers behind one queue: a pool's workers, a stage's concurrency, or a
//! resource pool. Pure. Times are in seconds.
//!
//! It grows for a backlog at once, and for a rising load before there is one. It aims at more
//! servers than it insists on, by more than the noise of its measurements, so a steady load leaves
//! the size alone.

mod growth;
mod history;
mod model;
mod rule;
mod sample;
mod shrink;
mod state;

#[cfg(test)]
pub(super) use self::sample::QueueSample;
pub(super) use self::{
    sample::{SIZING_INTERVAL, ServerKind},
    state::SizingRule,
};
