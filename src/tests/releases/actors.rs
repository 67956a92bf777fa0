//! Sharded actors across releases: the state that they hand over, and their first calls.

use futures_util::future::join_all;

use super::*;
use crate::trace::TraceContext;

/// Version 1 hands over its sum, and version 2 ten times that, so that either would misread the
/// other's. Sums below 1,000 also have the first form.
#[derive(Default)]
struct Score<const VERSION: u32>(u64);

#[derive(Message, Serialize, Deserialize)]
#[rtype("Option<TraceContext>")]
struct WhichTrace;

impl<const VERSION: u32> AsyncActor for Score<VERSION> {}

impl<const VERSION: u32> AsyncHandler<Add> for Score<VERSION> {
    async fn handle(&mut self, Add(number): Add, _: &mut Ctx<Self>) -> u64 {
        self.0 += number;
        self.0
    }
}

impl<const VERSION: u32> AsyncHandler<WhichTrace> for Score<VERSION> {
    async fn handle(&mut self, _: WhichTrace, _: &mut Ctx<Self>) -> Option<TraceContext> {
        TraceContext::current()
    }
}

impl HandOver for Score<1> {
    type State = u64;

    fn hand_over(&mut self) -> Option<u64> {
        Some(self.0)
    }

    fn take_over(&mut self, sum: u64) {
        self.0 = sum;
    }
}

impl HandOver for Score<2> {
    type State = u64;

    const VERSION: u32 = 2;

    fn hand_over(&mut self) -> Option<u64> {
        Some(self.0 * 10)
    }

    fn take_over(&mut self, tenths: u64) {
        self.0 = tenths / 10;
    }

    fn upgrade(old: Stored<'_>) -> Result<u64, BoxError> {
        Ok(old.decode::<u64>()? * 10)
    }

    fn downgrade(tenths: &u64) -> Option<(u32, impl Serialize)> {
        (*tenths < 10_000).then_some((1, *tenths / 10))
    }
}

fn scores<const VERSION: u32>(node: Builder) -> Builder
where
    Score<VERSION>: HandOver,
{
    let protocol = Protocol::<Async<Score<VERSION>>>::new("score")
        .message::<Add>("add")
        .message::<WhichTrace>("trace");
    node.sharded(
        ShardedSpec::new(protocol, |_| Async::new(Score::<VERSION>::default())).hand_over(),
    )
}

#[test]
fn handed_over_state_outlives_an_upgrade_and_a_rollback_until_its_new_form_is_used() {
    let old: Release = scores::<1>;
    let new: Release = scores::<2>;
    let mut fleet = Fleet::new(1, 3, old);
    KEYS.iter().for_each(|key| assert_eq!(fleet.add_to(0, "score", key, 1), Ok(1)));
    for (sum, release) in (2..).zip([new, old, new]) {
        fleet.roll(0..3, release);
        KEYS.iter().for_each(|key| assert_eq!(fleet.add_to(0, "score", key, 1), Ok(sum)));
    }
    assert_eq!(fleet.in_use("actor:score"), Some(1));

    assert_eq!(fleet.add_to(0, "score", "a", 1000), Ok(1004));
    let leader = fleet.leader_of("a");
    fleet.shutdown(leader);
    assert_eq!(fleet.add_to((leader + 1) % 3, "score", "a", 1), Ok(1005));
    fleet.launch(leader, old);
    fleet.assert_refused(leader, "version 2 of actor:score (it reads up to 1)");
}

#[test]
fn a_move_waits_until_the_successor_reads_a_state_without_an_old_form() {
    let mut fleet = Fleet::new(2, 3, scores::<1>);
    fleet.roll(0..2, scores::<2>);
    fleet.led_by(0, "a");
    assert_eq!(fleet.add_to(0, "score", "a", 1000), Ok(1000));
    fleet.led_by(1, "a");
    assert_eq!(fleet.add_to(0, "score", "a", 1), Ok(1001));
    fleet.pin("a", 2);
    fleet.run_for(secs(10));
    assert_eq!(fleet.add_to(0, "score", "a", 1), Ok(1002));
    assert_ne!(fleet.leader_of("a"), 2);
    assert_eq!(fleet.in_use("actor:score"), Some(1));
    fleet.roll([2], scores::<2>);
    assert_eq!((fleet.leader_of("a"), fleet.add_to(0, "score", "a", 1)), (2, Ok(1003)));
}

#[test]
fn a_node_that_stops_gives_its_states_to_one_that_reads_them() {
    let mut fleet = Fleet::new(4, 3, scores::<1>);
    fleet.roll(0..2, scores::<2>);
    // On some shard, the old node is next in line.
    let keys: BTreeMap<_, _> = KEYS.into_iter().map(|key| (fleet.shard_of(key), key)).collect();
    let keys: Vec<_> = keys.into_values().map(|key| fleet.led_by(0, key)).collect();
    keys.iter().for_each(|key| assert_eq!(fleet.add_to(0, "score", key, 1000), Ok(1000)));
    fleet.shutdown(0);
    fleet.run_for(secs(10));
    keys.iter().for_each(|key| assert_eq!(fleet.add_to(1, "score", key, 1), Ok(1001)));
}

#[test]
fn a_state_that_no_node_left_can_read_is_counted_and_not_misread() {
    let mut fleet = Fleet::new(5, 3, scores::<1>);
    fleet.roll([0], scores::<2>);
    fleet.led_by(0, "a");
    assert_eq!(fleet.add_to(0, "score", "a", 1000), Ok(1000));
    fleet.shutdown(0);
    assert_eq!(fleet.add_to(1, "score", "a", 1), Ok(1));
    let nodes = serde_json::to_value(fleet.status(1).nodes).unwrap();
    let lost = nodes.as_array().unwrap().iter().filter_map(|it| it["lost_states"].as_u64());
    assert_eq!(lost.sum::<u64>(), 1);
}

#[test]
fn calls_that_wait_for_a_first_use_keep_their_traces() {
    let mut fleet = Fleet::new(3, 3, first);
    fleet.roll(0..3, |node| scores::<1>(first(node)));
    assert_eq!(fleet.in_use("actor:score"), None);
    let seen = fleet.on(0, async |node| {
        let asks = (1..=16u128).zip(KEYS).map(async |(trace, key)| {
            let context: TraceContext =
                format!("00-{trace:032x}-00000000000000cd-01").parse().unwrap();
            let score = node.sharded::<Async<Score<1>>>(key);
            context.scope(async { score.ask(WhichTrace).await.unwrap() }).await
        });
        join_all(asks).await
    });
    let traces: Vec<_> = seen.iter().map(|it| it.as_ref().map(TraceContext::trace_id)).collect();
    assert_eq!(traces, (1..=16u128).map(Some).collect::<Vec<_>>());
}
