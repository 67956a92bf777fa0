//! The sample application that `greenroom node` hosts, and the tour that `greenroom demo` plays.
//!
//! Both are written on the public API alone.
//!
//! | Name | Messages |
//! |---|---|
//! | pool `jobs` | `run {sleep_ms?, query_ms?, spin_ms?, panic?}` replies `{node}` |
//! | durable entity `counter` | `add {n}` and `get {}` reply `{value}` |
//! | durable entity `account` | `deposit {amount}` and `get {}` reply `{balance}`; `pay {to, amount}` replies `{paid}`; `jam {on}` makes `deposit` panic |
//! | sharded actor `room` | `play {spin_ms?}` and `get {}` reply `{moves, node}` |
//! | workflow `order` | Input `{fail_at?, step_ms?}`: a saga of `reserve`, `charge` and `fulfil` |
//! | workflow `short_order` | The same, but forgotten a minute after its end |
//! | workflow `approval` | Input `{timeout_ms}`: gives the signal `decision`, or `"escalated"` |

mod account;
mod counter;
mod effort;
mod jobs;
mod room;
mod tour;
mod workflows;

pub(crate) use self::tour::{Audience, Step, Tour};
#[cfg(all(unix, feature = "sim"))]
pub(crate) use self::workflows::SHORT_RETENTION;
use crate::Builder;

/// Adds the sample application's pool, sharded actors, entities and workflows.
pub fn describe(node: Builder) -> Builder {
    workflows::describe(node)
        .protocol(jobs::protocol())
        .sharded(room::sharded())
        .entity(counter::entity())
        .entity(account::entity())
        .on_start(async |node| node.pools().spawn(jobs::pool(node.name().clone())).await)
}
