//! What nodes say to a queue's partitions.
//!
//! A call is sent again when its outcome is unknown, and any may arrive late. Those that change
//! something are recorded under their request's key, except a [`Visit`], which has a number.

use std::{fmt, sync::Arc};

use actix::{Actor, Context, Handler, Message, MessageResult};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{JobId, Status};
use crate::{
    actor::{Address, CallError},
    ids::{Generation, NodeName, ShardId},
    remote::{Kind, Place, Protocol, Remotes},
};

/// The protocol of producers and operators.
pub(super) const FRONT: &str = "greenroom.jobs";

/// The protocol of workers. It has a window of its own, so a flood of jobs holds up no result.
pub(super) const BACK: &str = "greenroom.jobs.work";

/// The protocol of the workers of hosted queues.
pub(crate) const HOSTED: &str = "greenroom.jobs.hosted";

/// Names a shard's depot in addresses. It has no values.
pub(crate) enum Door<const IS_BACK: bool> {}

impl<const IS_BACK: bool> Actor for Door<IS_BACK> {
    type Context = Context<Self>;
}

impl<const IS_BACK: bool, M: Order> Handler<For<M>> for Door<IS_BACK> {
    type Result = MessageResult<For<M>>;

    fn handle(&mut self, _: For<M>, _: &mut Context<Self>) -> Self::Result {
        match *self {}
    }
}

pub(super) fn kinds() -> [Kind; 2] {
    let front = Protocol::<Door<false>>::new(FRONT)
        .cbor::<For<Put>>(Put::NAME)
        .cbor::<For<Count>>(Count::NAME)
        .cbor::<For<Adjust>>(Adjust::NAME)
        .cbor::<For<ListDead>>(ListDead::NAME)
        .cbor::<For<Dispose>>(Dispose::NAME);
    let back = Protocol::<Door<true>>::new(BACK).cbor::<For<Visit>>(Visit::NAME);
    [Kind::of(&Arc::new(front.durable())), Kind::of(&Arc::new(back.durable()))]
}

/// Names the host of a shard's hosted queues in addresses. It has no values.
enum Gate {}

impl Actor for Gate {
    type Context = Context<Self>;
}

impl Handler<HostedVisit> for Gate {
    type Result = MessageResult<HostedVisit>;

    fn handle(&mut self, _: HostedVisit, _: &mut Context<Self>) -> Self::Result {
        match *self {}
    }
}

pub(crate) fn hosted_kind() -> Kind {
    let protocol = Protocol::<Gate>::new(HOSTED).cbor::<HostedVisit>(HostedVisit::NAME);
    Kind::of(&Arc::new(protocol.durable()))
}

pub(super) fn visit_host(
    remotes: &Remotes,
    shard: ShardId,
    visit: HostedVisit,
) -> BoxFuture<'static, Option<(Visited, Vec<Token>)>> {
    remotes.address::<Gate>(Place::Shard(shard)).ask(visit).map(|it| it.ok().flatten()).boxed()
}

pub(super) fn front(remotes: &Remotes, shard: ShardId) -> Address<Door<false>> {
    remotes.address(Place::Shard(shard))
}

pub(super) fn visit(
    remotes: &Remotes,
    shard: ShardId,
    visit: For<Visit>,
) -> impl Future<Output = Result<Option<Visited>, CallError<For<Visit>>>> + Send + use<> {
    remotes.address::<Door<true>>(Place::Shard(shard)).ask(visit)
}

pub(crate) trait Order: Send + 'static {
    const NAME: &'static str;
    type Reply: Serialize + DeserializeOwned + Send + 'static;
}

#[derive(Serialize, Deserialize)]
pub(crate) struct For<M> {
    pub(super) queue: Arc<str>,
    pub(super) order: M,
}

impl<M: Order> Message for For<M> {
    type Result = M::Reply;
}

/// Enqueues. The reply is false if the partition is full.
#[derive(Serialize, Deserialize)]
pub(super) struct Put {
    pub(super) id: JobId,
    pub(super) body: Bytes,
    pub(super) delay_ms: u64,
}

