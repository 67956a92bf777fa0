//! Routing to the pools of a cluster.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::*;
use crate::{
    actor::{CallError, Reason},
    pool::PoolSpec,
    routing::{self, Health, HealthSpec, Policy, RouteSpec, Router},
    sim::{Probe, inject_panic},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum WorkerFault {
    Slow(Duration),
    Wedged,
    Panics,
    CheckFails,
    CheckHangs,
}

/// The fault of each node, and every job that began.
#[derive(Clone, Default)]
struct WorkerControls {
    faults: Arc<Mutex<BTreeMap<usize, WorkerFault>>>,
    begun: Probe<(usize, u64)>,
}

impl WorkerControls {
    fn set(&self, node: usize, fault: Option<WorkerFault>) {
        let mut faults = self.faults.lock();
        faults.remove(&node);
        faults.extend(fault.map(|fault| (node, fault)));
    }

    fn of(&self, node: usize) -> Option<WorkerFault> {
        self.faults.lock().get(&node).copied()
    }

    fn start_pool(&self, cluster: &mut Cluster, number: usize, pool: &'static str) {
        let controls = self.clone();
        let checked = self.clone();
        let check = async move || match checked.of(number) {
            Some(WorkerFault::CheckFails) => Err("no database"),
            Some(WorkerFault::CheckHangs) => std::future::pending().await,
            _ => Ok(()),
        };
        cluster.on(number, async move |node| {
            let spec =
                PoolSpec::new(pool, move || Async::new(TestWorker(number, controls.clone())));
            node.pools().spawn(spec.workers(2, 2)).await.unwrap();
            node.routing().set_health(pool, HealthSpec::new().check(check)).await.unwrap();
        });
    }
}

struct TestWorker(usize, WorkerControls);

/// The reply is the node's number.
#[derive(Message, Serialize, Deserialize)]
#[rtype(usize)]
struct Serve(u64);

type Route = RouteSpec<Async<TestWorker>>;

impl AsyncActor for TestWorker {}

impl AsyncHandler<Serve> for TestWorker {
    async fn handle(&mut self, Serve(id): Serve, _: &mut Ctx<Self>) -> usize {
        let Self(node, controls) = self;
        controls.begun.record((*node, id));
        while controls.of(*node) == Some(WorkerFault::Wedged) {
            sleep(millis(50)).await;
        }
        match controls.of(*node) {
            Some(WorkerFault::Slow(span)) => sleep(span).await,
            Some(WorkerFault::Panics) => inject_panic(),
            _ => {}
        }
        *node
    }
}

/// Each node is given as its region, its zone and its capabilities, and runs the pool `desk`.
fn cluster_at(
    seed: u64,
    nodes: usize,
    sites: &'static [(&str, &str, &[&str])],
) -> (Cluster, WorkerControls) {
    let mut cluster = Cluster::new(seed, nodes, move |mut config| {
        config.cluster.shards = 6;
        if let Some(&(region, zone, capabilities)) = sites.get(number(&config.node.name)) {
            config.node.region = Some(region.into());
            config.node.zone = Some(zone.into());
            config.node.capabilities = capabilities.iter().map(|it| it.to_string()).collect();
        }
        Node::builder(config)
            .protocol(Protocol::<Async<TestWorker>>::new("clerk").message::<Serve>("serve"))
    });
    let controls = WorkerControls::default();
    (0..nodes).for_each(|node| controls.start_pool(&mut cluster, node, "desk"));
    (cluster, controls)
}

fn router(cluster: &mut Cluster, node: usize, spec: Route) -> Router<Async<TestWorker>> {
    cluster.on(node, async |node| node.routing().router(spec).await.unwrap())
}

type Answers = Vec<Result<usize, CallError<()>>>;

/// Asks with the ids from 0 to `count`, one in each `gap`.
fn stream_of(
    router: &Router<Async<TestWorker>>,
    count: u32,
    gap: Duration,
) -> impl AsyncFnOnce(Node) -> Answers + use<> {
    let address = router.address();
    async move |_| {
        let ask = async |id: u32| {
            sleep(gap * id).await;
            address.ask(Serve(id.into())).await.map_err(|error| error.map_message(drop))
        };
        join_all((0..count).map(ask)).await
    }
}

/// The node that answered each of `count` calls from `node`.
fn servers(
    cluster: &mut Cluster,
    node: usize,
    router: &Router<Async<TestWorker>>,
    count: u32,
) -> Vec<usize> {
    cluster.on(node, stream_of(router, count, millis(1))).into_iter().map(Result::unwrap).collect()
}

fn shares<const NODES: usize>(servers: &[usize]) -> [usize; NODES] {
    std::array::from_fn(|node| servers.iter().filter(|&&it| it == node).count())
}

fn arrived(cluster: &mut Cluster, node: usize) -> u64 {
    cluster.on(node, async |node| node.pools().status()[0].arrived)
}

#[test]
fn a_pool_of_slow_jobs_keeps_its_traffic_on_default_settings() {
    let (mut cluster, controls) = cluster_at(20, 2, &[]);
    (0..2).for_each(|node| controls.set(node, Some(WorkerFault::Slow(secs(8)))));
    let desks = router(&mut cluster, 0, Route::new("desk").repeatable::<Serve>());
    let address = desks.address();
    let told = cluster.on(0, async move |_| {
        let mut told = Vec::new();
        for id in 0..10 {
            told.push(address.tell(Serve(id)).await.is_ok());
            sleep(millis(300)).await;
        }
        told
    });
    assert_eq!(told, [true; 10]);

    // Once it has seen how long they take, a queue of them is no illness.
    cluster.run_for(secs(8));
    for _ in 0..20 {
        assert!(desks.status().targets.iter().all(|it| it.health == Health::Healthy));
        cluster.run_for(millis(500));
    }
}

#[test]
fn round_robin_shares_evenly_and_least_load_spares_a_slow_node() {
    let (mut cluster, controls) = cluster_at(1, 3, &[]);
    for (node, span) in [10, 10, 80].into_iter().enumerate() {
        controls.set(node, Some(WorkerFault::Slow(millis(span))));
    }
    let desks = router(&mut cluster, 0, Route::new("desk"));
    assert_eq!(shares(&servers(&mut cluster, 0, &desks, 30)), [10, 10, 10]);

    desks.set_policy(Policy::LeastLoad);
    let answers = cluster.on(0, stream_of(&desks, 600, millis(3)));
    let [a, b, slow] = shares(&Vec::from_iter(answers.into_iter().map(Result::unwrap)));
    assert!(slow * 4 < a.min(b) && slow > 0, "{a} {b} {slow}");
    let status = cluster.on(0, async move |_| desks.status());
    assert_eq!((status.policy, status.calls, status.failed), (Policy::LeastLoad, 630, 0));
}

#[test]
fn least_load_counts_the_jobs_that_other_nodes_have_sent() {
    let (mut cluster, controls) = cluster_at(2, 3, &[]);
    (0..3).for_each(|node| controls.set(node, Some(WorkerFault::Slow(millis(100)))));
    let desks = router(&mut cluster, 0, Route::new("desk").policy(Policy::LeastLoad));
    cluster.on(1, async |node| {
        let own = node.pools().lookup::<Async<TestWorker>>("desk").unwrap();
        (0..60).for_each(|id| own.try_tell(Serve(id)).unwrap());
    });
    cluster.run_for(millis(300));
    assert_eq!(shares(&servers(&mut cluster, 0, &desks, 20)), [10, 0, 10]);
}

#[test]
fn calls_stay_near_and_fail_over_to_zones_regions_and_pools_and_back() {
    const SITES: &[(&str, &str, &[&str])] =
        &[("eu", "1", &[]), ("eu", "1", &[]), ("eu", "2", &[]), ("us", "1", &[])];
    let (mut cluster, controls) = cluster_at(3, 4, SITES);
    let spare = WorkerControls::default();
    spare.start_pool(&mut cluster, 2, "spare");
    let desks = router(&mut cluster, 0, Route::new("desk").fallback("spare"));
    let everywhere = router(&mut cluster, 0, Route::new("desk").anywhere());
    assert_eq!(shares(&servers(&mut cluster, 0, &everywhere, 8)), [2, 2, 2, 2]);
    assert_eq!(shares(&servers(&mut cluster, 0, &desks, 8)), [4, 4, 0, 0]);

    for (sick, expected) in
        [[0, 8, 0, 0], [0, 0, 8, 0], [0, 0, 0, 8], [0, 0, 8, 0]].into_iter().enumerate()
    {
        assert_eq!(spare.begun.take_all(), []);
        controls.set(sick, Some(WorkerFault::CheckFails));
        cluster.run_for(secs(1));
        assert_eq!(shares(&servers(&mut cluster, 0, &desks, 8)), expected);
    }
    assert_eq!(spare.begun.take_all().len(), 8);

    let refused = cluster.on(0, stream_of(&everywhere, 1, secs(0))).remove(0).unwrap_err();
    assert!(matches!(refused, CallError::NotDelivered((), Reason::Unavailable(_))));
    let cause = "\"desk\" on d fails its health check: \"no database\"";
    assert!(refused.to_string().contains(cause), "{refused}");

    let waiting = cluster.spawn(0, stream_of(&everywhere, 1, secs(0)));
    cluster.run_for(secs(1));
    controls.set(1, None);
    assert_eq!(cluster.join(waiting), [Ok(1)]);
    assert_eq!(shares(&servers(&mut cluster, 0, &desks, 8)), [0, 8, 0, 0]);
}

#[test]
fn a_sick_node_gets_no_traffic_within_two_seconds_and_gets_it_back_when_well() {
    let (mut cluster, controls) = cluster_at(4, 3, &[]);
    let desks = router(&mut cluster, 0, Route::new("desk").repeatable::<Serve>());
    for (fault, health) in [
        (WorkerFault::Wedged, Health::Wedged),
        (WorkerFault::CheckFails, Health::CheckFailed("no database".into())),
        (WorkerFault::CheckHangs, Health::CheckFailed("it took longer than 1s".into())),
        (WorkerFault::Panics, Health::Failing),
    ] {
        let calls = cluster.spawn(0, stream_of(&desks, 240, millis(20)));
        let before = arrived(&mut cluster, 1);
        cluster.run_for(millis(730));
        let mut seen = arrived(&mut cluster, 1);
        let fell_ill = cluster.now();
        assert!(seen > before, "it had traffic before it was {fault:?}");
        controls.set(1, Some(fault));
        let mut last_arrival = fell_ill;
        while !calls.is_done() {
            cluster.run_for(millis(10));
            let count = arrived(&mut cluster, 1);
            if std::mem::replace(&mut seen, count) < count {
                last_arrival = cluster.now();
            }
        }
        println!("{fault:?}: the last call came after {:?}", last_arrival - fell_ill);
        assert!(last_arrival - fell_ill < secs(2), "{fault:?}");
        assert!(cluster.join(calls).iter().all(Result::is_ok), "{fault:?}");
        let desks = desks.clone();
        let (status, gossip) = cluster.on(0, async move |node| (desks.status(), node.view()));
        assert_eq!(status.targets[1].health, health);
        assert_eq!(gossip.members[&name(1)].liveness, crate::membership::Liveness::Live);
        controls.set(1, None);
        cluster.run_for(secs(2));
    }
}

#[test]
fn a_message_that_makes_every_pool_panic_does_not_take_the_route_down() {
    let (mut cluster, controls) = cluster_at(5, 2, &[]);
    let desks = router(&mut cluster, 0, Route::new("desk").repeatable::<Serve>());
    (0..2).for_each(|node| controls.set(node, Some(WorkerFault::Panics)));
    let answers = cluster.on(0, stream_of(&desks, 10, millis(50)));
    assert_eq!(answers, vec![Err(CallError::OutcomeUnknown(Reason::Panicked)); 10]);
    assert_eq!(controls.begun.take_all().len(), 30);
    (0..2).for_each(|node| controls.set(node, None));
    assert_eq!(shares(&servers(&mut cluster, 0, &desks, 4)), [2, 2]);
}

#[test]
fn losing_a_region_loses_no_repeatable_call_and_repeats_no_other() {
    for is_repeatable in [true, false] {
        const SITES: &[(&str, &str, &[&str])] =
            &[("eu", "1", &[]), ("us", "1", &[]), ("us", "2", &[]), ("asia", "1", &[])];
        let (mut cluster, controls) = cluster_at(6, 4, SITES);
        (0..4).for_each(|node| controls.set(node, Some(WorkerFault::Slow(millis(30)))));
        controls.set(0, Some(WorkerFault::CheckFails));
        cluster.run_for(secs(1));
        let spec = Route::new("desk");
        let desks =
            router(&mut cluster, 0, if is_repeatable { spec.repeatable::<Serve>() } else { spec });
        let calls = cluster.spawn(0, stream_of(&desks, 200, millis(20)));
        cluster.run_for(secs(1));
        // Half of the cluster, so no majority is left either.
        (1..3).for_each(|node| cluster.isolate(node));
        let answers = cluster.join(calls);

        let begun = Vec::from_iter(controls.begun.take_all().into_iter().map(|(_, id)| id));
        let twice = begun.len() - BTreeSet::from_iter(&begun).len();
        let lost = Vec::from_iter(answers.iter().filter_map(|it| it.as_ref().err()));
        let repeats = cluster.on(0, async move |_| desks.status().repeats);
        println!(
            "repeatable {is_repeatable}: {} lost, {repeats} repeats, {twice} ran twice",
            lost.len()
        );
        assert!(answers[100..].iter().all(|it| *it == Ok(3)));
        if is_repeatable {
            assert!(lost.is_empty() && twice > 0 && repeats > 0, "{lost:?}");
        } else {
            assert!(!lost.is_empty() && (twice, repeats) == (0, 0));
            assert!(lost.iter().all(|it| matches!(it, CallError::OutcomeUnknown(_))), "{lost:?}");
        }
    }
}

#[test]
fn a_node_that_shuts_down_or_stops_its_pool_loses_no_call() {
    let (mut cluster, controls) = cluster_at(7, 3, &[]);
    (0..3).for_each(|node| controls.set(node, Some(WorkerFault::Slow(millis(30)))));
    let desks = router(&mut cluster, 0, Route::new("desk"));
    let calls = cluster.spawn(0, stream_of(&desks, 200, millis(20)));
    cluster.run_for(millis(510));
    cluster.on(1, async |node| node.pools().lookup::<Async<TestWorker>>("desk").unwrap().stop());
    cluster.run_for(millis(500));
    cluster.shutdown(2);
    let answers = cluster.join(calls);
    assert!(answers.iter().all(Result::is_ok), "{answers:?}");
    assert_eq!((controls.begun.take_all().len(), answers.last()), (200, Some(&Ok(0))));
    assert!(cluster.on(0, async move |_| desks.status().failovers) > 0);
}

fn by_id() -> Route {
    Route::new("desk").sticky(|Serve(id): &Serve| id.to_string())
}

#[test]
fn a_sticky_key_moves_only_when_its_node_goes() {
    const KEYS: u32 = 90;
    let (mut cluster, controls) = cluster_at(8, 3, &[]);
    let [first, second] = [0, 1].map(|node| router(&mut cluster, node, by_id()));
    let racing = cluster.spawn(1, stream_of(&second, KEYS, millis(1)));
    let placed = servers(&mut cluster, 0, &first, KEYS);
    assert_eq!(cluster.join(racing), Vec::from_iter(placed.iter().copied().map(Ok)));
    assert!(shares::<3>(&placed).iter().all(|share| (18..=42).contains(share)));

    // A newcomer takes new keys only, and its own router finds the old ones at once.
    let newcomer = cluster.add();
    controls.start_pool(&mut cluster, newcomer, "desk");
    let third = router(&mut cluster, newcomer, by_id());
    assert_eq!(servers(&mut cluster, newcomer, &third, KEYS), placed);
    cluster.run_for(secs(11));
    let placed_later = servers(&mut cluster, 0, &first, 2 * KEYS);
    assert_eq!(placed_later[..placed.len()], placed);
    assert!(shares::<4>(&placed_later)[newcomer] > 10);

    let mut placed = placed_later;
    for (gone, how) in [(2, "crash"), (3, "sickness"), (1, "pause")] {
        match how {
            "crash" => cluster.crash(gone),
            "pause" => cluster.pause(gone),
            _ => controls.set(gone, Some(WorkerFault::CheckFails)),
        }
        cluster.run_for(millis(1100));
        let moved = servers(&mut cluster, 0, &first, 2 * KEYS);
        assert!(placed.contains(&gone), "{how}");
        assert!(placed.iter().zip(&moved).all(|(was, is)| (was == is) == (*was != gone)), "{how}");
        match how {
            "crash" => {
                cluster.restart(gone);
                controls.start_pool(&mut cluster, gone, "desk");
            }
            "pause" => cluster.resume(gone),
            _ => controls.set(gone, None),
        }
        cluster.run_for(secs(3));
        // Nor does a key go back, not even for a router that made no call meanwhile.
        assert_eq!(servers(&mut cluster, newcomer, &third, 2 * KEYS), moved, "{how}");
        assert_eq!(servers(&mut cluster, 0, &first, 2 * KEYS), moved, "{how}");
        placed = moved;
    }
}

#[test]
fn a_flood_of_new_sticky_keys_on_one_route_does_not_hold_up_those_of_another() {
    let (mut cluster, controls) = cluster_at(8, 3, &[]);
    controls.start_pool(&mut cluster, 0, "till");
    let flooded = router(&mut cluster, 0, by_id()).address();
    let quiet = Route::new("till").sticky(|Serve(id): &Serve| id.to_string());
    let quiet = router(&mut cluster, 0, quiet).address();
    cluster.run_for(secs(3));
    cluster.delay(0, 2, millis(200));
    let answer = cluster.on(0, async move |_| {
        (0..2000).for_each(|id| _ = flooded.try_tell(Serve(id)));
        quiet.ask_within(Serve(0), millis(100)).await.map_err(|error| error.map_message(drop))
    });
    assert_eq!(answer, Ok(0));
}

#[test]
fn routers_that_were_parted_agree_on_sticky_keys_again() {
    let (mut cluster, _) = cluster_at(9, 3, &[]);
    let routers = [0, 1].map(|node| router(&mut cluster, node, by_id()));
    let places =
        |cluster: &mut Cluster| [0, 1].map(|node| servers(cluster, node, &routers[node], 30));
    places(&mut cluster);
    cluster.cut(0, 2);
    cluster.run_for(secs(1));
    let [one, other] = places(&mut cluster);
    assert_ne!(one, other);
    cluster.heal();
    cluster.run_for(secs(10));
    places(&mut cluster);
    let [one, other] = places(&mut cluster);
    assert_eq!(one, other);
}

#[test]
fn a_node_that_was_cut_off_takes_no_sticky_key_from_the_majority() {
    let (mut cluster, _) = cluster_at(14, 3, &[]);
    let routers = [0, 1, 2].map(|node| router(&mut cluster, node, by_id()));
    let places = |cluster: &mut Cluster, node: usize| servers(cluster, node, &routers[node], 30);
    assert!(places(&mut cluster, 0).contains(&2));
    cluster.isolate(2);
    cluster.run_for(secs(2));
    let placed = places(&mut cluster, 0);
    assert_eq!(places(&mut cluster, 2), [2; 30]);
    cluster.run_for(secs(10));

    // It confirms its keys when it reaches one peer again, and not yet the other.
    cluster.heal();
    cluster.cut(0, 2);
    cluster.wait("it reaches one peer", |cluster| {
        let own = routers[2].clone();
        cluster.on(2, async move |_| own.status().targets[1].health == Health::Healthy)
    });
    places(&mut cluster, 2);
    cluster.heal();
    cluster.run_for(secs(11));
    for node in 0..3 {
        // The first calls begin the confirmation.
        places(&mut cluster, node);
        cluster.run_for(millis(100));
        assert_eq!(places(&mut cluster, node), placed);
    }
}

#[test]
fn a_sticky_call_ends_by_its_deadline_when_the_actors_of_its_node_have_shut_down() {
    let (mut cluster, _) = cluster_at(13, 2, &[]);
    let address = router(&mut cluster, 0, by_id()).address();
    cluster.run_for(secs(2));
    let asked = cluster.on(0, async move |node| {
        node.actors().shutdown().await;
        address.ask_within(Serve(1), millis(300)).await
    });
    assert!(matches!(asked, Err(CallError::NotDelivered(_, Reason::Unavailable(_)))));
}

#[test]
fn tells_are_routed_too() {
    let (mut cluster, controls) = cluster_at(10, 3, &[]);
    let [plain, sticky] =
        [Route::new("desk"), by_id()].map(|it| router(&mut cluster, 0, it).address());
    cluster.on(0, async move |_| {
        (0..6).for_each(|_| plain.try_tell(Serve(0)).unwrap());
        let early = sticky.try_tell(Serve(1)).unwrap_err();
        assert!(early.to_string().contains("still being looked up"), "{early}");
        sticky.tell(early.into_message().unwrap()).await.unwrap();
        (0..5).for_each(|_| sticky.try_tell(Serve(1)).unwrap());
    });
    cluster.run_for(millis(50));
    let begun = controls.begun.take_all();
    let of = |id| shares::<3>(&Vec::from_iter(begun.iter().filter(|it| it.1 == id).map(|it| it.0)));
    assert!(of(0) == [2, 2, 2] && of(1).contains(&6), "{begun:?}");
}

#[test]
fn a_capability_narrows_the_nodes_and_misuse_is_refused_with_its_cause() {
    const SITES: &[(&str, &str, &[&str])] =
        &[("eu", "1", &[]), ("eu", "2", &["gpu"]), ("eu", "2", &["gpu", "ssd"])];
    let (mut cluster, _) = cluster_at(11, 3, SITES);
    let gpus = router(&mut cluster, 0, Route::new("desk").requires("gpu"));
    assert_eq!(shares(&servers(&mut cluster, 0, &gpus, 8)), [0, 4, 4]);
    let both = router(&mut cluster, 0, Route::new("desk").requires("gpu").requires("ssd"));
    assert_eq!(shares(&servers(&mut cluster, 0, &both, 8)), [0, 0, 8]);

    cluster.run_for(secs(2));
    cluster.on(0, async |node| {
        let routing = node.routing();
        for (spec, cause) in [
            (
                Route::new("desk").requires("gup"),
                "capability \"gup\"; those known are: \"gpu\", \"ssd\"",
            ),
            (Route::new("dusk"), "no node runs a pool \"dusk\""),
        ] {
            let address = routing.router(spec).await.unwrap().address();
            let began = Instant::now();
            let error = address.ask(Serve(0)).await.unwrap_err();
            assert!(matches!(error, CallError::NotDelivered(Serve(0), Reason::Unknown(_))));
            assert!(error.to_string().contains(cause) && began.elapsed() < secs(1), "{error}");
        }
        for (spec, cause) in [
            (Route::new(""), "\"\" is no pool"),
            (Route::new("desk").requires("a\nb"), "\"a\\nb\" is no capability"),
            (Route::new("desk").fallback("desk"), "names pool \"desk\" twice"),
        ] {
            let error = routing.router(spec).await.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        let unlisted = routing.router(RouteSpec::<Async<Tally>>::new("desk")).await;
        assert!(matches!(unlisted, Err(routing::Error::NoProtocol(_))));
        let unknown = routing.set_health("dusk", HealthSpec::new()).await;
        assert_eq!(unknown, Err(routing::Error::UnknownPool("dusk".into())));
        let never = routing.set_health("desk", HealthSpec::new().wedged_after(secs(0))).await;
        assert!(never.unwrap_err().to_string().contains("more than zero"));
    });
}

#[test]
fn a_pool_that_has_just_started_is_found_and_serves_its_own_node_to_the_last() {
    let (mut cluster, controls) = cluster_at(12, 2, &[]);
    let late = router(&mut cluster, 0, Route::new("late"));
    cluster.run_for(secs(3));
    controls.start_pool(&mut cluster, 0, "late");
    assert_eq!(servers(&mut cluster, 0, &late, 1), [0]);

    controls.set(0, Some(WorkerFault::Slow(millis(300))));
    let calls = cluster.spawn(0, stream_of(&late, 4, millis(200)));
    cluster.run_for(millis(50));
    cluster.shutdown(0);
    assert_eq!(cluster.join(calls), vec![Ok(0); 4]);
}

#[test]
fn the_scenario_of_routing_passes() {
    super::pipelines::play("routing", "routed_calls");
}
