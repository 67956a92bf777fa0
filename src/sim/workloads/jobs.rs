//! The workload `queue`: jobs that succeed, fail at first, or never succeed, and the check that
//! none is lost or has two results.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    actor::Backoff,
    jobs::{Attempt, Error, JobError, JobId, Queue, QueueSpec, Status},
    node::Node,
    sim::{Operation, Simulation, inject_panic, scenario::ScenarioSpec},
};

const QUEUE: &str = "sim.queue";

const ATTEMPTS: u32 = 4;

/// A job that can succeed dies only if faults take all its attempts. One in so many may.
const FINISHED_PER_SOUND_DEAD_LETTER: u64 = 50;

#[derive(Serialize, Deserialize)]
struct TestJob {
    operation: u64,
    millis: u64,
    behaviour: Behaviour,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Behaviour {
    Sound,
    FailsAtFirst,
    AlwaysFails,
    AlwaysPanics,
    Hangs,
}

/// What the workload has seen on all nodes. It outlives their crashes.
#[derive(Default)]
struct Observations {
    accepted: BTreeSet<JobId>,
    /// The one job that each operation may have made.
    ids: BTreeMap<u64, JobId>,
    succeeded: BTreeSet<JobId>,
}

type SharedObservations = Arc<Mutex<Observations>>;

impl Observations {
    fn see(&mut self, operation: u64, id: JobId) {
        let first = *self.ids.entry(operation).or_insert(id);
        assert_eq!(first, id, "operation {operation} has made two jobs");
    }

    fn judge(&self, status: &Status, dead: &BTreeSet<JobId>) -> Result<(), String> {
        if status.ready + status.delayed + status.running > 0 {
            return Err(format!("jobs are left: {status:?}"));
        }
        let has_ended = |id: &&JobId| self.succeeded.contains(*id) || dead.contains(*id);
        if let Some(lost) = self.accepted.iter().find(|id| !has_ended(id)) {
            return Err(format!("job {lost} was accepted, never succeeded, and is no dead letter"));
        }
        // A job can succeed where its result no longer counts, and then die.
        let finished = self.succeeded.difference(dead).count() as u64;
        let dead = dead.len() as u64;
        if (status.finished, status.dead, status.enqueued) != (finished, dead, finished + dead) {
            return Err(format!("{finished} jobs finished and {dead} died, but it has {status:?}"));
        }
        if finished == 0 { Err("no job finished".into()) } else { Ok(()) }
    }
}

/// `unlucky` jobs are dead letters although they can succeed.
fn judge_sound_dead_letters(sound_but_dead: u64, finished: u64) -> Result<(), String> {
    if sound_but_dead > finished.div_ceil(FINISHED_PER_SOUND_DEAD_LETTER) {
        return Err(format!(
            "{sound_but_dead} sound jobs are dead letters, and {finished} finished"
        ));
    }
    Ok(())
}

pub(super) fn equip(simulation: Simulation, _: &ScenarioSpec) -> Simulation {
    let observed = SharedObservations::default();
    let [at_work, at_call, at_end] = [(); 3].map(|()| observed.clone());
    let backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(500));
    let spec = move || {
        let spec =
            QueueSpec::<TestJob>::new(QUEUE).workers(2, 32).attempts(ATTEMPTS).backoff(backoff);
        let [timeout, lease, to_stop] = [1000, 3000, 200].map(Duration::from_millis);
        spec.timeout(timeout).lease(lease).stop_timeout(to_stop)
    };
    simulation
        .hosting(move |builder| builder.queue(spec()))
        .on_start(move |node| work(node, at_work))
        .workload("queue", move |node, operation| enqueue(node, operation, at_call.clone()))
        .invariant("every_job_finished_once_or_is_dead", move |node| check(node, at_end.clone()))
}

fn queue(node: &Node) -> Queue<TestJob> {
    node.queue(QUEUE).expect("every node hosts it")
}

async fn work(node: Node, observed: SharedObservations) -> Result<(), Error> {
    queue(&node).work(move |test_job, attempt| run(test_job, attempt, observed.clone())).await
}