impl Order for Put {
    const NAME: &'static str = "put";
    type Reply = bool;
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Count;

impl Order for Count {
    const NAME: &'static str = "count";
    type Reply = Status;
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Adjust {
    /// Of the whole queue; `None` for what its specification says.
    Capacity(Option<u64>),
    Paused(bool),
}

impl Order for Adjust {
    const NAME: &'static str = "adjust";
    type Reply = ();
}

/// The next dead letters, with their jobs. None means that the partition has no more.
#[derive(Serialize, Deserialize)]
pub(super) struct ListDead {
    pub(super) from: JobId,
    pub(super) limit: usize,
}

impl Order for ListDead {
    const NAME: &'static str = "list_dead";
    type Reply = Vec<(Death, Bytes)>;
}

/// Why a job was given up. This is stored too.
#[derive(Serialize, Deserialize)]
pub(super) struct Death {
    pub(super) id: JobId,
    pub(super) attempts: u32,
    pub(super) error: String,
    pub(super) node: NodeName,
    /// The wall clock, in milliseconds.
    pub(super) time: u64,
}

/// Takes the first dead letters of `from..=to` off the list. The reply is their number, and where
/// to go on if there may be more.
#[derive(Serialize, Deserialize)]
pub(super) struct Dispose {
    pub(super) from: JobId,
    pub(super) to: JobId,
    pub(super) fate: Fate,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Fate {
    SendAgain,
    Discard,
}

impl Order for Dispose {
    const NAME: &'static str = "dispose";
    type Reply = (u64, Option<JobId>);
}

/// One run of a node.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Taker {
    pub(crate) node: NodeName,
    pub(crate) generation: Generation,
}

impl fmt::Display for Taker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {}", self.node)
    }
}

/// One attempt of one [`Taker`]: the job, and the number of the visit that took it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Token(pub(crate) JobId, pub(crate) u64);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Done,
    Failed {
        error: String,
        is_final: bool,
    },
    /// Cut off or never begun, through no fault of the job. It counts as no attempt.
    Released,
    /// The rest are for hosted queues alone. This is a success with a result.
    Returned(Bytes),
    /// Its result is over the limit, as this text says.
    Oversized(String),
    TimedOut {
        is_silent: bool,
    },
    /// Another than its worker will end it.
    Deferred,
}

/// All that a node has to say to one partition: it reports, renews its lease and takes. A node has
/// one visit to a partition under way at a time.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Visit {
    pub(crate) taker: Taker,
    /// Rises from 1. A partition ignores a visit unless this is higher than any that it knows.
    pub(crate) number: u64,
    pub(crate) reports: Vec<(Token, Outcome)>,
    /// All other attempts that the node has. It never heard of one that is in neither list.
    pub(crate) held: Vec<Token>,
    /// Its workers that wait for a job.
    pub(crate) want: usize,
}

impl Order for Visit {
    const NAME: &'static str = "visit";
    /// `None` if it was ignored.
    type Reply = Option<Visited>;
}

/// A [`Visit`] to a hosted queue. The reply also names the attempts that should stop.
#[derive(Message, Serialize, Deserialize)]
#[rtype("Option<(Visited, Vec<Token>)>")]
pub(crate) struct HostedVisit {
    /// The host's name for it.
    pub(crate) queue: Arc<str>,
    pub(crate) visit: Visit,
    /// The details of attempts' latest heartbeats.
    pub(crate) beats: Vec<(Token, Bytes)>,
}

impl HostedVisit {
    pub(crate) const NAME: &'static str = "visit";
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Visited {
    pub(crate) granted: Vec<Grant>,
    /// Those of [`Visit::held`] that have been superseded.
    pub(crate) revoked: Vec<Token>,
    /// The jobs that are left to take. At 0 the node stays away until it is rung.
    pub(crate) backlog: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) id: JobId,
    /// From 1.
    pub(crate) attempt: u32,
    pub(crate) body: Bytes,
}
