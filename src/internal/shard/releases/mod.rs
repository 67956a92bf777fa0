//! Lets nodes of different application releases share a cluster.
//!
//! The roster says what each member can read, and what has been put to use. Both change only in
//! the control shard's log, which keeps this invariant: **every member, as the roster has it, reads
//! all that is in use.** Nothing is written in a format until the roster has that in use.
//!
//! A member that restarts on a release which reads less differs from the roster for a moment.
//! It knows that from its own disk, and leads no data shard until the roster has caught up.

mod acceptance;
mod format;
mod gate;
mod release;
mod requests;
mod rules;
mod table;

pub use self::rules::FormatStatus;
pub(super) use self::{
    acceptance::watch_acceptance,
    format::Versions,
    requests::{run, serve},
    table::{MemberRelease, ReleaseTable},
};
pub(crate) use self::{
    format::{Format, Need},
    gate::{Availability, Releases},
    release::Release,
};
