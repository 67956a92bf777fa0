//! A new service, written on the runtime alone, has request keys, timers, messages and failover.

use std::sync::Arc;

use super::*;
use crate::{
    actor::{Failure, Reason},
    codec::cbor::Record,
    remote::Place,
    runtime::{
        Answer, DurableMessage, Service, ServiceCall, ServiceThread, Timeline, Transaction,
        unreadable,
    },
    shard::Table,
};

const ADDRESS: &str = "$purses";

/// Keeps a purse for each key. A payment leaves one purse at once, and reaches the other later.
struct Purses;

#[derive(Serialize, Deserialize)]
enum PurseRequest {
    /// The reply is the new balance, as for all others.
    Add(i64),
    Pay {
        to: String,
        amount: i64,
        delay_ms: u64,
    },
    Read,
    Panic,
}

#[derive(Default, Serialize, Deserialize)]
struct Purse {
    balance: i64,
    /// When to send it, to whom, and how much.
    payment: Option<(u64, String, i64)>,
}

#[derive(Serialize, Deserialize)]
struct Credit(i64);

impl Record for Purse {}
impl Record for Credit {}

fn change<T>(
    key: &Arc<str>,
    transaction: &mut Transaction,
    work: impl FnOnce(&mut Purse, &mut Transaction) -> T,
) -> Result<T, Failure> {
    let stored_key = Purses::owner(key.clone()).key(&[]);
    let mut purse = transaction.get(Table::Heads, &stored_key)?.unwrap_or_default();
    let output = work(&mut purse, transaction);
    transaction.put(Table::Heads, stored_key, &purse);
    Ok(output)
}

impl Service for Purses {
    const KIND: &'static str = "$purses";

    const ADDRESSES: &'static [&'static str] = &[ADDRESS];

    type Request = PurseRequest;

    async fn handle(
        &mut self,
        call: ServiceCall<'_, PurseRequest>,
        transaction: &mut Transaction,
    ) -> Result<Answer<Self>, Failure> {
        change(call.key, transaction, |purse, transaction| {
            match call.request {
                PurseRequest::Add(amount) => purse.balance += amount,
                PurseRequest::Pay { to, amount, delay_ms } => {
                    let due = transaction.shard().now(Timeline::Date) + delay_ms;
                    let owner = Self::owner(call.key.clone());
                    transaction.move_timer(&owner, Timeline::Date, None, Some(due));
                    purse.balance -= amount;
                    purse.payment = Some((due, to, amount));
                }
                PurseRequest::Read => {}
                PurseRequest::Panic => crate::sim::inject_panic(),
            }
            Answer::now(&purse.balance)
        })
    }

    async fn on_timer(
        &mut self,
        key: &Arc<str>,
        transaction: &mut Transaction,
    ) -> Result<(), Failure> {
        let now = transaction.shard().now(Timeline::Date);
        change(key, transaction, |purse, transaction| {
            if let Some((due, to, amount)) = purse.payment.take_if(|(due, ..)| *due <= now) {
                transaction.move_timer(&Self::owner(key.clone()), Timeline::Date, Some(due), None);
                let credit = DurableMessage::new(
                    Self::owner(to.into()),
                    "credit".into(),
                    Credit(amount).to_record(),
                );
                transaction.send(&Self::owner(key.clone()), credit);
            }
        })
    }

    async fn on_message(
        &mut self,
        message: DurableMessage,
        transaction: &mut Transaction,
    ) -> Result<(), Failure> {
        let Credit(amount) = Credit::from_record(&message.body).map_err(unreadable)?;
        change(&message.key, transaction, |purse, _| purse.balance += amount)
    }
}

fn purses(seed: u64, thread: ServiceThread) -> Cluster {
    Cluster::new(seed, 3, move |mut config| {
        config.cluster.shards = 6;
        Node::builder(config).on_start(async move |node| {
            node.runtime().serve(thread, || Purses);
            Ok::<_, crate::BoxError>(())
        })
    })
}

impl Cluster {
    fn ask_purse(
        &mut self,
        purse: &'static str,
        key: Option<&'static str>,
        request: PurseRequest,
    ) -> Result<i64, Failure> {
        self.on(self.running()[0], async move |node| {
            let client = node.runtime().client(ADDRESS);
            let place = Place::Keyed(purse.into());
            client.ask_with(place, &request, key.map(Arc::from), Duration::ZERO).await
        })
    }
}

const THREADS: [ServiceThread; 2] = [ServiceThread::Lease, ServiceThread::Scheduler("purses")];

#[test]
fn a_request_key_holds_across_a_failover() {
    for thread in THREADS {
        let mut cluster = purses(1, thread);
        assert_eq!(cluster.ask_purse("a", Some("wages"), PurseRequest::Add(100)), Ok(100));
        assert_eq!(cluster.ask_purse("a", None, PurseRequest::Add(1)), Ok(101));
        let leader = cluster.leader_of("a");
        cluster.crash(leader);
        assert_eq!(cluster.ask_purse("a", Some("wages"), PurseRequest::Add(100)), Ok(100));
        let other = cluster.ask_purse("a", Some("wages"), PurseRequest::Add(5));
        assert_eq!(other.map_err(Failure::into_reason), Err(Reason::KeyReused));
        assert_eq!(cluster.ask_purse("a", None, PurseRequest::Read), Ok(101));
    }
}

#[test]
fn a_timer_outlives_its_leader_and_its_message_arrives_once() {
    for thread in THREADS {
        let mut cluster = purses(2, thread);
        assert_ne!(cluster.shard_of("a"), cluster.shard_of("b"));
        let pay = PurseRequest::Pay { to: "b".into(), amount: 30, delay_ms: 10_000 };
        assert_eq!(cluster.ask_purse("a", None, pay), Ok(-30));
        let leader = cluster.leader_of("a");
        cluster.crash(leader);
        cluster.run_for(Duration::from_secs(8));
        assert_eq!(cluster.ask_purse("b", None, PurseRequest::Read), Ok(0));
        cluster.restart(leader);
        cluster.run_for(Duration::from_secs(5));
        assert_eq!(cluster.ask_purse("b", None, PurseRequest::Read), Ok(30));

        let leader = cluster.leader_of("b");
        cluster.crash(leader);
        cluster.run_for(Duration::from_secs(15));
        assert_eq!(cluster.ask_purse("b", None, PurseRequest::Read), Ok(30));
        assert_eq!(cluster.ask_purse("a", None, PurseRequest::Read), Ok(-30));
    }
}

#[test]
fn a_panic_costs_only_its_own_call() {
    for thread in THREADS {
        let mut cluster = purses(3, thread);
        assert_eq!(cluster.ask_purse("a", None, PurseRequest::Add(7)), Ok(7));
        assert!(cluster.ask_purse("a", None, PurseRequest::Panic).is_err());
        assert_eq!(cluster.ask_purse("a", None, PurseRequest::Read), Ok(7));
    }
}
