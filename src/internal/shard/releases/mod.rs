//! Lets nodes of different application releases share a cluster.
//!
//! The roster says what each member can read, and what has been put to use. Both change only in
//! the control shard's log, which keeps this invariant: **every member, as the roster has it, reads
//! all that is in use.** Nothing is written in a format until the roster has that in use.
//!
//! A member that restarts on a release which reads less is for a moment not as the roster has it.
//! It knows that from its own disk, and leads no data shard until the roster has caught up.

mod consult;
mod enrolment;
mod format;
mod gate;
mod record;
mod repertoire;

pub use self::record::FormatStatus;
pub(super) use self::{
    consult::{run, serve},
    enrolment::watch_enrolment,
    format::Versions,
    record::{Enrolment, Record},
};
pub(crate) use self::{
    format::{Format, Need},
    gate::{Releases, Verdict},
    repertoire::Release,
};
