//! What is held back while some node lacks it.

use super::*;
use crate::{
    entity::{Decide, EventSourced, Sourced},
    jobs::{self, QueueSpec},
    workflow::{self, Activity, BlockCause, Context, Signal, Workflow, WorkflowError},
};

#[test]
fn a_new_type_is_refused_everywhere_until_the_last_node_has_it() {
    let mut fleet = Fleet::new(1, 3, first);
    fleet.roll(0..2, with_coupons);
    for (via, key) in (0..3).cycle().zip(KEYS) {
        assert_eq!(fleet.add_to(via, "coupon", key, 1), Err(lacked("entity:coupon", "c")));
        assert_eq!(fleet.add_to(via, "number", key, 1), Ok(1));
    }
    let status = fleet.format("entity:coupon").unwrap();
    assert_eq!((status.in_use, status.newest, status.lacking), (None, Some(1), vec![name(2)]));

    fleet.roll([2], with_coupons);
    assert_eq!(fleet.in_use("entity:coupon"), None);
    // The first calls wait for the record, and keep their order.
    let sums = fleet.on(0, async |node| {
        let coupon = node.sharded::<Durable<Coupon>>("a");
        futures_util::future::join_all((0..50).map(|_| coupon.ask(Add(1)))).await
    });
    assert!(sums.into_iter().map(Result::unwrap).eq(1..=50));
    assert_eq!(fleet.in_use("entity:coupon"), Some(1));
}

#[test]
fn a_release_that_keeps_the_old_form_is_always_available_and_can_be_rolled_back() {
    let second: Release = |node| node.entity(adding::<Text<true>>("number"));
    let mut fleet = Fleet::new(2, 3, first);
    let steps = [second, first, second].into_iter().flat_map(|it| [(0, it), (1, it), (2, it)]);
    for (sum, (node, release)) in (1..).zip(steps) {
        fleet.roll([node], release);
        KEYS.iter().for_each(|key| assert_eq!(fleet.add_to(0, "number", key, 1), Ok(sum)));
    }
    assert_eq!(fleet.in_use("entity:number"), Some(1));

    assert_eq!(fleet.add_to(0, "number", "a", 1000), Ok(1009));
    assert_eq!(fleet.in_use("entity:number"), Some(2));
    fleet.shutdown(1);
    fleet.launch(1, first);
    fleet.assert_refused(1, "version 2 of entity:number (it reads up to 1)");
}

#[test]
fn without_the_old_form_writes_wait_for_the_upgrade_and_reads_go_on() {
    let second: Release = |node| node.entity(adding::<Text<false>>("number"));
    let mut fleet = Fleet::new(3, 3, first);
    KEYS.iter().for_each(|key| assert_eq!(fleet.add_to(0, "number", key, 5), Ok(5)));
    fleet.roll([0], second);
    let key = fleet.led_by(0, "a");
    let refusal = lacked("version 2 of entity:number", "b, c");
    assert_eq!(fleet.add_to(1, "number", key, 1), Err(refusal));
    assert_eq!(fleet.add_to(1, "number", key, 0), Ok(5));
    fleet.roll(1..3, second);
    assert_eq!(fleet.add_to(1, "number", key, 1), Ok(6));
}

/// Its events of version 2 are text, and those below 1,000 also have the first form.
#[derive(Default, Serialize, Deserialize)]
struct Sum<const VERSION: u32>(u64);

impl<const VERSION: u32> State for Sum<VERSION> {}

impl EventSourced for Sum<1> {
    type Event = u64;

    fn apply(&mut self, number: &u64) {
        self.0 += number;
    }
}

impl EventSourced for Sum<2> {
    type Event = String;

    const EVENT_VERSION: u32 = 2;

    fn apply(&mut self, text: &String) {
        self.0 += text.parse::<u64>().unwrap();
    }

    fn upgrade_event(old: Stored<'_>) -> Result<String, BoxError> {
        Ok(old.decode::<u64>()?.to_string())
    }

    fn downgrade_event(text: &String) -> Option<(u32, impl Serialize)> {
        text.parse::<u64>().ok().filter(|it| *it < 1000).map(|number| (1, number))
    }
}

impl<const VERSION: u32> Decide<Add> for Sum<VERSION>
where
    Self: EventSourced<Event: std::str::FromStr>,
{
    fn decide(&self, Add(number): Add, effects: &mut Effects<Sourced<Self>>) -> u64 {
        effects.emit(number.to_string().parse().ok().unwrap());
        self.0 + number
    }
}

