//! Runs workflows on the shards.
//!
//! One [`WorkflowService`] has all workflows of a shard, and that shard's partitions of the task
//! queues. So an activity's end, the commands that follow it, their jobs, and the claim of the next
//! worker are one log entry.

mod activities;
mod advance;
mod calls;
mod census;
mod ending;
mod formats;
mod intake;
mod kept_runs;
mod messages;
mod records;
mod requests;
mod runs;
mod service;
mod state;
mod turns;
mod waiters;

pub(super) use self::service::WorkflowService;
