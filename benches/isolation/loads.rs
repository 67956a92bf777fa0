//! The orders that each node carries out. A node's keys begin with its name, but for those that
//! all nodes beset together.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    fmt::Debug,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

use futures_util::future::join_all;
use greenroom::{
    Node,
    actor::CallError,
    entity::Durable,
    workflow::{self, Filter, Status},
};
use tokio::{
    join,
    time::{sleep, timeout},
};

use crate::{
    NODES,
    bank::{self, Account, AccountCommand, BRIEF, LISTENER, NUDGE, POISONED},
    rig::{
        load::{Times, after, open, visit},
        node::Application,
        work::WorkOrder,
    },
};

pub const APPLICATION: Application =
    Application { describe: bank::describe, obey: |node, order| Box::pin(obey(node, order)) };

const SHOP: &str = "shop";
const FLOODED: &str = "flooded";

/// The keys of each kind that a node has for the bystanders, and for harmless load.
const KEYS: u64 = 200;

/// A payment that takes this much longer than the load has never arrived.
const ARRIVAL_PATIENCE: Duration = Duration::from_secs(20);

/// For a backlog to drain, a read to be answered or a listing to end. Within the rig's patience.
const PATIENCE: Duration = Duration::from_secs(100);

/// A load runs for this long before its neighbours are timed, so that its keys are in memory.
const WARM_UP_MILLIS: u64 = 3000;

/// A caller that is refused waits this long.
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// One workflow in so many matches the listings' filter.
const MATCHING_ONE_IN: u64 = 100;

async fn obey(node: &Node, order: &WorkOrder) -> Vec<f64> {
    match order.parts() {
        ("pay_shop", &[payers, rate, millis]) => pay_shop(node, payers, rate, millis).await,
        ("received_by_shop", []) => vec![read(node, SHOP).await.received as f64],
        ("paid_to_shop", &[payers]) => {
            vec![visit(payers, async |at| read(node, &own(node, "payer", at)).await.paid).await]
        }
        ("await_shop", &[paid]) => await_shop(node, paid).await,
        ("arrivals", &[of_all_nodes]) => arrivals(node, of_all_nodes / NODES).await,
        ("prepare_neighbours", []) => prepare_neighbours(node).await,
        ("neighbours", &[hostile, load_rate, rate, millis]) => {
            neighbours(node, hostile == 1, load_rate, rate, millis).await
        }
        ("run_workflows", &[count]) => vec![run_workflows(node, count).await],
        ("write", &[rate, millis]) => vec![write(node, rate, after(millis), &Cell::new(0)).await],
        ("list", &[listings, matching, rate]) => list(node, listings, matching, rate).await,
        _ => order.refuse(),
    }
}

fn own(node: &Node, kind: &str, number: u64) -> String {
    format!("{}-{kind}-{number}", node.name())
}

fn count(counter: &Cell<u64>, happened: bool) -> u64 {
    counter.replace(counter.get() + u64::from(happened))
}

/// Of what [`open`] gives.
fn p99_millis(figures: &[f64]) -> f64 {
    figures[3] / 1e3
}

async fn ask(node: &Node, key: &str, command: AccountCommand) -> Result<Account, CallError<()>> {
    let asked = node.sharded::<Durable<Account>>(key).ask(command).await;
    asked.map_err(|error| error.map_message(drop))
}

async fn insist<T, E: Debug>(call: impl AsyncFn() -> Result<T, E>) -> T {
    let began = Instant::now();
    loop {
        match call().await {
            Ok(reply) => return reply,
            Err(error) => assert!(began.elapsed() < PATIENCE, "a call keeps failing: {error:?}"),
        }
        sleep(RETRY_AFTER).await;
    }
}

async fn read(node: &Node, key: &str) -> Account {
    insist(async || ask(node, key, AccountCommand::Get).await).await
}

/// Timed payments between the bystanders' accounts. Gives their number, the same on every node.
async fn pay_others(node: &Node, rate: u64, millis: u64) -> f64 {
    let began = SystemTime::now();
    let sent = Cell::new(0);
    let pay = async |_| {
        let number = count(&sent, true);
        let due = Some(began + Duration::from_secs_f64(number as f64 / rate as f64));
        let to = own(node, "receiver", number * 7 % KEYS);
        // One that fails shows as one that has not arrived.
        _ = ask(node, &own(node, "sender", number % KEYS), AccountCommand::Pay { to, due }).await;
    };
    open(rate, after(millis), pay).await[0]
}

