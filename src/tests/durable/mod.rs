//! Durable entities, on a small bank.

mod commands;
mod feed;
mod messages;
mod nearby;
mod parking;
mod pressure;
mod reminders;
mod versions;

use futures_util::future::join_all;

use super::*;
use crate::{
    actor::{CallError, Reason},
    entity::{Decide, Effects, EntitySpec, EventSourced, Sourced, State},
    shard::Table,
};

thread_local! {
    /// A test's whole cluster runs on its thread.
    static IS_FIXED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

#[derive(Default, Serialize, Deserialize)]
struct Account {
    balance: i64,
    /// Every amount, in order.
    history: Vec<i64>,
}

type Bank = Sourced<Account>;

impl State for Account {}

impl EventSourced for Account {
    type Event = i64;

    fn apply(&mut self, amount: &i64) {
        self.balance += amount;
        self.history.push(*amount);
    }
}

#[derive(Debug, Clone, PartialEq, Message, Serialize, Deserialize)]
#[rtype("Result<i64, String>")]
enum Order {
    /// Refused if it would overdraw the account. Replies with the balance.
    Add(i64),
    Balance,
    /// Takes out whatever is there.
    Empty,
    Close,
    Transfer(String, i64),
    /// Emits an event, sends a message, and then panics.
    Panic,
    Remind(String, Duration, Box<Order>),
    Every(Duration),
    /// Adds the ticks that it stands for.
    Tick,
    Cancel(String),
    Send(String, Box<Order>),
    /// Panics, until the test has [fixed](IS_FIXED) the code. Then it adds.
    Buggy(i64),
    /// The order, in a larger message.
    Padded(String, Box<Order>),
    /// Sends an `Add(1)` that is padded by so many bytes.
    SendPadded(String, usize),
}

#[derive(Debug, Message, Serialize, Deserialize)]
#[rtype("Vec<i64>")]
struct History;

impl Decide<Order> for Account {
    fn decide(&self, order: Order, effects: &mut Effects<Bank>) -> Result<i64, String> {
        match order {
            Order::Add(amount) if self.balance + amount < 0 => return Err("overdrawn".into()),
            Order::Add(amount) => {
                effects.emit(amount);
                return Ok(self.balance + amount);
            }
            Order::Transfer(_, amount) if self.balance < amount => return Err("overdrawn".into()),
            Order::Transfer(to, amount) => {
                effects.emit(-amount);
                effects.send::<Bank, _>(&to, Order::Add(amount));
            }
            Order::Panic => {
                effects.emit(1_000_000);
                effects.send::<Bank, _>("bystander", Order::Add(1));
                crate::sim::inject_panic();
            }
            Order::Remind(name, delay, order) => effects.remind(&name, delay, *order),
            Order::Every(period) => effects.remind_every("tick", period, Order::Tick),
            Order::Tick => effects.emit(1 + effects.missed() as i64),
            Order::Cancel(name) => effects.cancel_reminder(&name),
            Order::Send(to, order) => effects.send::<Bank, _>(&to, *order),
            Order::Buggy(amount) if IS_FIXED.get() => effects.emit(amount),
            Order::Buggy(_) => crate::sim::inject_panic(),
            Order::SendPadded(to, bytes) => {
                effects.send::<Bank, _>(&to, padded(bytes, Order::Add(1)))
            }
            Order::Padded(_, order) => return self.decide(*order, effects),
            Order::Empty if self.balance > 0 => effects.emit(-self.balance),
            Order::Close => effects.delete(),
            Order::Balance | Order::Empty => {}
        }
        Ok(self.balance)
    }
}

impl Decide<History> for Account {
    fn decide(&self, _: History, _: &mut Effects<Bank>) -> Vec<i64> {
        self.history.clone()
    }
}

fn accounts() -> EntitySpec<Bank> {
    Bank::named("account").command::<Order>("order").command::<History>("history")
}

fn bank_with(seed: u64, nodes: usize, adjust: fn(EntitySpec<Bank>) -> EntitySpec<Bank>) -> Cluster {
    Cluster::new(seed, nodes, move |mut config| {
        (config.cluster.shards, config.entities.key_retention) = (6, secs(20));
        Node::builder(config).entity(adjust(accounts().snapshot_every(10).passivate_after(secs(2))))
    })
}

fn bank(seed: u64, nodes: usize) -> Cluster {
    bank_with(seed, nodes, |accounts| accounts)
}

fn send(to: &str, order: Order) -> Order {
    Order::Send(to.into(), Box::new(order))
}

fn padded(bytes: usize, order: Order) -> Order {
    Order::Padded("x".repeat(bytes), Box::new(order))
}

fn account(node: &Node, key: &str) -> Address<Bank> {
    node.sharded(key)
}

impl Cluster {
    fn order(&mut self, from: usize, key: &'static str, order: Order) -> i64 {
        self.on(from, async move |node| account(&node, key).ask(order).await.unwrap().unwrap())
    }

    fn history(&mut self, key: &'static str) -> Vec<i64> {
        self.on(self.running()[0], async move |node| {
            account(&node, key).ask(History).await.unwrap()
        })
    }

    /// The records of `table`, over all shards that are served.
    fn records(&mut self, table: Table) -> usize {
        let count = async move |node: Node| {
            let mut count = 0;
            for lease in
                node.shards().roster().unwrap().shards().filter_map(|it| node.shards().serving(it))
            {
                lease.settled().await.unwrap();
                count += lease.state().scan(table, &[], usize::MAX).unwrap().len();
            }
            count
        };
        self.running().into_iter().map(|node| self.on(node, count)).sum()
    }

    fn crash_and_restart_all(&mut self, down_for: Duration) {
        let nodes = self.running();
        nodes.iter().for_each(|&node| self.crash(node));
        self.run_for(down_for);
        nodes.iter().for_each(|&node| self.restart(node));
        self.wait("all run", |cluster| cluster.running() == nodes);
        self.settle();
    }

    /// Crashes, cuts off and stops `victims` in turn, and lets each come back.
    fn torment(&mut self, victims: [usize; 3]) {
        for (round, node) in victims.into_iter().cycle().take(6).enumerate() {
            let pause = self.rng().u64(100..600);
            self.run_for(millis(pause));
            match round % 4 {
                0 | 3 => self.crash(node),
                1 => self.isolate(node),
                _ => self.shutdown(node),
            }
            self.run_for(millis(1500 + pause));
            self.heal();
            if !self.running().contains(&node) {
                self.restart(node);
            }
            self.on(node, async |node| node.ready(secs(30)).await.unwrap());
            self.run_for(secs(1));
        }
    }
}
