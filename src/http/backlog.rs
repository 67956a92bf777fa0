//! Keeps the calls to one pool or entity to as many as it can answer in time.
//!
//! A mailbox may hold more work than fits in a call's deadline. Under lasting overload each call
//! then starts just before its deadline, so that all the work is done and none of it is answered.
//! A call that times out in the mailbox is the sign of that. From then on the target gets half as
//! many calls at once as it handled during that wait, which makes them wait half as long. Quick
//! answers raise the limit again, and it is forgotten when no call is left.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use axum::http::StatusCode;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Problem;
use crate::actor::{Failure, Reason};

/// A target that has handled nothing must still get the calls that show when it does again.
const LIMIT_MIN: f64 = 8.0;

/// For each quick answer, and so a quarter for each time that the backlog turns over. The wait
/// then overshoots half the deadline by too little to reach it.
const GROWTH: f64 = 0.25;

/// A pool, or an entity's type and id.
type Target = (String, String);

pub(super) struct Backlogs {
    deadline: Duration,
    /// Only those with a call under way, so no more than there are requests.
    by_target: Mutex<BTreeMap<Target, Backlog>>,
}

#[derive(Default)]
struct Backlog {
    calls: u32,
    handled: u64,
    limit: Option<f64>,
}

/// One call's, until it is dropped.
pub(super) struct Place {
    backlogs: Arc<Backlogs>,
    target: Target,
    entered: Instant,
    handled_before: u64,
}

impl Backlogs {
    pub(super) fn new(deadline: Duration) -> Self {
        Self { deadline, by_target: Mutex::default() }
    }

    /// A pool's `id` is empty, which no entity's is.
    pub(super) fn enter(self: &Arc<Self>, name: &str, id: &str) -> Result<Place, Problem> {
        let (target, mut all) = ((name.to_owned(), id.to_owned()), self.by_target.lock());
        let backlog = all.entry(target.clone()).or_default();
        if backlog.limit.is_some_and(|limit| f64::from(backlog.calls) >= limit) {
            let detail = format!("{name:?} has as many calls as it can answer in time");
            return Err(Problem::new(StatusCode::TOO_MANY_REQUESTS, "overloaded", detail));
        }
        backlog.calls += 1;
        let (entered, handled_before) = (Instant::now(), backlog.handled);
        Ok(Place { backlogs: self.clone(), target, entered, handled_before })
    }
}

impl Place {
    pub(super) fn leave(self, outcome: Result<(), &Failure>) {
        let mut all = self.backlogs.by_target.lock();
        let Some(backlog) = all.get_mut(&self.target) else { return };
        match outcome {
            Err(Failure::NotDelivered(Reason::Timeout)) => {
                let handled = (backlog.handled - self.handled_before) as f64;
                backlog.limit = Some((handled / 2.0).max(LIMIT_MIN));
            }
            Err(Failure::NotDelivered(_)) => {}
            Ok(()) if self.entered.elapsed() < self.backlogs.deadline / 2 => {
                backlog.handled += 1;
                backlog.limit = backlog.limit.map(|limit| limit + GROWTH);
            }
            _ => backlog.handled += 1,
        }
    }
}

impl Drop for Place {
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

    async fn call(workers: &Semaphore) -> Result<(), Failure> {
        let deadline = Instant::now() + DEADLINE;
        let worker = timeout_at(deadline, workers.acquire()).await;
        let _worker = worker.map_err(|_| Failure::NotDelivered(Reason::Timeout))?;
        sleep(JOB).await;
        (Instant::now() <= deadline).then_some(()).ok_or(Failure::OutcomeUnknown(Reason::Timeout))
    }

    /// Offers a minute of calls, `gap` apart, to workers that can do 20 a second. Returns how many
    /// were answered in time, and how many were refused.
    async fn offer(gap: Duration) -> (usize, usize) {
        let (backlogs, workers) = (Arc::new(Backlogs::new(DEADLINE)), Arc::new(Semaphore::new(4)));
        let (mut calls, mut refused) = (JoinSet::new(), 0);
        for _ in 0..60_000 / gap.as_millis() {
            sleep(gap).await;
            let Ok(place) = backlogs.enter("jobs", "") else {
                refused += 1;
                assert!(backlogs.enter("other", "").is_ok());
                continue;
            };
            let workers = workers.clone();
            calls.spawn(async move {
                let outcome = call(&workers).await;
                place.leave(outcome.as_ref().copied());
                outcome.is_ok()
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
}