/// How many of this node's timed payments have arrived; then p50, p99 and the longest, in
/// milliseconds. One that has not arrived counts as slower than any that has.
async fn arrivals(node: &Node, sent: u64) -> Vec<f64> {
    let began = Instant::now();
    let delays = loop {
        let delays = RefCell::new(Vec::new());
        let collect = async |at| {
            let account = read(node, &own(node, "receiver", at)).await;
            delays.borrow_mut().extend(account.delays.into_iter().map(Duration::from_micros));
            account.received
        };
        let arrived = visit(KEYS, collect).await as u64;
        assert!(arrived <= sent, "{arrived} payments have arrived, of {sent}");
        if arrived == sent || began.elapsed() > ARRIVAL_PATIENCE {
            break delays.into_inner();
        }
        sleep(RETRY_AFTER).await;
    };
    let never = delays.iter().copied().fold(ARRIVAL_PATIENCE, Duration::max);
    let mut times = Times::default();
    for at in 0..sent as usize {
        times.record(delays.get(at).copied().unwrap_or(never));
    }
    let millis = times.figures().into_iter().skip(2).map(|micros| micros / 1e3);
    [delays.len() as f64].into_iter().chain(millis).collect()
}

/// The payments to the shop that were accepted, refused and of unknown outcome; then the others.
async fn pay_shop(node: &Node, payers: u64, rate: u64, millis: u64) -> Vec<f64> {
    let end = Instant::now() + Duration::from_millis(millis);
    let [accepted, refused, unknown] = [(); 3].map(|()| Cell::new(0));
    let payer = async |at| {
        let key = own(node, "payer", at);
        while Instant::now() < end {
            match ask(node, &key, AccountCommand::Pay { to: SHOP.into(), due: None }).await {
                Ok(_) => _ = count(&accepted, true),
                Err(CallError::OutcomeUnknown(_)) => _ = count(&unknown, true),
                Err(CallError::NotDelivered(..)) => {
                    count(&refused, true);
                    sleep(RETRY_AFTER).await;
                }
            }
        }
    };
    // The payers share a task, and must not share one task's budget.
    let flood = tokio::task::unconstrained(join_all((0..payers).map(payer)));
    let (_, others) = join!(flood, pay_others(node, rate, millis));
    vec![accepted.get() as f64, refused.get() as f64, unknown.get() as f64, others]
}

/// What the shop has received in the end.
async fn await_shop(node: &Node, paid: u64) -> Vec<f64> {
    let began = Instant::now();
    loop {
        let received = read(node, SHOP).await.received;
        if received >= paid || began.elapsed() > PATIENCE {
            return vec![received as f64];
        }
        sleep(RETRY_AFTER).await;
    }
}

/// Starts the listeners, and makes the first payment, which puts its formats to use.
async fn prepare_neighbours(node: &Node) -> Vec<f64> {
    let start = async |id: &str| match node.workflow(LISTENER, id).start(&()).await {
        Err(workflow::Error::AlreadyStarted) => Ok(()),
        started => started,
    };
    let start_two = async |at| {
        insist(async || start(&own(node, "listener", at)).await).await;
        insist(async || start(&own(node, "harmless", at)).await).await;
        2
    };
    insist(async || start(FLOODED).await).await;
    let pay = || AccountCommand::Pay { to: SHOP.into(), due: None };
    insist(async || ask(node, SHOP, pay()).await).await;
    vec![visit(KEYS, start_two).await]
}

