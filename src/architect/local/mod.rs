//! The rules about one node, which are pure, and the controller that feeds them.

pub(super) mod alarms;
pub(super) mod cache_shards;
mod controller;
mod load_window;
pub(super) mod memory;
pub(super) mod memory_advice;
mod memory_guard;
pub(super) mod near_cache;
pub(super) mod schedulers;
pub(super) mod supervisors;

pub(super) use self::controller::LocalController;
pub(crate) use self::memory_guard::guard_memory;
