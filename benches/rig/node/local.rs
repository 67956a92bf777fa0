//! The work within one process. The driver is on the first scheduler.

use std::time::Instant;

use actix::{Actor, Context, Handler, Message};
use greenroom::actor::{Actors, Address, Spec};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::rig::work::{WorkOrder, nanos_each, produce, resident_bytes};

#[derive(Default)]
pub(super) struct Counter(u64);

impl Actor for Counter {
    type Context = Context<Self>;
}

/// The reply is the sum so far.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
pub(super) struct Add(pub(super) u64);

impl Handler<Add> for Counter {
    type Result = u64;

    fn handle(&mut self, Add(number): Add, _: &mut Context<Self>) -> u64 {
        self.0 += number;
        self.0
    }
}

/// Passes a token on, adding its own number, until no hops are left.
struct Link {
    number: u64,
    next: Option<Address<Link>>,
}

impl Actor for Link {
    type Context = Context<Self>;
}

#[derive(Message)]
#[rtype("()")]
struct Connect(Address<Link>);

impl Handler<Connect> for Link {
    type Result = ();

    fn handle(&mut self, Connect(next): Connect, _: &mut Context<Self>) {
        self.next = Some(next);
    }
}

#[derive(Message)]
#[rtype("()")]
struct Token {
    hops_left: u64,
    sum: u64,
    done: oneshot::Sender<u64>,
}

impl Handler<Token> for Link {
    type Result = ();

    fn handle(&mut self, Token { hops_left, sum, done }: Token, _: &mut Context<Self>) {
        let sum = sum + self.number;
        let next = self.next.as_ref().unwrap();
        match hops_left - 1 {
            0 => done.send(sum).unwrap(),
            hops_left => next.try_tell(Token { hops_left, sum, done }).unwrap(),
        }
    }
}

pub(super) struct Local {
    actors: Actors,
    /// The last one, for further rounds.
    ring: Vec<Address<Link>>,
}

impl Local {
    pub(super) fn new(actors: Actors) -> Self {
        Self { actors, ring: Vec::new() }
    }

    pub(super) async fn obey(&mut self, order: &WorkOrder) -> Option<Vec<f64>> {
        Some(match order.parts() {
            ("tell", &[count]) => vec![self.tell(count, 0).await],
            ("tell_threads", &[count]) => vec![self.tell(count, 1).await],
            ("tell_many", &[count, producers]) => vec![self.tell_many(count, producers).await],
            ("ask", &[count]) => vec![self.ask(count).await],
            ("ring", &[hops, size]) => vec![self.ring(hops, size).await],
            ("spawn", &[count]) => self.spawn(count).await,
            _ => return None,
        })
    }

    async fn counter(&self, scheduler: usize) -> Address<Counter> {
        self.actors.spawn(Spec::unnamed(Counter::default).scheduler(scheduler)).await.unwrap()
    }

    async fn tell(&self, count: u64, scheduler: usize) -> f64 {
        let counter = self.counter(scheduler).await;
        let began = Instant::now();
        for number in 0..count {
            counter.tell(Add(number)).await.unwrap();
        }
        assert_eq!(counter.ask(Add(0)).await.unwrap(), (0..count).sum::<u64>());
        nanos_each(began, count)
    }

    async fn tell_many(&self, count: u64, producers: u64) -> f64 {
        let counter = self.counter(0).await;
        let each = count / producers;
        let began = Instant::now();
        let producer = || {
            let counter = counter.clone();
            async move {
                for number in 0..each {
                    counter.tell(Add(number)).await.unwrap();
                }
            }
        };
        produce(producers, producer).await;
        assert_eq!(counter.ask(Add(0)).await.unwrap(), producers * (0..each).sum::<u64>());
        nanos_each(began, producers * each)
    }

    async fn ask(&self, count: u64) -> f64 {
        let counter = self.counter(0).await;
        let began = Instant::now();
        for sum in 1..=count {
            assert_eq!(counter.ask(Add(1)).await.unwrap(), sum);
        }
        nanos_each(began, count)
    }

    async fn ring(&mut self, hops: u64, size: u64) -> f64 {
        if self.ring.len() as u64 != size {
            self.ring.clear();
            for number in 0..size {
                let spec = Spec::unnamed(move || Link { number, next: None }).scheduler(0);
                self.ring.push(self.actors.spawn(spec).await.unwrap());
            }
            for (link, next) in self.ring.iter().zip(self.ring.iter().cycle().skip(1)) {
                link.ask(Connect(next.clone())).await.unwrap();
            }
        }
        let ((done, sum), began) = (oneshot::channel(), Instant::now());
        self.ring[0].try_tell(Token { hops_left: hops, sum: 0, done }).unwrap();
        assert_eq!(sum.await.unwrap(), hops / size * (0..size).sum::<u64>());
        nanos_each(began, hops)
    }

    async fn spawn(&self, count: u64) -> Vec<f64> {
        let before = resident_bytes("self");
        let began = Instant::now();
        let mut counters = Vec::with_capacity(count as usize);
        for _ in 0..count {
            counters.push(self.counter(0).await);
        }
        let nanos = nanos_each(began, count);
        for counter in &counters {
            assert_eq!(counter.ask(Add(1)).await.unwrap(), 1);
        }
        vec![nanos, (resident_bytes("self") - before) / count as f64]
    }
}
