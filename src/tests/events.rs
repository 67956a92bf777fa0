//! The stream of a node's events.

use std::collections::BTreeSet;

use futures_util::FutureExt;
use tokio::time::sleep;

use super::*;
use crate::{
    actor::{Backoff, Exit, Restart, Spec},
    architect::{Action, Outcome},
    cluster::{Event, Events},
    pool::PoolSpec,
    sim::inject_panic,
    workflow::{BlockCause, Workflow},
};

/// Sleeps for a message's time, or panics.
struct Fragile;

impl AsyncActor for Fragile {}

impl AsyncHandler<Misbehave> for Fragile {
    async fn handle(&mut self, how: Misbehave, _: &mut Ctx<Self>) {
        match how {
            Misbehave::Sleep(span) => sleep(span).await,
            Misbehave::Panic => inject_panic(),
        }
    }
}

impl Cluster {
    fn events(&mut self, node: usize) -> Events {
        self.on(node, async |node| node.events())
    }

    /// What the stream has, once it has had such an event.
    fn read_until(&mut self, events: &mut Events, is_last: impl Fn(&Event) -> bool) -> Vec<Event> {
        let mut all = Vec::new();
        self.wait("the event comes", |_| {
            all.extend(waiting(events));
            all.iter().any(&is_last)
        });
        all
    }
}

fn waiting(events: &mut Events) -> Vec<Event> {
    std::iter::from_fn(|| events.recv().now_or_never().flatten()).collect()
}

fn has_ended(events: &mut Events) -> bool {
    events.recv().now_or_never() == Some(None)
}

/// The events about nodes, as in `joined b, left b`.
fn of_nodes(events: &[Event]) -> String {
    let told = events.iter().filter_map(|event| {
        let json = serde_json::to_value(event).unwrap();
        let what = json["event"].as_str()?.strip_prefix("node_")?;
        Some(format!("{what} {}", json["node"].as_str()?))
    });
    told.collect::<Vec<_>>().join(", ")
}

/// Follows the leads, of which none may be gained twice or lost unheld.
fn follow(leads: &mut BTreeSet<ShardId>, events: &[Event]) {
    for event in events {
        match event {
            Event::LeadGained { shard } => assert!(leads.insert(*shard), "{events:?}"),
            Event::LeadLost { shard } => assert!(leads.remove(shard), "{events:?}"),
            _ => {}
        }
    }
}

fn readiness(events: &[Event]) -> Vec<bool> {
    let changes = events.iter().filter(|it| matches!(it, Event::Ready | Event::NotReady { .. }));
    changes.map(|it| *it == Event::Ready).collect()
}

#[test]
fn a_stream_begins_with_the_present_state_and_tells_each_turn_of_another_nodes_life() {
    let (mut cluster, _) = cluster(1, 3);
    let mut events = cluster.events(0);
    let first = waiting(&mut events);
    let mut leads = BTreeSet::new();
    follow(&mut leads, &first);
    assert_eq!((&*of_nodes(&first), readiness(&first)), ("joined b, joined c", vec![true]));
    assert_eq!(leads.len(), cluster.leads(0));
    cluster.run_for(secs(2));
    assert_eq!(waiting(&mut events), []);

    let mut after = |cluster: &mut Cluster, expected: &str| {
        cluster.run_for(secs(4));
        let told = waiting(&mut events);
        assert_eq!(of_nodes(&told), expected);
        follow(&mut leads, &told);
        assert_eq!(leads.len(), cluster.leads(0), "after {expected}");
        leads.len()
    };
    cluster.isolate(2);
    let more = after(&mut cluster, "suspected c");
    cluster.heal();
    cluster.settle();
    assert!(after(&mut cluster, "recovered c") < more);
    cluster.shutdown(1);
    after(&mut cluster, "leaving b, left b");
    cluster.restart(1);
    cluster.settle();
    after(&mut cluster, "joined b");
    let newcomer = cluster.add();
    cluster.wait("it is a member", |cluster| cluster.status(0).node_count == 4);
    cluster.settle();
    after(&mut cluster, "joined d");

    cluster.on(0, async move |node| node.drain(&name(newcomer)).await?.finished().await).unwrap();
    cluster.run_for(secs(4));
    assert_eq!(of_nodes(&waiting(&mut events)), "draining d, removed d, leaving d, left d");
}

#[test]
fn a_node_that_is_cut_off_says_that_it_has_lost_its_leads_and_is_not_ready() {
    let (mut cluster, _) = cluster(2, 3);
    let mut events = cluster.events(0);
    let mut leads = BTreeSet::new();
    follow(&mut leads, &waiting(&mut events));
    let before = leads.clone();
    cluster.isolate(0);
    let is_alone =
        |it: &Event| matches!(it, Event::NotReady { reason } if reason.contains("1 of 3 nodes"));
    follow(&mut leads, &cluster.read_until(&mut events, is_alone));
    cluster.run_for(secs(1));
    follow(&mut leads, &waiting(&mut events));
    assert!(leads.is_empty() && !before.is_empty());
    cluster.heal();
    cluster.settle();
    cluster.run_for(millis(200));
    let told = waiting(&mut events);
    follow(&mut leads, &told);
    assert_eq!((readiness(&told).last(), leads), (Some(&true), before));
}

