//! Orders of events that could lose a job, or record two results for one.
//!
//! A *ghost* is a node that gossip does not know, whose polls the test makes by hand.

use super::*;
use crate::{
    ids::Generation,
    jobs::wire::{AttemptId, AttemptOutcome, PollReply, WorkerNode, WorkerPoll},
};

const JOB: Chore = Chore::Sleep(1);

fn poll(ghost: &str, number: u64) -> WorkerPoll {
    let node = WorkerNode { name: ghost.parse().unwrap(), generation: Generation(1), store: None };
    WorkerPoll {
        queue: "".into(),
        beats: Vec::new(),
        node,
        number,
        reports: Vec::new(),
        held: Vec::new(),
        want: 0,
        limits: Default::default(),
        is_kept_waiting: false,
        lease_ms: 15_000,
    }
}

fn take(ghost: &str, number: u64) -> WorkerPoll {
    WorkerPoll { want: 1, ..poll(ghost, number) }
}

fn report(ghost: &str, number: u64, token: AttemptId, outcome: AttemptOutcome) -> WorkerPoll {
    WorkerPoll { reports: vec![(token, outcome)], ..poll(ghost, number) }
}

fn failed(is_final: bool) -> AttemptOutcome {
    AttemptOutcome::Failed { error: "no".into(), is_final }
}

impl Cluster {
    fn haunt(&mut self, poll: WorkerPoll) -> Option<PollReply> {
        self.with_chores(async move |queue| queue.poll(ShardId(0), poll).await)
    }

    /// The job that the poll is granted, and its attempt.
    fn granted(&mut self, poll: WorkerPoll) -> Option<(JobId, u32)> {
        self.haunt(poll).unwrap().granted.first().map(|it| (it.id, it.attempt))
    }

    /// Ready, running, finished, dead, and failed attempts.
    fn counts(&mut self) -> [u64; 5] {
        let it = self.queue_status();
        [it.ready, it.running, it.finished, it.dead, it.failed_attempts]
    }

    fn fail_over(&mut self) {
        let leader = self.leader_of("any");
        self.restart(leader);
        self.on(leader, async |node| node.ready(secs(30)).await.unwrap());
    }
}

#[test]
fn a_job_whose_grant_was_lost_is_freed_by_the_next_poll_at_no_cost() {
    let (mut cluster, _) = idle(1, 1, |spec| spec);
    let [first, second] = [(); 2].map(|()| cluster.enqueue(JOB));
    assert_eq!(cluster.granted(take("ghost", 1)), Some((first, 1)));
    cluster.fail_over();
    assert!(cluster.haunt(take("ghost", 1)).is_none(), "the new leader knows the repeat");
    assert_eq!(cluster.granted(take("ghost", 2)), Some((first, 1)));
    assert_eq!(cluster.granted(take("other", 1)), Some((second, 1)));
    assert_eq!(cluster.counts(), [0, 2, 0, 0, 0]);
}

#[test]
fn a_late_poll_neither_frees_nor_takes_a_job() {
    let (mut cluster, _) = idle(2, 1, |spec| spec);
    let [first, _] = [(); 2].map(|()| cluster.enqueue(JOB));
    cluster.granted(take("ghost", 2));
    for _ in 0..2 {
        assert!(cluster.haunt(take("ghost", 1)).is_none());
        assert_eq!(cluster.counts(), [1, 1, 0, 0, 0]);
        cluster.fail_over();
    }
    cluster.haunt(report("ghost", 3, AttemptId(first, 2), AttemptOutcome::Done));
    assert_eq!(cluster.counts(), [1, 0, 1, 0, 0]);
}

#[test]
fn a_repeated_report_does_not_end_the_next_attempt_on_the_same_node() {
    let (mut cluster, _) =
        idle(3, 1, |spec| spec.attempts(3).backoff(Backoff::new(secs(0), secs(0))));
    let id = cluster.enqueue(JOB);
    cluster.granted(take("ghost", 1));
    let again = WorkerPoll { want: 1, ..report("ghost", 2, AttemptId(id, 1), failed(false)) };
    assert_eq!(cluster.granted(again), Some((id, 2)));
    let repeat = WorkerPoll {
        held: vec![AttemptId(id, 2)],
        ..report("ghost", 3, AttemptId(id, 1), failed(true))
    };
    assert_eq!(cluster.haunt(repeat).unwrap().revoked, []);
    assert_eq!(cluster.counts(), [0, 1, 0, 0, 1]);
    for number in 4..6 {
        cluster.haunt(report("ghost", number, AttemptId(id, 2), AttemptOutcome::Done));
        assert_eq!(cluster.counts(), [0, 0, 1, 0, 1]);
        cluster.fail_over();
    }
}

