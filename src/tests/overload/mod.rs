//! A flood, a lost shard or a crowd of waiters costs only its own callers.

#[cfg(feature = "http")]
mod http;
mod services;

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::*;
use crate::{
    actor::CallError,
    entity::{Command, Durable, Effects, State},
    remote::{Envelope, Place, Target},
    workflow::{Context, Signal, Workflow, WorkflowError},
};

const LARGE: usize = 64 * 1024;

const GATE: Workflow<(), ()> = Workflow::new("gate");
const OPEN: Signal<()> = Signal::new("open");

#[derive(Clone, Default, Serialize, Deserialize)]
struct Page {
    numbers: Vec<usize>,
    text: Bytes,
}

impl State for Page {}

/// Notes the number, and replaces the text. The reply is all numbers so far.
#[derive(Message, Serialize, Deserialize)]
#[rtype("Vec<usize>")]
struct Write(usize, Bytes);

impl Command<Write> for Page {
    fn handle(&mut self, Write(number, text): Write, _: &mut Effects<Durable<Self>>) -> Vec<usize> {
        self.numbers.push(number);
        self.text = text;
        self.numbers.clone()
    }
}

async fn gate(ctx: Context, (): ()) -> Result<(), WorkflowError> {
    ctx.signal(OPEN).await
}

fn loaded(seed: u64, nodes: usize, adjust: fn(&mut Config)) -> Cluster {
    let tallies = application(&Witness::default(), adjust);
    Cluster::new(seed, nodes, move |config| {
        let pages = Durable::<Page>::named("page").command::<Write>("write");
        tallies(config).entity(pages).workflow(GATE.runs(gate))
    })
}

fn page(node: &Node, key: impl ToString) -> Address<Durable<Page>> {
    node.sharded(&key.to_string())
}

fn text(bytes: usize) -> Bytes {
    vec![7; bytes].into()
}

/// Begins `count` calls, `gap` apart, and gives their outcomes.
async fn paced<T>(count: usize, gap: Duration, call: impl AsyncFn(usize) -> T) -> Vec<T> {
    let in_turn = async |number: usize| {
        sleep(gap * number as u32).await;
        call(number).await
    };
    join_all((0..count).map(in_turn)).await
}

impl Cluster {
    /// So that writes stay uncommitted for a while.
    fn slow_all_links(&mut self, latency: Duration) {
        for (one, other) in [(0, 1), (0, 2), (1, 2)] {
            self.delay(one, other, latency);
        }
    }
}

/// Five nodes less two, and for each of `key-0` to `key-99` whether its shard has kept its majority.
fn after_losing_two_nodes(seed: u64, adjust: fn(&mut Config)) -> (Cluster, Vec<bool>) {
    let mut cluster = loaded(seed, 5, adjust);
    cluster.fill_cache(0, 100);
    // The copies follow in the background.
    cluster.run_for(secs(1));
    cluster.crash(3);
    cluster.crash(4);
    cluster.run_for(secs(4));
    let is_healthy = cluster.on(0, async |node| {
        let read = async |n| node.cache().get(&format!("key-{n}")).await.is_ok();
        paced(100, Duration::ZERO, read).await
    });
    assert!(is_healthy.contains(&true) && is_healthy.contains(&false));
    (cluster, is_healthy)
}

#[test]
fn calls_to_shards_without_a_majority_leave_a_node_room_for_those_to_the_others() {
    let (mut cluster, is_healthy) = after_losing_two_nodes(6, |_| {});
    let key = |state| format!("key-{}", is_healthy.iter().position(|it| *it == state).unwrap());
    let (healthy, lost) = (key(true), key(false));
    let outcome = cluster.on(0, async move |node| {
        let lost_shard = node.shard_of(&lost);
        let keys = (0..).map(|n: u32| n.to_string()).filter(|it| node.shard_of(it) == lost_shard);
        let remotes = node.runtime().client("").remotes;
        // They count as a gibibyte, and share one body.
        let body = text(4 * LARGE);
        let doomed = keys.take(4096).map(|key| {
            let target = Target { kind: "page".into(), place: Place::Keyed(key.into()) };
            remotes.ask_host(target, Envelope::new("write".into(), body.clone()), None, None)
        });
        let other = async {
            sleep(millis(100)).await;
            tally(&node, &healthy).ask_within(Add(1), secs(1)).await.ok()
        };
        tokio::join!(biased; join_all(doomed), other).1
    });
    assert_eq!(outcome, Some(1));
}