#[test]
fn a_stream_ends_with_its_node_and_leaves_no_lead_held() {
    for is_graceful in [true, false] {
        let (mut cluster, _) = cluster(3, 1);
        let (node, mut events) = cluster.on(0, async |node| (node.clone(), node.events()));
        let stop = async move |node: Node| match is_graceful {
            true => node.shutdown().await,
            false => node.abort().await,
        };
        cluster.spawn(0, stop);
        cluster.run_for(secs(5));
        let told = waiting(&mut events);
        let mut leads = BTreeSet::new();
        follow(&mut leads, &told);
        assert_eq!((told.len(), leads.len(), readiness(&told)), (26, 0, vec![true, false]));
        assert!(has_ended(&mut events) && has_ended(&mut events));

        let mut late = node.events();
        assert_eq!(waiting(&mut late), [Event::NotReady { reason: "it has stopped".into() }]);
        assert!(has_ended(&mut late));
    }
}

#[test]
fn failures_of_children_workers_and_sharded_actors_say_what_follows_them() {
    let (mut cluster, _) = cluster_with(4, 1, |config| config.actors.max_restarts = 1);
    let mut events = cluster.events(0);
    waiting(&mut events);
    cluster.on(0, async |node| {
        let spec = |name| Spec::new(name, || Async::new(Fragile));
        let child = node.actors().spawn(spec("child")).await.unwrap();
        let once = node.actors().spawn(spec("once").restart(Restart::Temporary)).await.unwrap();
        node.pools().spawn(PoolSpec::new("pool", || Async::new(Fragile))).await.unwrap();
        for actor in [&child, &child, &once, &node.pools().lookup("pool").unwrap()] {
            assert!(actor.ask(Misbehave::Panic).await.is_err());
            sleep(millis(100)).await;
        }
        assert!(tally(&node, "key").ask(Misbehave::Panic).await.is_err());
    });
    cluster.run_for(millis(100));
    let exit = || Exit::Panicked("an injected panic".into());
    let restarting = |actor: &str| Event::ActorRestarting { actor: actor.into(), exit: exit() };
    let given_up = |actor: &str| Event::ActorGivenUp { actor: actor.into(), exit: exit() };
    let expected = [
        restarting("child"),
        given_up("child"),
        given_up("once"),
        restarting("pool"),
        restarting("tally/key"),
    ];
    assert_eq!(waiting(&mut events), expected);
}

#[test]
fn a_slow_reader_is_told_what_it_missed_and_a_dropped_one_leaves_nothing_behind() {
    let (mut cluster, _) = cluster_with(5, 1, |config| config.actors.max_restarts = 10_000);
    let is_watched =
        |it: &mut Cluster| it.on(0, async |it| it.actors().restart_outcomes().has_listeners());
    assert!(!is_watched(&mut cluster));
    let mut slow = cluster.events(0);
    let mut quick = cluster.events(0);
    let mut all = waiting(&mut quick);
    let at_once = Backoff::new(millis(1), millis(1));
    let spec = Spec::new("child", || Async::new(Fragile)).backoff(at_once);
    let child = cluster.on(0, async |node| node.actors().spawn(spec).await.unwrap());
    for _ in 0..11 {
        let child = child.clone();
        cluster.on(0, async move |_| {
            for _ in 0..100 {
                assert!(child.ask(Misbehave::Panic).await.is_err());
            }
        });
        cluster.run_for(millis(10));
        all.extend(waiting(&mut quick));
    }
    let restarts = all.iter().filter(|it| matches!(it, Event::ActorRestarting { .. }));
    assert_eq!(restarts.count(), 1100);
    let kept = waiting(&mut slow);
    let missed = all.len() - 1024;
    assert_eq!(kept[0], Event::Missed { count: missed as u64 });
    assert_eq!(kept[1..], all[missed..]);

    assert!(is_watched(&mut cluster));
    drop((slow, quick));
    cluster.run_for(millis(200));
    assert!(!is_watched(&mut cluster));
}

#[test]
fn a_decision_is_told_when_it_is_made_and_when_its_outcome_is_known() {
    let (mut cluster, _) = cluster(6, 1);
    let mut events = cluster.events(0);
    cluster.spawn(0, async |node| {
        let spec = PoolSpec::new("jobs", || Async::new(Fragile)).workers(2, 64);
        node.pools().spawn(spec).await.unwrap();
        let jobs = &node.pools().lookup::<Async<Fragile>>("jobs").unwrap();
        let call = async |_| while jobs.ask(Misbehave::Sleep(millis(100))).await.is_ok() {};
        futures_util::future::join_all((0..20).map(call)).await;
    });
    let first = |event: &Event| match event {
        Event::Decided { decision } if decision.id == 1 => {
            Some((decision.action, decision.outcome))
        }
        _ => None,
    };
    let outcomes = [Outcome::Pending, Outcome::Verified].map(|it| (Action::AddWorkers, it));
    let told = cluster.read_until(&mut events, |it| first(it) == Some(outcomes[1]));
    assert_eq!(told.iter().filter_map(first).collect::<Vec<_>>(), outcomes);
}

#[test]
fn a_blocked_workflow_is_told_with_its_cause() {
    const FLOW: Workflow<(), ()> = Workflow::new("flow");
    let mut cluster = Cluster::new(7, 1, |mut config| {
        config.cluster.shards = 2;
        Node::builder(config).workflow(FLOW.runs(async |_, ()| inject_panic()))
    });
    let mut events = cluster.events(0);
    cluster.on(0, async |node| node.workflow(FLOW, "a/1").start(&()).await).unwrap();
    cluster.run_for(millis(100));
    let Some(Event::WorkflowBlocked { kind, id, blockage }) = waiting(&mut events).pop() else {
        panic!("no workflow was blocked");
    };
    assert_eq!((&*kind, &*id, blockage.cause), ("flow", "a/1", BlockCause::Panic));
}
