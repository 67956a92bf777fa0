//! Wall clocks that are wrong.

use super::*;
use crate::{
    sim::{
        Scenario, Simulation,
        scenario::{Span, Topology},
        timers::{self, DELAY, Fired},
        world::{EPOCH, World},
    },
    workflow::{Error, Workflow},
};

const DAY: i64 = 86_400_000;

/// The skew of a machine that has booted without a battery.
const BOOTED_IN_1970: i64 = 1000 - EPOCH.as_millis() as i64;

/// Of each kind of timer. Every node leads some.
const TIMERS: u64 = 12;

/// Gives `ctx.now`, in seconds since 1970, and is kept for a minute.
const BRIEF: Workflow<(), u64> = Workflow::new("brief");

/// Long enough for every kind of timer to look at the time.
const A_LOOK: Duration = Duration::from_secs(13);

fn cluster_of(nodes: usize) -> Cluster {
    with_replicas(nodes, 3)
}

fn with_replicas(nodes: usize, replicas: usize) -> Cluster {
    let application = move |mut config: Config| {
        config.cluster.replicas = replicas;
        config.cluster.shards = 6;
        let brief = BRIEF.runs(async |ctx, ()| {
            Ok(ctx.now().duration_since(std::time::UNIX_EPOCH).unwrap().as_secs())
        });
        timers::describe(Node::builder(config)).workflow(brief.retention(secs(60)))
    };
    let topology = Topology { nodes, round_trip: Span(millis(10)), ..Topology::default() };
    let mut cluster = Cluster { world: World::new(1, topology, Config::default(), application) };
    (0..nodes).for_each(|_| _ = cluster.add());
    cluster.settle();
    cluster
}

impl Cluster {
    pub(super) fn set_clock(&mut self, node: usize, skew: i64) {
        self.world.hosts[node].set_skew(skew);
    }

    fn set_timers(&mut self) {
        self.on(self.running()[0], async |node| {
            for id in 0..TIMERS {
                timers::set(&node, id).await.unwrap();
            }
        });
    }

    fn fired(&mut self) -> Fired {
        let ids = Vec::from_iter(0..TIMERS);
        self.on(self.running()[0], async move |node| timers::fired(&node, &ids).await.unwrap())
    }

    fn assert_timers_are_on_time(&mut self) {
        self.assert_timers_are_due_at(DELAY.as_millis() as i64);
    }

    /// No timer has fired, and all do when every clock has the skew `due`.
    fn assert_timers_are_due_at(&mut self, due: i64) {
        let nodes = 0..self.world.hosts.len();
        nodes.clone().for_each(|node| self.set_clock(node, due - 600_000));
        self.run_for(A_LOOK);
        assert_eq!(self.fired(), Fired::default());
        nodes.for_each(|node| self.set_clock(node, due));
        self.run_for(A_LOOK);
        let all = Fired { reminders: TIMERS, jobs: TIMERS, sleeps: TIMERS, forgotten_workflows: 0 };
        assert_eq!(self.fired(), all);
    }

    fn is_brief_kept(&mut self) -> bool {
        self.on(self.running()[0], async |node| match node.workflow(BRIEF, "1").describe().await {
            Err(Error::NotFound) => false,
            found => found.map(|_| true).unwrap(),
        })
    }
}

#[test]
fn a_clock_that_is_a_month_ahead_fires_no_timer_and_forgets_no_workflow() {
    let mut cluster = cluster_of(3);
    cluster.set_timers();
    cluster.set_clock(1, 30 * DAY);
    cluster.run_for(A_LOOK);
    assert_eq!(cluster.fired(), Fired::default());
    cluster.assert_timers_are_on_time();
}

#[test]
fn timers_that_are_set_just_after_a_clock_has_jumped_are_neither_early_nor_late() {
    for skew in [30 * DAY, -30 * DAY] {
        let mut cluster = cluster_of(3);
        cluster.set_clock(1, skew);
        cluster.set_timers();
        cluster.assert_timers_are_on_time();
    }
}

#[test]
fn a_node_that_starts_with_a_wrong_clock_takes_its_peers_time_although_one_is_down() {
    for skew in [30 * DAY, BOOTED_IN_1970] {
        let mut cluster = cluster_of(3);
        cluster.crash(2);
        cluster.set_clock(1, skew);
        cluster.restart(1);
        cluster.on(1, async |node| node.ready(secs(30)).await.unwrap());
        cluster.run_for(secs(5));
        cluster.set_timers();
        cluster.assert_timers_are_on_time();
    }
}

#[test]
fn two_of_three_that_start_with_different_clocks_rule_out_one_before_the_time_that_they_stored() {
    let mut cluster = cluster_of(3);
    cluster.run_for(secs(2));
    (0..3).for_each(|node| cluster.shutdown(node));
    cluster.set_clock(1, -30 * DAY);
    cluster.restart(1);
    cluster.run_for(secs(10));
    cluster.restart(0);
    cluster.run_for(secs(10));
    cluster.set_timers();
    cluster.assert_timers_are_on_time();
}

#[test]
fn two_of_three_that_start_with_different_clocks_fire_timers_by_the_earlier() {
    let mut cluster = cluster_of(3);
    cluster.set_timers();
    (0..3).for_each(|node| cluster.shutdown(node));
    cluster.set_clock(1, 30 * DAY);
    (0..2).for_each(|node| cluster.restart(node));
    cluster.run_for(A_LOOK);
    cluster.assert_timers_are_on_time();
}

