//! Durable job queues.
//!
//! A queue has a partition on every shard, so an accepted job is on the disks of a majority. Nodes
//! run jobs in ordinary pools, and take one only when a worker is free for it. A job runs at least
//! once, and ends either finished or as a dead letter.
//!
//! Describe a queue with a [`QueueSpec`], give that to every node's builder, and use it through a
//! [`Queue`].

mod dead;
mod dispatcher;
mod error;
mod events;
mod id;
mod leases;
mod lines;
mod pacing;
mod partition;
mod partitions;
mod poller;
mod queue;
mod queues;
mod records;
mod service;
mod spec;
mod status;
mod wakeups;
pub(crate) mod wire;
mod worker;
mod worker_nodes;

pub use self::{
    dead::DeadJob,
    error::Error,
    id::JobId,
    queue::{Enqueue, Queue},
    spec::QueueSpec,
    status::Status,
    worker::{Attempt, JobError},
};
pub(crate) use self::{
    events::Heartbeat,
    partition::{LostAttempt, Partition},
    partitions::{Partitions, PartitionsFactory},
    queues::Queues,
    spec::QueueSettings,
    worker::RunTask,
};
