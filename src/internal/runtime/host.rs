//! Starts a service on each shard that this node leads, and brings it its calls.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use async_trait::async_trait;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use super::{
    Admitted, LedShards, QueuedCall, ShardRuntime, deliver_to,
    driver::{AnyDriver, Input},
    input_queue::{InputQueue, Ticket},
};
use crate::{
    actor::{Address, Async, AsyncActor, AsyncHandler, Ctx, Failure, Timer},
    ids::ShardId,
    remote::{CallTarget, Envelope, Responder, ShardHost},
};

/// Whatever runs the owners of one kind, as the runtime sees it.
#[async_trait]
pub(crate) trait ServiceHost: Send + Sync + 'static {
    /// Called before the shard serves. An error gives up the lead.
    async fn open(&self, shard: &Arc<ShardRuntime>) -> Result<(), Failure>;

    fn close(&self, _: ShardId) {}

    /// `key` has messages in the inbox, or a timer that is due. All earlier writes show in the
    /// store. It is woken again unless `done` is told, which must wait for the commit.
    fn wake(&self, shard: ShardId, key: Arc<str>, done: oneshot::Sender<()>);

    /// See [`Service::tick`](super::Service::tick).
    fn tick(&self, _: ShardId) {}

    /// Deletes records whose retention is over, and returns whether any others are left. `cursor`
    /// is empty at first, and is kept from one call to the next.
    async fn expire(&self, _: &ShardRuntime, _cursor: &mut Vec<u8>) -> Result<bool, Failure> {
        Ok(false)
    }
}

/// Where a service's steps run.
#[derive(Clone, Copy)]
pub(crate) enum ServiceThread {
    /// For one that runs no user's code. It goes on even while all schedulers are busy. A panic ends
    /// the lease.
    Lease,
    /// As an actor, whose name is this and the shard's number. It is restarted after a panic.
    Scheduler(&'static str),
}

/// The [`ServiceHost`] of a [`Service`](super::Service).
pub(super) struct Instances {
    pub(super) thread: ServiceThread,
    pub(super) serves_hand_over: bool,
    pub(super) new_driver: Arc<dyn Fn(Arc<ShardRuntime>) -> Box<dyn AnyDriver> + Send + Sync>,
    pub(super) shards: LedShards<Instance>,
}

pub(super) struct Instance {
    inputs: Arc<InputQueue>,
    runner: Runner,
}

enum Runner {
    /// Callers' windows bound what waits in the channel.
    Task(mpsc::UnboundedSender<Ticket>),
    Actor(Address<Async<DriverActor>>),
}

impl Instances {
    fn send(&self, shard: ShardId, input: Input) {
        if let Some(instance) = self.shards.get(shard) {
            instance.send(input);
        }
    }
}

impl Instance {
    /// Without room the least urgent input is dropped, which tells whoever waits for it.
    fn send(&self, input: Input) {
        let ticket = self.inputs.push(input);
        match &self.runner {
            Runner::Task(tickets) => drop(tickets.send(ticket)),
            Runner::Actor(actor) => {
                if let Err((ticket, reason)) = deliver_to(actor, ticket) {
                    ticket.refuse(reason);
                }
            }
        }
    }
}

impl ShardHost for Instances {
    fn deliver(&self, to: CallTarget<'_>, envelope: &Envelope, responder: Responder) {
        if let Some(Admitted { shard, responder, .. }) = self.shards.admit(to, responder) {
            shard.send(Input::Call(to.key.into(), QueuedCall::new(envelope, responder)));
        }
    }
}

#[async_trait]
impl ServiceHost for Instances {
    async fn open(&self, shard: &Arc<ShardRuntime>) -> Result<(), Failure> {
        let new_driver = self.new_driver.clone();
        let runtime = shard.clone();
        let new_driver = move || new_driver(runtime.clone());
        let lease = shard.lease.clone();
        let runner = match self.thread {
            ServiceThread::Lease => {
                let (sender, tickets) = mpsc::unbounded_channel();
                lease.spawn(Box::pin(run_as_task(new_driver(), tickets)));
                Runner::Task(sender)
            }
            ServiceThread::Scheduler(name) => {
                let label = format!("{name}/{}", lease.shard()).into();
                let has_started = AtomicBool::new(false);
                let factory = move || {
                    let is_restart = has_started.swap(true, Relaxed);
                    Async::new(DriverActor { driver: new_driver(), timer: None, is_restart })
                };
                let actors = shard.remotes.actors();
                Runner::Actor(actors.activate_as(label, factory, None, Arc::new(lease)))
            }
        };
        self.shards
            .insert(&shard.lease, Instance { inputs: Arc::default(), runner })
            .serve_own_actors_in_hand_over(self.serves_hand_over);
        // Its first tick comes only now that it can be found, so it misses no cause for a later one.
        self.tick(shard.lease.shard());
        Ok(())
    }

    fn close(&self, shard: ShardId) {
        if let Some(instance) = self.shards.remove(shard)
            && let Runner::Actor(actor) = &instance.runner
        {
            actor.kill();
        }
    }

    fn wake(&self, shard: ShardId, key: Arc<str>, done: oneshot::Sender<()>) {
        self.send(shard, Input::Wake(key, done));
    }

    fn tick(&self, shard: ShardId) {
        self.send(shard, Input::Tick);
    }
}

async fn run_as_task(mut driver: Box<dyn AnyDriver>, mut tickets: mpsc::UnboundedReceiver<Ticket>) {
    let mut next_input = tickets.recv().await.map(Ticket::redeem);
    while let Some(input) = next_input {
        let next_tick = driver.process(input).await;
        next_input = tokio::select! {
            biased;
            ticket = tickets.recv() => ticket.map(Ticket::redeem),
            () = sleep_until_any(next_tick) => Some(Input::Tick),
        };
    }
}

/// Never resolves without a time.
pub(crate) async fn sleep_until_any(time: Option<Instant>) {
    match time {
        Some(time) => tokio::time::sleep_until(time).await,
        None => std::future::pending().await,
    }
}

struct DriverActor {
    driver: Box<dyn AnyDriver>,
    /// The next tick. It is only ever brought forward, since a tick that comes early does no harm.
    timer: Option<(Instant, Timer)>,
    /// It follows one that has panicked, so no opening of the shard gives it its first tick.
    is_restart: bool,
}

impl AsyncActor for DriverActor {
    async fn started(&mut self, ctx: &mut Ctx<Self>) {
        if self.is_restart {
            ctx.after(std::time::Duration::ZERO, Input::Tick);
        }
    }
}

impl AsyncHandler<Ticket> for DriverActor {
    async fn handle(&mut self, ticket: Ticket, ctx: &mut Ctx<Self>) {
        AsyncHandler::handle(self, ticket.redeem(), ctx).await;
    }
}

impl AsyncHandler<Input> for DriverActor {
    async fn handle(&mut self, input: Input, ctx: &mut Ctx<Self>) {
        let next_tick = self.driver.process(input).await;
        let now = Instant::now();
        self.timer.take_if(|(at, _)| *at <= now);
        if let Some(next) = next_tick
            && self.timer.as_ref().is_none_or(|(at, _)| next < *at)
        {
            let timer = ctx.after(next.saturating_duration_since(now), Input::Tick);
            if let Some((_, later)) = self.timer.replace((next, timer)) {
                later.cancel();
            }
        }
    }
}
