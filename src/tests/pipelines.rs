//! Pipelines across nodes.

use futures_util::stream;
use tokio::time::sleep;

use super::*;
use crate::{
    actor::Spec,
    pipeline::{PipelineSpec, Producer, Rejection, Stage},
    pool::PoolSpec,
    routing::RouteSpec,
    sim::{Probe, Scenario, Simulation, scenario::built_in},
};

/// Can be each kind of stage.
struct Hand(NodeName, Probe<(NodeName, u64)>);

/// Ten numbers from this one on, up to 200.
#[derive(Message, Serialize, Deserialize)]
#[rtype("Vec<Work>")]
struct Fetch(u64);

#[derive(Clone, Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Work(u64);

impl AsyncActor for Hand {}

impl AsyncHandler<Fetch> for Hand {
    async fn handle(&mut self, Fetch(from): Fetch, _: &mut Ctx<Self>) -> Vec<Work> {
        (from..200).take(10).map(Work).collect()
    }
}

impl AsyncHandler<Work> for Hand {
    async fn handle(&mut self, Work(number): Work, _: &mut Ctx<Self>) -> u64 {
        self.1.record((self.0.clone(), number));
        sleep(millis(100)).await;
        number
    }
}

/// Nodes `b` and `c` run the pool `hands`, and `b` the actor `source`.
fn three_nodes(seed: u64) -> (Cluster, Probe<(NodeName, u64)>) {
    let mut cluster = Cluster::new(seed, 3, |mut config| {
        config.cluster.shards = 6;
        let protocol = Protocol::<Async<Hand>>::new("hand").message::<Fetch>("fetch");
        Node::builder(config).protocol(protocol.message::<Work>("work"))
    });
    let begun = Probe::new();
    (1..3).for_each(|node| staff(&mut cluster, node, &begun));
    (cluster, begun)
}

fn staff(cluster: &mut Cluster, node: usize, begun: &Probe<(NodeName, u64)>) {
    let begun = begun.clone();
    let hand = move || Async::new(Hand(name(node), begun.clone()));
    cluster.on(node, async move |node| {
        node.actors().spawn(Spec::new("source", hand.clone())).await.unwrap();
        node.pools().spawn(PoolSpec::new("hands", hand).workers(4, 4)).await.unwrap();
    });
}

async fn on_hands(node: &Node) -> Stage<Work, u64> {
    let hands = node.routing().router(RouteSpec::<Async<Hand>>::new("hands")).await.unwrap();
    Stage::at("work", hands.address()).concurrency(8, 8)
}

fn into(consumed: &Probe<u64>) -> Stage<u64, ()> {
    let consumed = consumed.clone();
    Stage::new("consume", async move |number| consumed.record(number))
}

#[test]
fn a_producer_and_a_stage_on_a_node_that_crashes_resume_and_lose_nothing() {
    let (mut cluster, begun) = three_nodes(1);
    let consumed = Probe::new();
    let consumer = into(&consumed);
    let run = cluster.spawn(0, async move |node| {
        let producer = Producer::at(node.remote::<Async<Hand>>(&name(1), "source"), Fetch);
        let spec = PipelineSpec::new("p", producer).then(on_hands(&node).await).then(consumer);
        let pipeline = node.pipelines().spawn(spec).await.unwrap();
        assert!(node.pools().status().is_empty(), "a stage's pool is not one of the node's");
        pipeline.finished().await.unwrap()
    });
    cluster.run_for(millis(650));
    cluster.crash(1);
    cluster.run_for(secs(6));
    cluster.restart(1);
    staff(&mut cluster, 1, &begun);
    let status = cluster.join(run);

    assert_eq!(consumed.take_all(), Vec::from_iter(0..200));
    let begun = begun.take_all();
    let retries = status.stages[0].retries;
    assert!(status.producer_failures > 0 && (1..=8).contains(&retries), "{status:?}");
    assert!((201..=208).contains(&begun.len()), "only what was in flight is repeated");
}

#[test]
fn with_one_attempt_a_crash_repeats_nothing_and_hands_back_what_was_in_flight() {
    let (mut cluster, begun) = three_nodes(2);
    let consumed = Probe::new();
    let rejected = Probe::new();
    let consumer = into(&consumed);
    let rejects = rejected.clone();
    let run = cluster.spawn(0, async move |node| {
        let stage = on_hands(&node).await.attempts(1).on_reject(move |Work(number), why| {
            assert!(
                matches!(why, Rejection::Failed(cause) if cause.starts_with("outcome unknown"))
            );
            rejects.record(number);
        });
        let producer = Producer::once(stream::iter((0..100).map(Work)));
        let spec = PipelineSpec::new("p", producer).then(stage).then(consumer);
        node.pipelines().spawn(spec).await.unwrap().finished().await.unwrap()
    });
    cluster.run_for(millis(450));
    cluster.crash(2);
    cluster.join(run);

    let mut begun = Vec::from_iter(begun.take_all().iter().map(|it| it.1));
    let rejected = rejected.take_all();
    begun.sort_unstable();
    assert!(begun.is_sorted_by(|one, next| one < next));
    assert!((1..=8).contains(&rejected.len()));
    assert_eq!(consumed.take_all(), Vec::from_iter((0..100).filter(|it| !rejected.contains(it))));
}

#[test]
fn a_node_that_shuts_down_drains_its_pipelines_first() {
    let (mut cluster, begun) = three_nodes(3);
    let consumed = Probe::new();
    let consumer = into(&consumed);
    let pipeline = cluster.on(0, async move |node| {
        let producer = Producer::new(|from| stream::iter((from..).map(Work)));
        let spec = PipelineSpec::new("p", producer).then(on_hands(&node).await).then(consumer);
        node.pipelines().spawn(spec).await.unwrap()
    });
    cluster.run_for(millis(250));
    cluster.shutdown(0);
    let status = cluster.on(1, async move |_| pipeline.finished().await).unwrap();
    assert_eq!(consumed.take_all(), Vec::from_iter(0..status.produced));
    assert_eq!((begun.take_all().len() as u64, status.settled), (status.produced, status.produced));
    assert!(status.produced > 16);
}

pub(super) fn play(scenario: &str, invariant: &str) {
    let (name, text) = built_in().find(|(name, _)| *name == scenario).unwrap();
    let report = Simulation::default().run(&Scenario::parse(name, text, &[]).unwrap(), 1);
    assert!(report.passed && report.checks.iter().any(|it| it.name == invariant), "{report}");
}

#[test]
fn the_scenario_of_pipelines_passes() {
    play("pipelines", "every_item_is_consumed");
}

#[test]
fn the_scenario_of_partitioned_supervisors_passes() {
    play("partitioned-supervisors", "only_its_partition");
}