/// Of each ten calls of the load, one pays the poisoned account, two signal the flooded workflow,
/// five pay the shop and two write to it. Harmless load makes the same calls to many keys.
///
/// Gives the load's calls and those accepted; then the bystanders' payments, their other calls that
/// failed, and the p99 of their writes and of their signals.
async fn neighbours(
    node: &Node,
    is_hostile: bool,
    load_rate: u64,
    rate: u64,
    millis: u64,
) -> Vec<f64> {
    let [offered, accepted, failed, signalled] = [(); 4].map(|()| Cell::new(0));
    let load = async |_| {
        let number = count(&offered, true);
        let target = |beset: &str| match is_hostile {
            true => beset.to_owned(),
            false => own(node, "harmless", fastrand::u64(..KEYS)),
        };
        let pay = async |kind: &str, to: String| {
            let payer = own(node, kind, fastrand::u64(..KEYS));
            ask(node, &payer, AccountCommand::Pay { to, due: None }).await.is_ok()
        };
        let is_accepted = match number % 10 {
            0 => pay("poisoner", target(POISONED)).await,
            1 | 6 => node.workflow(LISTENER, &target(FLOODED)).signal(NUDGE, &()).await.is_ok(),
            3 | 8 => ask(node, &target(SHOP), AccountCommand::Write).await.is_ok(),
            _ => pay("payer", target(SHOP)).await,
        };
        count(&accepted, is_accepted);
    };
    let signal = async |_| {
        let id = own(node, "listener", count(&signalled, true) % KEYS);
        count(&failed, node.workflow(LISTENER, &id).signal(NUDGE, &()).await.is_err());
    };
    let bystanders = async {
        sleep(Duration::from_millis(WARM_UP_MILLIS)).await;
        join!(
            pay_others(node, rate, millis),
            write(node, rate, after(millis), &failed),
            open(rate, after(millis), signal),
        )
    };
    let (_, (payments, writes, signals)) =
        join!(open(load_rate, after(WARM_UP_MILLIS + millis), load), bystanders);
    let [offered, accepted, failed] = [offered, accepted, failed].map(|it| it.get() as f64);
    vec![offered, accepted, payments, failed, writes, p99_millis(&signals)]
}

/// Writes to the bystanders' accounts, and gives the p99 in milliseconds.
async fn write(
    node: &Node,
    rate: u64,
    is_over: impl Fn(Duration) -> bool + Send + 'static,
    failed: &Cell<u64>,
) -> f64 {
    let write = async |_| {
        let key = own(node, "writer", fastrand::u64(..KEYS));
        count(failed, ask(node, &key, AccountCommand::Write).await.is_err());
    };
    p99_millis(&open(rate, is_over, write).await)
}

/// Runs workflows to their end, and gives the number that failed.
async fn run_workflows(node: &Node, count: u64) -> f64 {
    let run = async |at: u64| {
        let handle = node.workflow(BRIEF, &own(node, "brief", at));
        let ended = |outcome| match outcome {
            Ok(()) => Ok(0),
            Err(workflow::Error::Failed(_)) => Ok(1),
            Err(error) => Err(error),
        };
        insist(async || match handle.run(&at.is_multiple_of(MATCHING_ONE_IN)).await {
            Err(workflow::Error::AlreadyStarted) => ended(handle.result().await),
            outcome => ended(outcome),
        })
        .await
    };
    visit(count, run).await
}

/// The listings that did not end, those that were wrong, the pages that failed and the writes that
/// did; then the seconds of the slowest listing, and the p99 of writes meanwhile.
async fn list(node: &Node, listings: u64, matching: u64, rate: u64) -> Vec<f64> {
    let [unfinished, wrong, refusals, failed] = [(); 4].map(|()| Cell::new(0));
    let filter = Filter::default().status(Status::Failed);
    let all_pages = async || {
        let mut found = Vec::new();
        let mut after = None;
        loop {
            let Ok(page) = node.workflows().list(&filter, after.as_deref(), 1000).await else {
                count(&refusals, true);
                sleep(RETRY_AFTER).await;
                continue;
            };
            found.extend(page.workflows);
            after = page.next;
            if after.is_none() {
                return found;
            }
        }
    };
    let listing = async |_| {
        let Ok(found) = timeout(PATIENCE, all_pages()).await else {
            return count(&unfinished, true);
        };
        let failed = found.iter().filter(|it| it.status == Status::Failed);
        let distinct: BTreeSet<_> = failed.map(|it| &it.id).collect();
        count(&wrong, [found.len(), distinct.len()] != [matching as usize; 2])
    };
    let have_ended = Arc::new(AtomicBool::new(false));
    let listed = async {
        let began = Instant::now();
        join_all((0..listings).map(listing)).await;
        have_ended.store(true, Relaxed);
        began.elapsed().as_secs_f64()
    };
    let is_over = {
        let have_ended = have_ended.clone();
        move |_| have_ended.load(Relaxed)
    };
    let (slowest, p99) = join!(listed, write(node, rate, is_over, &failed));
    let counts = [unfinished, wrong, refusals, failed].map(|it| it.get() as f64);
    [&counts[..], &[slowest, p99]].concat()
}