async fn run(
    test_job: TestJob,
    attempt: Attempt,
    observed: SharedObservations,
) -> Result<(), JobError> {
    observed.lock().see(test_job.operation, attempt.id);
    tokio::time::sleep(Duration::from_millis(test_job.millis)).await;
    match test_job.behaviour {
        Behaviour::FailsAtFirst if attempt.number == 1 => Err(JobError::retryable("not yet")),
        Behaviour::AlwaysFails => Err(JobError::retryable("never")),
        Behaviour::AlwaysPanics => inject_panic(),
        Behaviour::Hangs => std::future::pending().await,
        Behaviour::Sound | Behaviour::FailsAtFirst => {
            observed.lock().succeeded.insert(attempt.id);
            Ok(())
        }
    }
}

async fn enqueue(
    node: Node,
    operation: Operation,
    observed: SharedObservations,
) -> Result<(), Error> {
    let mut rng = fastrand::Rng::with_seed(operation.random);
    let behaviour = match rng.u8(..100) {
        0 => Behaviour::Hangs,
        1..3 => Behaviour::AlwaysPanics,
        3..5 => Behaviour::AlwaysFails,
        5..15 => Behaviour::FailsAtFirst,
        _ => Behaviour::Sound,
    };
    let test_job = TestJob { operation: operation.id, millis: rng.u64(..400), behaviour };
    let delay = Duration::from_millis(if rng.u8(..5) == 0 { rng.u64(..2000) } else { 0 });
    let accept = |id| {
        let mut observed = observed.lock();
        observed.see(operation.id, id);
        observed.accepted.insert(id);
    };
    let job = || queue(&node).enqueue(&test_job).after(delay);
    if rng.bool() {
        return job().await.map(accept);
    }
    // Twice under one key, even if the first call succeeded. Both must give the same job.
    let key = operation.id.to_string();
    let first = job().keyed(&key).await.map(accept);
    first.or(job().keyed(&key).await.map(accept))
}

async fn check(node: Node, observed: SharedObservations) -> Result<(), String> {
    let queue = queue(&node);
    let mut dead = BTreeSet::new();
    let mut sound_but_dead = 0;
    let status = queue.status().await.map_err(|error| error.to_string())?;
    loop {
        let page = queue.dead_letters(dead.last().copied(), 100).await;
        let page = page.map_err(|error| error.to_string())?;
        if page.is_empty() {
            observed.lock().judge(&status, &dead)?;
            return judge_sound_dead_letters(sound_but_dead, status.finished);
        }
        for letter in page {
            if letter.attempts != ATTEMPTS {
                return Err(format!("job {} died after {} attempts", letter.id, letter.attempts));
            }
            sound_but_dead += u64::from(matches!(
                letter.job?.behaviour,
                Behaviour::Sound | Behaviour::FailsAtFirst
            ));
            dead.insert(letter.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::ShardId;

    #[test]
    fn the_job_queue_scenario_passes() {
        let report = Simulation::default().play("job-queue", 1).unwrap();
        assert!(report.passed, "{report}");
        assert!(report.checks.iter().any(|check| check.name.starts_with("every_job")));
    }

    #[test]
    fn the_check_lets_only_a_few_sound_jobs_die() {
        assert_eq!(judge_sound_dead_letters(10, 500), Ok(()));
        assert!(judge_sound_dead_letters(11, 500).unwrap_err().contains("11 sound jobs"));
    }

    #[test]
    fn the_check_notices_a_lost_job_and_a_second_result() {
        let [one, two] = [1, 2].map(|n| JobId::new(ShardId(0), n));
        let observed =
            Observations { accepted: [one, two].into(), succeeded: [one].into(), ids: [].into() };
        let status = Status { enqueued: 2, finished: 1, dead: 1, ..Status::default() };
        assert_eq!(observed.judge(&status, &[two].into()), Ok(()));
        assert!(observed.judge(&status, &[].into()).unwrap_err().contains("never succeeded"));
        assert!(observed.judge(&Status { finished: 2, ..status }, &[two].into()).is_err());
    }
}
