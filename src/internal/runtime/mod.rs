//! What every service on a shard is built on.
//!
//! A call passes [`admission`], and its service runs it in a [`Transaction`]. That makes one log
//! entry of the service's writes, the record of the request's key, its timers and its outgoing
//! messages. The reply leaves once that entry, and all before it, have committed.
//!
//! | To build | Use |
//! |---|---|
//! | Logic with one instance on each shard, as job queues and workflows are | [`Service`] |
//! | An actor for each key, as entities are | [`ServiceHost`], and a [`Transaction`] for each actor |
//! | Something that is not in the log, as the cache is | [`LedShards`] alone |
//!
//! Steps, timers and messages run off the Raft thread, on the lease thread or on a scheduler.

mod admission;
mod call;
mod client;
mod driver;
mod expiry;
mod host;
mod inbox;
mod outbox;
mod overlay;
mod records;
mod replies;
mod request_keys;
mod service;
mod services;
mod shard_runtime;
mod timers;
mod transaction;
mod work_queue;

pub(crate) use self::{
    admission::{Admitted, Leased, LedShards},
    call::{DeferredReply, QueuedCall, deliver_to},
    client::ServiceClient,
    expiry::delete_in_steps,
    host::{ServiceHost, ServiceThread, sleep_until_any},
    records::{
        DurableMessage, MESSAGE_BYTES_MAX, OwnerId, Replied, ReplyTo, WriteStamp, kind_prefix,
        millis, read_record, unreadable,
    },
    replies::Waiter,
    request_keys::{RequestId, fingerprint},
    service::{Answer, Service, ServiceCall},
    services::Runtime,
    shard_runtime::{BACKGROUND_BACKLOG_MAX, BACKLOG_MAX, ShardRuntime},
    timers::Timeline,
    transaction::Transaction,
};
