//! Hosting leans on the order in which actix polls a context. The same actor, given the same
//! messages, must do the same things in the same order under actix and under us.
//!
//! The schedulers are simulated, because a real turn ends by the clock, and futures run then.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use actix::{fut::wrap_future, prelude::*};
use tokio::sync::Notify;

use super::simulate;
use crate::actor::{Address, Spec};

#[derive(Debug, Clone, Copy, Message)]
#[rtype("()")]
enum Step {
    Plain(u8),
    Notify,
    Wait,
    Atomic,
    Spawn,
    SpawnAndCancel,
    Stream,
    VetoedStop,
    StopLater,
    Stop,
    Terminate,
}

#[derive(Clone)]
struct Recorder {
    script: Vec<Step>,
    events: Arc<Mutex<Vec<String>>>,
    ended: Arc<Notify>,
    vetoes: bool,
}

impl Recorder {
    fn note(&self, event: impl Into<String>) {
        self.events.lock().unwrap().push(event.into());
    }

    /// Is pending once, and then notes `event`.
    fn later(event: &'static str) -> impl ActorFuture<Self, Output = ()> {
        wrap_future(tokio::task::yield_now()).map(move |(), this: &mut Self, _| this.note(event))
    }
}

impl Actor for Recorder {
    type Context = Context<Self>;

    /// Queues the whole script at once, so that no race decides the order.
    fn started(&mut self, ctx: &mut Context<Self>) {
        self.note("started");
        for &step in &self.script {
            match Address::of(ctx) {
                Some(address) => address.try_tell(step).unwrap(),
                None => ctx.address().do_send(step),
            }
        }
        ctx.wait(Self::later("start waited"));
    }

    fn stopping(&mut self, _: &mut Context<Self>) -> Running {
        self.note("stopping");
        if std::mem::take(&mut self.vetoes) { Running::Continue } else { Running::Stop }
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.note("stopped");
        self.ended.notify_one();
    }
}

impl Handler<Step> for Recorder {
    type Result = Atomic;

    fn handle(&mut self, step: Step, ctx: &mut Context<Self>) -> Atomic {
        self.note(format!("{step:?}"));
        match step {
            Step::Plain(number) => self.note(format!("handled {number}")),
            Step::Notify => ctx.notify(Step::Plain(100)),
            Step::Wait => ctx.wait(Self::later("waited")),
            Step::Atomic => {
                return Atomic(Some(AtomicResponse::new(Box::pin(Self::later("atomic")))));
            }
            Step::Spawn => _ = ctx.spawn(Self::later("spawned")),
            Step::SpawnAndCancel => {
                let handle = ctx.spawn(Self::later("cancelled in vain"));
                ctx.cancel_future(handle);
            }
            Step::Stream => _ = ctx.add_stream(futures_util::stream::iter([1, 2])),
            Step::VetoedStop => {
                self.vetoes = true;
                ctx.stop();
            }
            Step::StopLater => _ = ctx.run_later(Duration::ZERO, |_, ctx| ctx.stop()),
            Step::Stop => ctx.stop(),
            Step::Terminate => ctx.terminate(),
        }
        Atomic(None)
    }
}

struct Atomic(Option<AtomicResponse<Recorder, ()>>);

impl dev::MessageResponse<Recorder, Step> for Atomic {
    fn handle(self, ctx: &mut Context<Recorder>, sender: Option<dev::OneshotSender<()>>) {
        if let Some(response) = self.0 {
            dev::MessageResponse::<Recorder, Step>::handle(response, ctx, sender);
        }
    }
}

impl StreamHandler<u8> for Recorder {
    fn handle(&mut self, item: u8, _: &mut Context<Self>) {
        self.note(format!("item {item}"));
    }
}

async fn events_of(script: &[Step], start: impl AsyncFnOnce(Recorder)) -> Vec<String> {
    let events = Arc::<Mutex<_>>::default();
    let ended = Arc::<Notify>::default();
    let script = script.to_vec();
    let vetoes = false;
    start(Recorder { script, events: Arc::clone(&events), ended: Arc::clone(&ended), vetoes })
        .await;
    ended.notified().await;
    events.lock().unwrap().clone()
}

#[tokio::test(start_paused = true)]
async fn a_hosted_actor_sees_the_events_of_raw_actix_in_the_same_order() {
    use Step::{Plain, Stop, StopLater};
    let scripts: [&[Step]; 7] = [
        &[Plain(1), Plain(2), Stop, Plain(3)],
        &[Step::Wait, Plain(1), Step::Atomic, Step::Atomic, Plain(2), Stop],
        &[Step::Notify, Plain(1), Step::Terminate, Plain(2)],
        &[Step::VetoedStop, Plain(1), Stop],
        &[Step::SpawnAndCancel, Plain(1), Step::Wait, StopLater],
        &[Step::Spawn, Plain(1), Stop],
        &[Plain(1), Step::Notify, Step::Stream],
    ];
    simulate(async |actors| {
        for script in scripts {
            let mut address = None;
            let raw = events_of(script, async |recorder| address = Some(recorder.start())).await;
            let hosted = events_of(script, async |recorder| {
                actors.spawn(Spec::unnamed(move || recorder.clone())).await.unwrap();
            });
            assert_eq!(hosted.await, raw, "{script:?}");
            assert!(raw.len() > script.len(), "{raw:?}");
        }
    })
    .await;
}