#[test]
fn a_silent_node_loses_its_job_with_the_lease_and_its_late_results_are_refused() {
    let (mut cluster, _) = idle(4, 1, |spec| spec);
    let id = cluster.enqueue(JOB);
    cluster.granted(WorkerPoll { lease_ms: 2000, ..take("ghost", 1) });
    cluster.run_for(millis(1800));
    assert_eq!(cluster.counts(), [0, 1, 0, 0, 0]);
    cluster.run_for(millis(400));
    assert_eq!(cluster.granted(take("other", 1)), Some((id, 2)));

    let renewal = WorkerPoll { held: vec![AttemptId(id, 1)], ..poll("ghost", 2) };
    assert_eq!(cluster.haunt(renewal).unwrap().revoked, [AttemptId(id, 1)]);
    for (number, outcome) in
        (3..).zip([AttemptOutcome::Done, failed(true), AttemptOutcome::Released])
    {
        cluster.haunt(report("ghost", number, AttemptId(id, 1), outcome));
        assert_eq!(cluster.counts(), [0, 1, 0, 0, 1]);
    }
    cluster.haunt(report("other", 2, AttemptId(id, 1), AttemptOutcome::Done));
    assert_eq!(cluster.counts(), [0, 0, 1, 0, 1]);
}

#[test]
fn a_paused_node_that_comes_back_takes_no_further_step_of_its_superseded_attempt() {
    for (seed, span) in [(5, 5000), (6, 20_000)] {
        let (mut cluster, log) = working(seed, |spec| spec.lease(secs(3)));
        cluster.enqueue(Chore::Sleep(span));
        let paused = cluster.await_run(&log, 1);
        cluster.pause(paused);
        cluster.await_run(&log, 2);
        cluster.run_for(secs(3));
        cluster.resume(paused);
        cluster.run_for(millis(500));
        assert_eq!(cluster.counts(), [0, 1, 0, 0, 1], "only the second attempt can finish it");
        cluster.work_off();
        assert_eq!(cluster.counts(), [0, 0, 1, 0, 1]);
        assert_eq!(log.story(), [(1, Some(false)), (2, Some(true))]);
    }
}

/// The leader has the calls and commits them with the third node, but its replies are lost.
#[test]
fn calls_whose_replies_die_with_the_leader_take_effect_once() {
    let (mut cluster, log) = idle(7, 1, |spec| spec.workers(4, 4));
    let leader = cluster.leader_of("any");
    let caller = (leader + 1) % 3;
    cluster.employ(caller, &log);
    let dead = cluster.enqueue(Chore::FailForGood);
    cluster.work_off();
    log.is_cured.store(true, Relaxed);
    cluster.enqueue_many(8, Chore::Sleep(200));
    cluster.await_run(&log, 5);

    cluster.cut_one_way(leader, caller);
    let calls = cluster.spawn(caller, async move |node| {
        let queue = chores(&node);
        let (put, sent) = tokio::join!(queue.enqueue(&JOB).into_future(), queue.retry(dead));
        (put.is_ok(), sent.unwrap())
    });
    cluster.run_for(millis(300));
    let seen = cluster.on(leader, async |node| chores(&node).status().await.unwrap());
    assert!(!calls.is_done() && (seen.enqueued, seen.dead) == (10, 0) && seen.finished > 0);
    cluster.crash(leader);
    assert_eq!(cluster.join(calls), (true, true));
    assert_eq!(cluster.work_off().enqueued, 10);
    assert_eq!((cluster.counts(), log.runs().len()), ([0, 0, 10, 0, 1], 11));
}

#[test]
fn a_leader_in_a_minority_hands_out_nothing() {
    let (mut cluster, log) = idle(8, 1, |spec| spec);
    let leader = cluster.leader_of("any");
    let id = cluster.enqueue(JOB);
    cluster.run_for(millis(200));
    cluster.isolate(leader);
    cluster.employ(leader, &log);
    cluster.run_for(secs(3));
    assert_eq!(log.runs().len(), 0);
    cluster.heal();
    assert_eq!((cluster.work_off().finished, log.succeeded()), (1, [id].into()));
    assert_eq!(log.story(), [(1, Some(true))]);
}

#[test]
fn planned_moves_repeat_no_job() {
    let (mut cluster, log) = idle(9, 1, |spec| spec.workers(8, 8));
    (0..3).for_each(|node| cluster.employ(node, &log));
    cluster.enqueue_many(600, Chore::Sleep(200));
    for _ in 0..4 {
        let to = (cluster.leader_of("any") + 1) % 3;
        cluster.pin("any", to);
        cluster.wait("it has moved", |cluster| cluster.leads(to) == 1);
    }
    assert!(cluster.queue_status().ready > 0);
    assert_eq!((cluster.work_off().failed_attempts, log.runs().len()), (0, 600));
}