#[test]
fn two_of_three_that_start_with_different_clocks_set_timers_by_the_later() {
    let mut cluster = cluster_of(3);
    cluster.run_for(secs(2));
    (0..3).for_each(|node| cluster.shutdown(node));
    // Ten days pass, but the clock of node 1 goes on from where it stopped.
    [0, 2].into_iter().for_each(|node| cluster.set_clock(node, 10 * DAY));
    (0..2).for_each(|node| cluster.restart(node));
    cluster.run_for(secs(10));
    cluster.set_timers();
    cluster.restart(2);
    cluster.assert_timers_are_due_at(10 * DAY + DELAY.as_millis() as i64);
}

#[test]
fn a_lone_member_with_a_clock_that_is_ahead_fires_nothing_and_misleads_no_other() {
    let mut cluster = with_replicas(3, 1);
    cluster.set_timers();
    (0..3).for_each(|node| cluster.shutdown(node));
    cluster.set_clock(0, 30 * DAY);
    for node in 0..3 {
        cluster.restart(node);
        cluster.run_for(A_LOOK);
    }
    cluster.assert_timers_are_on_time();
}

#[test]
fn the_wrong_clock_of_a_member_that_has_died_does_not_side_with_the_next_that_jumps() {
    let mut cluster = cluster_of(3);
    cluster.set_timers();
    cluster.set_clock(2, 30 * DAY);
    cluster.run_for(secs(3));
    cluster.crash(2);
    cluster.run_for(secs(5));
    cluster.set_clock(1, 30 * DAY);
    cluster.run_for(A_LOOK);
    assert_eq!(cluster.fired(), Fired::default());
}

#[test]
fn a_workflow_reads_the_clusters_time() {
    let mut cluster = cluster_of(3);
    let leader = cluster.leader_of("brief/1");
    cluster.set_clock(leader, 30 * DAY);
    let read = cluster.on(0, async |node| node.workflow(BRIEF, "1").run(&()).await.unwrap());
    assert!((EPOCH + cluster.now()).as_secs().abs_diff(read) <= 1, "{read}");
}

#[test]
fn one_or_two_nodes_keep_a_workflow_for_its_retention_whatever_their_clocks_say() {
    for (nodes, at_the_end, later) in [(1, 0, 30 * DAY), (2, 30 * DAY, BOOTED_IN_1970)] {
        let mut cluster = cluster_of(nodes);
        (0..nodes).for_each(|node| cluster.set_clock(node, at_the_end));
        cluster.on(0, async |node| node.workflow(BRIEF, "1").run(&()).await.unwrap());
        let ended = cluster.now();
        (0..nodes).for_each(|node| cluster.set_clock(node, later));
        cluster.run_for(secs(20));
        (0..nodes).for_each(|node| cluster.restart(node));
        cluster.settle();
        cluster.run_for(ended + secs(59) - cluster.now());
        assert!(cluster.is_brief_kept());
        cluster.wait("it is forgotten", |cluster| !cluster.is_brief_kept());
    }
}

#[test]
fn a_wiped_node_that_boots_in_1970_joins_although_its_generation_is_lower() {
    let mut cluster = cluster_of(3);
    cluster.wipe(1);
    cluster.set_clock(1, BOOTED_IN_1970);
    cluster.restart(1);
    cluster.wait("all run", |cluster| cluster.running().len() == 3);
    cluster.settle();
    cluster.set_timers();
    cluster.assert_timers_are_on_time();
}

#[test]
fn every_node_names_a_stray_clock_for_as_long_as_it_strays() {
    let mut cluster = cluster_of(3);
    for (skew, expected) in [(-DAY, vec![(name(1), -86_400)]), (2000, vec![])] {
        cluster.set_clock(1, skew);
        cluster.run_for(secs(2));
        for node in 0..3 {
            let strays = cluster.on(node, async |node| node.stray_clocks());
            let seconds = strays.into_iter().map(|(node, ms)| (node, (ms + 500).div_euclid(1000)));
            assert_eq!(Vec::from_iter(seconds), expected);
        }
    }
}

#[test]
fn the_simulators_check_of_timers_passes_one_wrong_clock_and_fails_when_most_are_wrong() {
    let failed_checks = |nodes: &str| {
        let text = format!(
            "duration = '4s'
            cluster.round_trip = '10ms'
            settings.cluster.shards = 3
            workload = [{{ kind = 'timers', rate = 5 }}]
            fault = [{{ at = '1s', kind = 'clock_jump', by = '30d', nodes = {nodes} }}]
            expect.recovery = '2s'"
        );
        let report = Simulation::default().run(&Scenario::parse("test", &text, &[]).unwrap(), 1);
        Vec::from_iter(report.checks.into_iter().filter(|it| !it.passed).map(|it| it.name))
    };
    assert_eq!(failed_checks("['a']"), [""; 0]);
    assert_eq!(failed_checks("['a', 'b']"), ["nothing_fired_or_was_forgotten_early"]);
}

#[test]
fn a_node_that_wakes_from_a_pause_does_not_add_up_clocks_that_strayed_at_different_times() {
    for (first, second) in [(1, 2), (2, 1)] {
        let mut cluster = cluster_of(3);
        cluster.set_clock(first, 30 * DAY);
        cluster.run_for(millis(2500));
        cluster.pause(0);
        cluster.set_clock(first, 0);
        cluster.run_for(secs(5));
        cluster.set_clock(second, 30 * DAY);
        cluster.resume(0);
        for _ in 0..400 {
            let time = cluster.on(0, async |node| node.actors().env().cluster_time());
            assert!(time < std::time::UNIX_EPOCH + EPOCH + secs(60), "{time:?}");
        }
    }
}
