//! Keeps the calls to a pool, an entity or a type of entities to as many as it can answer in time.
//!
//! A mailbox or a log may hold more work than fits in a call's deadline. Under lasting overload each
//! call is then done just too late, so that all the work is done and none of it is answered. A call
//! that runs out of time is the sign of that. From then on its target gets half as many calls at once
//! as it answered during that wait, which makes them wait half as long. A target that is well but for
//! a few stuck calls answers so many that this is no hindrance. Quick answers raise the limit again,
//! and it is forgotten when no call is left.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use axum::http::StatusCode;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::problem::Problem;

/// A call that fails after this share of its deadline ran out of time, whatever reason it is given.
const TIMED_OUT_SHARE: f64 = 0.9;

/// What each quick answer adds to the limit, which so grows by a quarter in one round of calls. The
/// wait may then pass half the deadline, but by too little to reach the deadline.
const LIMIT_GROWTH: f64 = 0.25;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum CallTarget {
    Pool(String),
    /// All entities of a type. They share disks and schedulers, which none of them need fill alone.
    Type(String),
    Entity(String, String),
}

impl CallTarget {
    /// One that answers nothing must still get the calls that show when it does again.
    fn limit_min(&self) -> f64 {
        match self {
            Self::Pool(_) | Self::Entity(..) => 8.0,
            // One stuck entity leaves room for the others.
            Self::Type(_) => 16.0,
        }
    }
}

pub(super) struct Backlogs {
    deadline: Duration,
    /// Only those with a call under way, so at most two for each request.
    by_target: Mutex<BTreeMap<CallTarget, Backlog>>,
}

#[derive(Default)]
struct Backlog {
    calls: u32,
    answered: u64,
    limit: Option<f64>,
}

/// Counts one call as under way until it is dropped.
pub(super) struct Permit {
    backlogs: Arc<Backlogs>,
    target: CallTarget,
    entered: Instant,
    answered_before: u64,
}

impl Backlogs {
    pub(super) fn new(deadline: Duration) -> Self {
        Self { deadline, by_target: Mutex::default() }
    }

    pub(super) fn enter(self: &Arc<Self>, target: CallTarget) -> Result<Permit, Problem> {
        let mut all = self.by_target.lock();
        let backlog = all.entry(target.clone()).or_default();
        if backlog.limit.is_some_and(|limit| f64::from(backlog.calls) >= limit) {
            let (CallTarget::Pool(name) | CallTarget::Type(name) | CallTarget::Entity(name, _)) =
                &target;
            let detail = format!("{name:?} has as many calls as it can answer in time");
            return Err(Problem::new(StatusCode::TOO_MANY_REQUESTS, "overloaded", detail));
        }
        backlog.calls += 1;
        let entered = Instant::now();
        let answered_before = backlog.answered;
        Ok(Permit { backlogs: self.clone(), target, entered, answered_before })
    }
}

impl Permit {
    pub(super) fn leave(self, is_answered: bool) {
        let took = self.entered.elapsed();
        let deadline = self.backlogs.deadline;
        let mut all = self.backlogs.by_target.lock();
        let Some(backlog) = all.get_mut(&self.target) else { return };
        if is_answered {
            backlog.answered += 1;
            if took < deadline / 2 {
                backlog.limit = backlog.limit.map(|limit| limit + LIMIT_GROWTH);
            }
        } else if took >= deadline.mul_f64(TIMED_OUT_SHARE) {
            let answered = (backlog.answered - self.answered_before) as f64;
            backlog.limit = Some((answered / 2.0).max(self.target.limit_min()));
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut all = self.backlogs.by_target.lock();
        let Some(backlog) = all.get_mut(&self.target) else { return };
        backlog.calls -= 1;
        if backlog.calls == 0 {
            all.remove(&self.target);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        sync::Semaphore,
        task::JoinSet,
        time::{sleep, timeout_at},
    };

    use super::*;

    const DEADLINE: Duration = Duration::from_secs(5);
    const JOB: Duration = Duration::from_millis(200);

    /// Whether it is answered in time.
    async fn call(workers: &Semaphore) -> bool {
        let deadline = Instant::now() + DEADLINE;
        let Ok(_worker) = timeout_at(deadline, workers.acquire()).await else { return false };
        sleep(JOB).await;
        Instant::now() <= deadline
    }

    /// Offers a minute of calls, `gap` apart, to workers that can do 20 a second. Returns how many
    /// were answered in time, and how many were refused.
    async fn offer(gap: Duration) -> (usize, usize) {
        let backlogs = Arc::new(Backlogs::new(DEADLINE));
        let workers = Arc::new(Semaphore::new(4));
        let mut calls = JoinSet::new();
        let mut refused = 0;
        for _ in 0..60_000 / gap.as_millis() {
            sleep(gap).await;
            let Ok(permit) = backlogs.enter(CallTarget::Pool("jobs".into())) else {
                refused += 1;
                assert!(backlogs.enter(CallTarget::Pool("other".into())).is_ok());
                continue;
            };
            let workers = workers.clone();
            calls.spawn(async move {
                let is_answered = call(&workers).await;
                permit.leave(is_answered);
                is_answered
            });
        }
        let answered = calls.join_all().await.into_iter().filter(|&it| it).count();
        assert!(backlogs.by_target.lock().is_empty());
        (answered, refused)
    }

    #[tokio::test(start_paused = true)]
    async fn a_tenfold_load_is_refused_early_and_the_work_that_is_done_is_answered() {
        let (answered, refused) = offer(Duration::from_millis(5)).await;
        assert!(answered > 1050 && refused > 9000, "{answered} answered, {refused} refused");
    }

    #[tokio::test(start_paused = true)]
    async fn a_load_that_can_be_met_is_never_refused() {
        assert_eq!(offer(Duration::from_millis(50)).await, (1200, 0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_stuck_call_limits_its_type_to_what_the_others_show_that_it_can_do() {
        for (others, room) in [(0, 15), (1000, 499)] {
            let backlogs = Arc::new(Backlogs::new(DEADLINE));
            let enter = || backlogs.enter(CallTarget::Type("counter".into()));
            let stuck = enter().unwrap();
            let _under_way = enter().unwrap();
            for _ in 0..others {
                enter().unwrap().leave(true);
            }
            sleep(DEADLINE).await;
            stuck.leave(false);
            let admitted: Vec<_> = (0..2000).map_while(|_| enter().ok()).collect();
            assert_eq!(admitted.len(), room);
        }
    }
}
