//! Actors on virtual time, and the probe that these tests and the pools' share.

mod activations;
mod actix_parity;
mod async_actors;
mod calls;
mod partitioned;
mod properties;
mod scenarios;
mod supervision;

use std::{sync::Arc, time::Duration};

use actix::{
    Actor, ActorContext, ActorFutureExt, AtomicResponse, Context, Handler, Message,
    ResponseActFuture, ResponseFuture, fut::wrap_future,
};
use parking_lot::Mutex;
use tokio::{task::LocalSet, time::sleep};

use super::{Actors, Address, Config, Spec};
use crate::sim::SimEnv;

pub(crate) async fn simulate(story: impl AsyncFnOnce(Actors)) {
    let run = async {
        let actors = Actors::start_in(Arc::new(SimEnv::new(7)), Config::default()).unwrap();
        // Virtual time makes a hang cheap to detect.
        tokio::time::timeout(secs(3600), story(actors)).await.expect("the story hangs");
    };
    LocalSet::new().run_until(run).await;
}

/// Virtual time passes only when nothing can run, so this waits for exactly that.
pub(crate) async fn settle() {
    sleep(millis(1)).await;
}

pub(crate) const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    pub(crate) fn push(&self, event: impl Into<String>) {
        self.0.lock().push(event.into());
    }

    pub(crate) fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }

    pub(crate) fn probe(&self, name: &'static str) -> impl Fn() -> Probe + Send + Sync + use<> {
        let log = self.clone();
        move || Probe { name, log: log.clone(), sum: 0 }
    }

    pub(crate) fn spec(&self, name: &'static str) -> Spec<Probe> {
        Spec::new(name, self.probe(name))
    }
}

/// Logs its hooks, and the numbers that it is given.
pub(crate) struct Probe {
    name: &'static str,
    log: Log,
    sum: u64,
}

impl Probe {
    fn add(&mut self, number: u64) -> u64 {
        self.log.push(format!("{} {number}", self.name));
        self.sum += number;
        self.sum
    }
}

impl Actor for Probe {
    type Context = Context<Self>;

    fn started(&mut self, _: &mut Context<Self>) {
        self.log.push(format!("{} started", self.name));
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.log.push(format!("{} stopped", self.name));
    }
}

#[derive(Message, Debug, PartialEq)]
#[rtype(u64)]
pub(crate) struct Add(pub(crate) u64);

impl Handler<Add> for Probe {
    type Result = u64;

    fn handle(&mut self, Add(number): Add, _: &mut Context<Self>) -> u64 {
        self.add(number)
    }
}

/// Runs any code as a handler.
#[derive(Message)]
#[rtype("()")]
pub(crate) struct Run(Box<Script>);

type Script = dyn FnOnce(&mut Probe, &mut Context<Probe>) + Send;

pub(crate) fn run(script: impl FnOnce(&mut Probe, &mut Context<Probe>) + Send + 'static) -> Run {
    Run(Box::new(script))
}

pub(crate) fn crash() -> Run {
    run(|_, _| panic!("boom"))
}

pub(crate) fn quit() -> Run {
    run(|_, ctx| ctx.stop())
}

impl Handler<Run> for Probe {
    type Result = ();

    fn handle(&mut self, Run(script): Run, ctx: &mut Context<Self>) {
        script(self, ctx);
    }
}

/// Keeps the actor from everything else for a while, then adds the number.
#[derive(Message)]
#[rtype(u64)]
pub(crate) struct Hold(pub(crate) Duration, pub(crate) u64);

impl Handler<Hold> for Probe {
    type Result = AtomicResponse<Self, u64>;

    fn handle(&mut self, Hold(span, number): Hold, _: &mut Context<Self>) -> Self::Result {
        let add = wrap_future(sleep(span)).map(move |(), this: &mut Self, _| this.add(number));
        AtomicResponse::new(Box::pin(add))
    }
}

/// Adds the number after a while, taking other messages meanwhile.
#[derive(Message)]
#[rtype(u64)]
pub(crate) struct Defer(pub(crate) Duration, pub(crate) u64);

impl Handler<Defer> for Probe {
    type Result = ResponseActFuture<Self, u64>;

    fn handle(&mut self, Defer(span, number): Defer, _: &mut Context<Self>) -> Self::Result {
        Box::pin(wrap_future(sleep(span)).map(move |(), this: &mut Self, _| this.add(number)))
    }
}

/// Replies with the number after a while, from a detached task; panics there if it is zero.
#[derive(Message)]
#[rtype(u64)]
pub(crate) struct Detach(pub(crate) Duration, pub(crate) u64);

impl Handler<Detach> for Probe {
    type Result = ResponseFuture<u64>;

    fn handle(&mut self, Detach(span, number): Detach, _: &mut Context<Self>) -> Self::Result {
        Box::pin(async move {
            sleep(span).await;
            assert_ne!(number, 0);
            number
        })
    }
}

/// Leaves the probe with an empty mailbox that it does not read for `span`.
pub(crate) async fn hold(probe: &Address<Probe>, span: Duration) {
    probe.tell(Hold(span, 0)).await.unwrap();
    settle().await;
}
