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
mod backlog;
mod call;
mod call_records;
mod client;
mod delivery;
mod driver;
mod expiry;
mod host;
mod inbox;
mod input_queue;
mod messages;
mod outbox;
mod overlay;
mod parked;
mod parked_service;
mod pressure;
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
    backlog::{Depth, MessageBacklog},
    call::{DeferredReply, QueuedCall, deliver_to},
    client::ServiceClient,
    delivery::{Handled, Recipient, deliver},
    expiry::delete_in_steps,
    host::{ServiceHost, ServiceThread, sleep_until_any},
    messages::{DurableMessage, MESSAGE_BYTES_MAX, REMINDER, Replied, ReplyTo, Stalled, Withdrawn},
    parked_service::{ListedMessage, PARKED_ADDRESS, ParkedId, ParkedRequest},
    pressure::Pressure,
    records::{OwnerId, WriteStamp, kind_prefix, millis, read_record, unreadable},
    replies::Waiter,
    request_keys::{RequestId, fingerprint},
    service::{Answer, Service, ServiceCall},
    services::Runtime,
    shard_runtime::ShardRuntime,
    timers::Timeline,
    transaction::{LARGE_BYTES, Transaction},
};