#[test]
fn an_actor_under_a_tenfold_load_answers_four_fifths_of_what_it_can_and_refuses_the_rest() {
    let mut cluster = loaded(1, 3, |_| {});
    let caller = (cluster.leader_of("busy") + 1) % 3;
    let outcomes = cluster.on(caller, async |node| {
        let work = async |_| tally(&node, "busy").ask(Misbehave::Sleep(millis(200))).await;
        paced(1500, millis(20), work).await
    });
    let answered = outcomes.iter().filter(|it| it.is_ok()).count();
    let is_unknown = |it: &&Result<_, _>| matches!(it, Err(CallError::OutcomeUnknown(_)));
    let unknown = outcomes.iter().filter(is_unknown).count();
    assert!(answered >= 120, "{answered} were answered, where there was time for 150");
    assert!(unknown < 30, "{unknown} outcomes are unknown");
}

#[test]
fn a_call_that_waits_long_is_still_answered_while_none_runs_out_of_time() {
    let mut cluster = loaded(2, 3, |_| {});
    let outcomes = cluster.on(0, async |node| {
        let work = async |_| tally(&node, "busy").ask(Misbehave::Sleep(secs(1))).await.is_ok();
        paced(4, millis(1), work).await
    });
    assert_eq!(outcomes, [true; 4]);
}

#[test]
fn waits_for_a_workflow_leave_room_for_the_signal_that_ends_it() {
    let mut cluster = loaded(3, 3, |_| {});
    cluster.on(0, async |node| {
        let workflow = node.workflow(GATE, "crowded");
        workflow.start(&()).await.unwrap();
        let waits = async {
            let results = join_all((0..2500).map(|_| workflow.result())).await;
            assert!(results.iter().all(Result::is_ok));
        };
        let open = async {
            sleep(secs(1)).await;
            workflow.signal(OPEN, &()).await.expect("the signal finds room");
        };
        tokio::join!(biased; waits, open);
    });
}

#[test]
fn a_burst_of_large_commands_takes_turns_and_small_ones_pass_it() {
    let mut cluster = loaded(4, 3, |_| {});
    cluster.on(0, async |node| page(&node, "first").ask(Write(0, text(1))).await.unwrap());
    cluster.slow_all_links(millis(30));
    let (large, small) = cluster.on(0, async |node| {
        let large = async |key| page(&node, key).ask(Write(0, text(LARGE))).await.is_ok();
        let small = async |key| {
            let began = Instant::now();
            let written = page(&node, format!("small-{key}")).ask(Write(0, text(1))).await;
            written.is_ok() && began.elapsed() < secs(1)
        };
        tokio::join!(biased; paced(600, Duration::ZERO, large), paced(50, millis(10), small))
    });
    let failed = |outcomes: Vec<bool>| outcomes.iter().filter(|is_ok| !**is_ok).count();
    assert_eq!((failed(large), failed(small)), (0, 0));
}

#[test]
fn commands_that_wait_for_their_turn_keep_their_order_through_a_failover() {
    for seed in 0..3 {
        let mut cluster = loaded(seed, 3, |_| {});
        cluster.on(0, async |node| page(&node, "first").ask(Write(0, text(1))).await.unwrap());
        let leader = cluster.leader_of("one");
        cluster.slow_all_links(millis(20));
        let writes = cluster.spawn((leader + 1) % 3, async |node| {
            let page = page(&node, "one");
            for number in 0..60 {
                let bytes = if number % 3 == 0 { 1 } else { LARGE };
                page.tell(Write(number, text(bytes))).await.unwrap();
            }
            page.ask_within(Write(60, text(1)), secs(9)).await.unwrap()
        });
        cluster.run_for(millis(150));
        cluster.crash(leader);
        assert_eq!(cluster.join(writes), Vec::from_iter(0..=60), "seed {seed}");
    }
}
