//! Items without their types, and running the users' code that makes and takes them.

use std::{
    any::Any,
    task::{Context, Poll},
};

use crate::actor::{self, Exit};

/// Below the builders an item has no type, so one driver serves all pipelines.
pub(super) type Item = Box<dyn Any + Send>;

pub(super) const TYPED: &str = "the builder joins only stages whose types fit";

pub(super) fn unwrap_item<T: 'static>(item: Item) -> T {
    *item.downcast().expect(TYPED)
}

/// An open producer.
pub(super) trait ItemStream {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Item, String>>>;

    /// Accepts nothing more. Says whether it may still give items that it has accepted.
    fn close(&mut self) -> bool {
        false
    }

    /// One of those, without waiting.
    fn leftover(&mut self) -> Option<Item> {
        None
    }
}

/// Runs users' code, and describes a panic in it.
pub(super) fn catch_panic<T>(code: impl FnOnce() -> T) -> Result<T, String> {
    actor::catch_panic(code).map_err(|exit| format!("it {exit}"))
}

pub(super) fn describe_panic(payload: Box<dyn Any + Send>) -> String {
    format!("it {}", Exit::from_panic(&*payload))
}