#[test]
fn events_are_stored_in_the_old_form_where_they_have_one() {
    let old: Release = |it| it.entity(Sourced::<Sum<1>>::named("sum").command::<Add>("add"));
    let new: Release = |it| it.entity(Sourced::<Sum<2>>::named("sum").command::<Add>("add"));
    let mut fleet = Fleet::new(4, 3, old);
    fleet.roll([0], new);
    let key = fleet.led_by(0, "a");
    assert_eq!((fleet.add_to(0, "sum", key, 1), fleet.add_to(0, "sum", key, 2)), (Ok(1), Ok(3)));
    assert_eq!(fleet.add_to(0, "sum", key, 1000), Err(lacked("version 2 of events:sum", "b, c")));
    fleet.roll([0], old);
    assert_eq!(fleet.add_to(0, "sum", key, 4), Ok(7));
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Later(u64);

impl Command<Later> for Number {
    fn handle(&mut self, Later(number): Later, effects: &mut Effects<Durable<Self>>) -> u64 {
        match number {
            0 => self.0 += 100,
            _ => effects.send::<Durable<Number>, _>("b", Later(0)),
        }
        self.0
    }
}

#[test]
fn a_new_command_binds_the_cluster_only_once_it_is_stored() {
    let second: Release = |it| it.entity(adding::<Number>("number").command::<Later>("later"));
    let mut fleet = Fleet::new(5, 3, first);
    fleet.roll([0], second);
    let shard = fleet.shard_of("a");
    let elsewhere = KEYS.into_iter().find(|key| fleet.shard_of(key) != shard).unwrap();
    let new = fleet.led_by(0, "a");
    let old = fleet.led_by(1, elsewhere);
    let refusal = Err(lacked("command:number/later", "b, c"));
    assert_eq!(fleet.call(0, ("number", new), "later", 0), Ok(100));
    assert_eq!(fleet.call(0, ("number", old), "later", 0), refusal);
    assert_eq!(fleet.call(0, ("number", new), "later", 1), refusal);

    fleet.roll(1..3, second);
    assert_eq!(fleet.in_use("command:number/later"), None);
    let before = fleet.add_to(0, "number", "b", 0).unwrap();
    fleet.call(0, ("number", "a"), "later", 1).unwrap();
    fleet.run_for(secs(1));
    assert_eq!(fleet.add_to(0, "number", "b", 0), Ok(before + 100));
    assert_eq!(fleet.in_use("command:number/later"), Some(1));
}

impl Command<Later> for Text<false> {
    fn handle(&mut self, _: Later, effects: &mut Effects<Durable<Self>>) -> u64 {
        self.0 = "1".into();
        effects.send::<Durable<Self>, _>("b", Later(0));
        1
    }
}

#[test]
fn a_refused_command_puts_nothing_to_use() {
    let mut fleet = Fleet::new(9, 3, first);
    fleet.roll(1..3, |it| it.entity(adding::<Text<false>>("number")));
    fleet.roll([0], |it| it.entity(adding::<Text<false>>("number").command::<Later>("later")));
    let key = fleet.led_by(0, "a");
    let refusal = Err(lacked("command:number/later", "b, c"));
    assert_eq!(fleet.call(0, ("number", key), "later", 1), refusal);
    fleet.run_for(secs(1));
    assert_eq!(fleet.in_use("entity:number"), Some(1));

    assert_eq!(fleet.add_to(0, "number", key, 1), Ok(1));
    assert_eq!(fleet.in_use("entity:number"), Some(2));
}

#[test]
fn a_new_singleton_starts_when_the_last_node_has_it() {
    thread_local!(static WITNESS: Witness = Witness::default());
    let second: Release = |node| node.sharded(WITNESS.with(tallies).always_on("boss"));
    let starts = || WITNESS.with(|it| it.of("boss").activations);
    let mut fleet = Fleet::new(6, 3, |node| node);
    let leader = fleet.leader_of("boss");
    fleet.roll([leader, (leader + 1) % 3], second);
    let last = (leader + 2) % 3;
    assert_eq!(
        fleet.add_to(leader, "tally", "boss", 1),
        Err(lacked("actor:tally", name(last).as_str()))
    );
    assert_eq!(starts(), 0);
    fleet.roll([last], second);
    fleet.wait("it starts without a message", |_| starts() == 1);
    fleet.wait("that is its first use", |cluster| {
        let formats = cluster.status(last).formats;
        formats.iter().any(|it| it.name == "actor:tally" && it.in_use == Some(1))
    });
}

#[test]
fn jobs_of_a_new_queue_or_version_wait_for_the_last_node() {
    let old: Release = |node| node.queue(QueueSpec::<u64>::new("mail"));
    let new: Release = |node| {
        node.queue(QueueSpec::<u64>::new("mail").version(2)).queue(QueueSpec::<u64>::new("post"))
    };
    let enqueue = |fleet: &mut Fleet, via, queue: &'static str| match fleet
        .on(via, async move |node| node.queue::<u64>(queue).unwrap().enqueue(&1).await)
    {
        Ok(_) => Ok(()),
        Err(jobs::Error::Call(CallError::NotDelivered((), reason))) => Err(reason),
        Err(other) => panic!("{other}"),
    };
    let mut fleet = Fleet::new(7, 3, old);
    fleet.roll([0], new);
    assert_eq!(enqueue(&mut fleet, 0, "post"), Err(lacked("queue:post", "b, c")));
    assert_eq!(enqueue(&mut fleet, 0, "mail"), Err(lacked("version 2 of queue:mail", "b, c")));
    assert_eq!(enqueue(&mut fleet, 1, "mail"), Ok(()));

    let prepared: Release = |node| node.queue(QueueSpec::<u64>::new("mail").reads_version(2));
    fleet.roll(1..3, prepared);
    assert_eq!((enqueue(&mut fleet, 1, "mail"), fleet.in_use("queue:mail")), (Ok(()), Some(1)));
    assert_eq!((enqueue(&mut fleet, 0, "mail"), fleet.in_use("queue:mail")), (Ok(()), Some(2)));
}

const FLOW: Workflow<bool, String> = Workflow::new("flow");
const FRESH: Workflow<(), ()> = Workflow::new("fresh");
const STAMP: Activity<(), String> = Activity::new("stamp").attempts(1);
const GO: Signal<()> = Signal::new("go");

async fn old_flow(ctx: Context, _: bool) -> Result<String, WorkflowError> {
    ctx.signal(GO).await.map(|()| "plain".into())
}

/// A `careless` run uses the new activity without a patch.
async fn new_flow(ctx: Context, is_careless: bool) -> Result<String, WorkflowError> {
    match is_careless || ctx.patched("stamp") {
        true => ctx.activity(STAMP, &()).await,
        false => old_flow(ctx, false).await,
    }
}

#[test]
fn workflows_take_no_new_step_until_the_last_node_can() {
    let old: Release = |node| node.workflow(FLOW.runs(old_flow));
    let new: Release = |node| {
        node.workflow(FLOW.runs(new_flow).patch("stamp"))
            .workflow(FRESH.runs(async |_, ()| Ok(())))
            .activity(STAMP, async |_, ()| Ok("stamped".to_owned()))
    };
    let mut fleet = Fleet::new(8, 3, old);
    let ids = ["flow/1", "flow/2", "flow/3"];
    let leaders = ids.map(|id| fleet.leader_of(id));
    let last = (0..3).find(|node| !leaders[..2].contains(node)).unwrap();
    let others: Vec<_> = (0..3).filter(|node| *node != last).collect();
    fleet.roll(others.clone(), new);

    let (refused, blockage) = fleet.on(others[0], async |node| {
        node.workflow(FLOW, "1").start(&false).await.unwrap();
        node.workflow(FLOW, "2").start(&true).await.unwrap();
        let refused = node.workflow(FRESH, "1").start(&()).await;
        (refused, node.workflow(FLOW, "2").describe().await.unwrap().blockage.unwrap())
    });
    let Err(workflow::Error::Call(CallError::NotDelivered((), reason))) = refused else { panic!() };
    assert_eq!(reason, lacked("workflow:fresh", name(last).as_str()));
    assert_eq!(blockage.cause, BlockCause::AwaitsUpgrade);
    assert!(blockage.detail.contains("activity:stamp"), "{blockage}");

    // Once the old node is retired no lead moves, so the blocked run must look again by itself.
    fleet.crash(last);
    fleet.on(others[0], async move |node| {
        node.drain_to_fewer_replicas(&name(last)).await.unwrap().finished().await.unwrap();
    });
    fleet.run_for(secs(6));
    let results = fleet.on(others[0], async |node| {
        node.workflow(FLOW, "1").signal(GO, &()).await.unwrap();
        node.workflow(FLOW, "3").start(&false).await.unwrap();
        node.workflow(FRESH, "1").run(&()).await.unwrap();
        let result = async |id| node.workflow(FLOW, id).result().await.unwrap();
        [result("1").await, result("2").await, result("3").await]
    });
    assert_eq!(results, ["plain", "stamped", "stamped"]);
    assert_eq!(fleet.in_use("patch:flow/stamp"), Some(1));
}

#[test]
fn a_turn_that_is_put_off_puts_nothing_to_use() {
    let old: Release = |node| node.workflow(FLOW.runs(old_flow));
    let patched: Release = |node| node.workflow(FLOW.runs(new_flow).patch("stamp"));
    let whole: Release = |node| {
        node.workflow(FLOW.runs(new_flow).patch("stamp"))
            .activity(STAMP, async |_, ()| Ok("stamped".to_owned()))
    };
    let mut fleet = Fleet::new(10, 3, old);
    fleet.roll(1..3, patched);
    fleet.roll([0], whole);
    fleet.led_by(0, "flow/1");
    fleet.on(0, async |node| {
        node.workflow(FLOW, "1").start(&false).await.unwrap();
    });
    fleet.run_for(secs(1));
    let blockage =
        fleet.on(0, async |node| node.workflow(FLOW, "1").describe().await.unwrap().blockage);
    assert_eq!(blockage.unwrap().cause, BlockCause::AwaitsUpgrade);
    assert_eq!(fleet.in_use("patch:flow/stamp"), None);
}
