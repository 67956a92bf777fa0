//! Counts the requests that are under way, so that the policy for overload can refuse one
//! before its body is read.
//!
//! Each [`Group`] has a fixed number of places, and a share of the memory for bodies. Each target has
//! a share of its group's, and each service one of the connections.
//!
//! A mailbox or a log may hold more work than fits in a call's deadline. A call that fails late is
//! the sign of that. From then on its target and its group get half as many calls at once as they
//! answered during that wait. One that is well but for a few stuck calls answers so many that this
//! is no hindrance. Quick answers raise the limit again, and it is forgotten when no call is left.

use std::{collections::HashMap, hash::BuildHasher, time::Duration};

use axum::http::StatusCode;
use parking_lot::Mutex;
use tokio::time::Instant;
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use super::{
    body,
    party::{Group, Party},
    problem::Problem,
};
use crate::{
    config::HttpConfig,
    remote::admission::{LARGE_BYTES, LATE_SHARE, is_within_share},
};

/// Enough for some scrapers, open dashboards and operators.
const OPERATOR_REQUESTS_MAX: usize = 64;

/// What each quick answer adds to a limit, which so grows by a quarter in one round of calls. The
/// wait may then pass half the deadline, but by too little to reach the deadline.
const LIMIT_GROWTH: f64 = 0.25;

/// A target that answers nothing must still get the calls that show when it does again.
const TARGET_LIMIT_MIN: f64 = 8.0;

/// A target's further requests count against its own limit alone, so that the backlog of one that is
/// stuck is not held against its group.
const COUNTED_FOR_TARGET_MAX: usize = 4;

/// A few stuck targets leave room for the others.
const GROUP_LIMIT_MIN: f64 = 32.0;

pub(super) struct Places {
    requests_max: usize,
    /// Of all groups together. Each request takes a connection.
    total_max: usize,
    bytes_max: usize,
    late_after: Duration,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    /// Only those with a request under way, so at most three for each request.
    backlogs: HashMap<u64, Backlog>,
    requests: usize,
    bytes: usize,
}

#[derive(Default, Clone, Copy)]
struct Backlog {
    requests: usize,
    /// Those of them that do not count against `limit`.
    uncounted: usize,
    /// Of large bodies.
    bytes: usize,
    answered: u64,
    limit: Option<f64>,
}

/// Where one request counts.
struct Account {
    id: u64,
    /// `None` if a late failure says nothing of what the next call will meet.
    limit_min: Option<f64>,
    answered_before: u64,
}

/// Counts one request as under way until it is dropped.
pub(super) struct Place<'a> {
    places: &'a Places,
    /// Its group's, its target's, and its service's over all leaders.
    accounts: [Option<Account>; 3],
    bytes: usize,
    entered: Instant,
}

impl Places {
    pub(super) fn new(config: &HttpConfig, deadline: Duration) -> Self {
        Self {
            requests_max: config.requests_max,
            total_max: config.connections_max.max(config.requests_max),
            bytes_max: usize::try_from(config.body_memory_limit).unwrap_or(usize::MAX),
            late_after: deadline.mul_f64(LATE_SHARE),
            counts: Mutex::default(),
        }
    }

    /// For a request with a body of `bytes`.
    pub(super) fn enter(&self, party: &Party, bytes: usize) -> Result<Place<'_>, Problem> {
        let bytes = if bytes > LARGE_BYTES { bytes } else { 0 };
        let mut accounts = accounts(party, bytes > 0);
        let mut counts = self.counts.lock();
        let [group, target, service] = accounts.each_ref().map(|account| {
            account.as_ref().and_then(|it| counts.backlogs.get(&it.id)).copied().unwrap_or_default()
        });
        let requests_max = match party.group {
            Group::Status | Group::Orders | Group::Listings => OPERATOR_REQUESTS_MAX,
            _ => self.requests_max,
        };
        let free_bytes = self.bytes_max.saturating_sub(counts.bytes);
        let has_place =
            is_within_share(target.requests, requests_max.saturating_sub(group.requests))
                && (party.group == Group::Status
                    || is_within_share(
                        service.requests.max(group.requests),
                        self.total_max.saturating_sub(counts.requests),
                    ));
        let shortage = if group.is_at_limit() || target.is_at_limit() {
            Some(Shortage::Time)
        } else if !has_place {
            Some(Shortage::Places)
        } else if bytes > 0 && !is_within_share(group.bytes + target.bytes, free_bytes) {
            Some(Shortage::Memory)
        } else {
            None
        };
        if let Some(shortage) = shortage {
            drop(counts);
            return Err(shortage.refusal(&party.group));
        }
        counts.requests += 1;
        counts.bytes += bytes;
        for account in accounts.iter_mut().flatten() {
            let backlog = counts.backlogs.entry(account.id).or_default();
            backlog.requests += 1;
            backlog.bytes += bytes;
            account.answered_before = backlog.answered;
        }
        if target.requests >= COUNTED_FOR_TARGET_MAX {
            counts.of(&accounts[0]).expect("it was just counted").uncounted += 1;
        }
        Ok(Place { places: self, accounts, bytes, entered: Instant::now() })
    }
}

/// Large calls wait for their permits, and small ones pass them. So the two are counted apart.
fn accounts(Party { group, target }: &Party, is_large: bool) -> [Option<Account>; 3] {
    let (group_min, target_min) = match group {
        Group::Served(..) => (Some(GROUP_LIMIT_MIN), Some(TARGET_LIMIT_MIN)),
        Group::Pool(_) => (Some(TARGET_LIMIT_MIN), None),
        // One shard may be lost for good while another only moves.
        Group::Unserved => (None, Some(TARGET_LIMIT_MIN)),
        Group::Status | Group::Orders | Group::Listings | Group::Waits => (None, None),
    };
    let is_apart = is_large && matches!(group, Group::Served(..));
    let service = match group {
        Group::Served(service, _) => Some(Xxh3DefaultBuilder.hash_one(("service", service))),
        _ => None,
    };
    let group = Xxh3DefaultBuilder.hash_one((group, is_apart));
    let account = |id, limit_min| Account { id, limit_min, answered_before: 0 };
    let target = target.map(|target| Xxh3DefaultBuilder.hash_one((group, target)));
    [
        Some(account(group, group_min)),
        target.map(|id| account(id, target_min)),
        service.map(|id| account(id, None)),
    ]
}

impl Counts {
    fn of(&mut self, account: &Option<Account>) -> Option<&mut Backlog> {
        self.backlogs.get_mut(&account.as_ref()?.id)
    }
}

impl Backlog {
    fn is_at_limit(&self) -> bool {
        self.limit.is_some_and(|limit| (self.requests - self.uncounted) as f64 >= limit)
    }
}

enum Shortage {
    Time,
    Places,
    Memory,
}

impl Shortage {
    fn refusal(self, group: &Group) -> Problem {
        let too_many = |what: &str| {
            Problem::unavailable("too_many_requests", format!("the node has as many {what}"))
        };
        match (self, group) {
            (_, Group::Unserved) => {
                let detail = "not delivered: its shard has no leader, and many calls wait for one";
                Problem::unavailable("no_leader", detail)
            }
            (Self::Memory, _) => body::out_of_memory(),
            (Self::Time, _) => {
                let detail = "its target has as many calls as it can answer in time";
                Problem::new(StatusCode::TOO_MANY_REQUESTS, "overloaded", detail)
            }
            (Self::Places, Group::Status) => too_many("requests for its status as it takes"),
            (Self::Places, Group::Orders) => too_many("orders of operators as it takes"),
            (Self::Places, Group::Listings) => too_many("listings as it takes"),
            (Self::Places, Group::Waits) => {
                too_many("waiting requests as it takes (http.requests_max)")
            }
            (Self::Places, Group::Pool(_) | Group::Served(..)) => {
                too_many("requests to this target as it takes (http.requests_max)")
            }
        }
    }
}

impl Place<'_> {
    /// For a request that has its answer. One that is only dropped says nothing of its target.
    pub(super) fn leave(self, is_answered: bool) {
        let is_late = self.entered.elapsed() >= self.places.late_after;
        let mut counts = self.places.counts.lock();
        for account in self.accounts.iter().flatten() {
            let backlog = counts.backlogs.get_mut(&account.id).expect("this request counts in it");
            backlog.answered += u64::from(is_answered);
            let answered_meanwhile = (backlog.answered - account.answered_before) as f64;
            backlog.limit = match (is_answered, is_late) {
                (true, false) => backlog.limit.map(|limit| limit + LIMIT_GROWTH),
                (false, true) => account.limit_min.map(|min| min.max(answered_meanwhile / 2.0)),
                _ => backlog.limit,
            };
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut counts = self.places.counts.lock();
        counts.requests -= 1;
        counts.bytes -= self.bytes;
        let [group, target, _] = &self.accounts;
        if counts.of(target).is_some_and(|it| it.requests > COUNTED_FOR_TARGET_MAX) {
            counts.of(group).expect("this request counts in it").uncounted -= 1;
        }
        for account in self.accounts.iter().flatten() {
            let backlog = counts.backlogs.get_mut(&account.id).expect("this request counts in it");
            backlog.requests -= 1;
            backlog.bytes -= self.bytes;
            if backlog.requests == 0 {
                counts.backlogs.remove(&account.id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::{
        sync::Semaphore,
        time::{sleep, timeout_at},
    };

    use super::*;
    use crate::http::party::Service;

    const DEADLINE: Duration = Duration::from_secs(5);
    const JOB: Duration = Duration::from_millis(200);

    /// Whether it is answered in time.
    async fn call(workers: &Semaphore) -> bool {
        let deadline = Instant::now() + DEADLINE;
        let Ok(_worker) = timeout_at(deadline, workers.acquire()).await else { return false };
        sleep(JOB).await;
        Instant::now() <= deadline
    }

    fn places() -> Places {
        Places::new(&HttpConfig::default(), DEADLINE)
    }

    fn pool(name: &str) -> Party {
        Party { group: Group::Pool(name.into()), target: None }
    }

    fn key(service: Service, key: u64) -> Party {
        Party { group: Group::Served(service, "a".parse().unwrap()), target: Some(key) }
    }

    /// Offers a minute of calls, `gap` apart, to workers that can do 20 a second. Returns how many
    /// were answered in time, and how many were refused.
    async fn offer(gap: Duration) -> (usize, usize) {
        let places = places();
        let workers = Semaphore::new(4);
        let offer = async |number| {
            sleep(gap * number as u32).await;
            assert!(places.enter(&pool("other"), 0).is_ok());
            let place = places.enter(&pool("jobs"), 0).ok()?;
            let is_answered = call(&workers).await;
            place.leave(is_answered);
            Some(is_answered)
        };
        let outcomes = join_all((0..60_000 / gap.as_millis()).map(offer)).await;
        assert!(places.counts.lock().backlogs.is_empty());
        let count = |outcome| outcomes.iter().filter(|it| **it == outcome).count();
        (count(Some(true)), count(None))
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
    async fn a_stuck_call_limits_its_group_to_what_the_others_show_that_it_can_do() {
        for (others, room) in [(0, 31), (1000, 499)] {
            let places = places();
            let enter = |id| places.enter(&key(Service::Workflows("order".into()), id), 0);
            let stuck = enter(0).unwrap();
            let _under_way = enter(1).unwrap();
            for _ in 0..others {
                enter(2).unwrap().leave(true);
            }
            sleep(DEADLINE).await;
            stuck.leave(false);
            let admitted: Vec<_> = (3..2000).map_while(|id| enter(id).ok()).collect();
            assert_eq!(admitted.len(), room);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_backlog_of_a_stuck_key_is_not_held_against_the_other_keys() {
        let places = places();
        let enter = |id| places.enter(&key(Service::Cache, id), 0);
        let mut stuck: Vec<_> = (0..500).map(|_| enter(0).unwrap()).collect();
        sleep(DEADLINE).await;
        while let Some(place) = stuck.pop() {
            place.leave(false);
            assert!(enter(1).is_ok(), "{} are stuck", stuck.len());
        }
        assert!(places.counts.lock().backlogs.is_empty());
    }

    #[tokio::test]
    async fn one_service_on_many_leaders_leaves_half_of_the_connections_to_the_others() {
        let places = places();
        let enter = |id: u64| {
            let group = Group::Served(Service::Cache, format!("n{}", id % 5).parse().unwrap());
            places.enter(&Party { group, target: Some(id) }, 0).ok()
        };
        let flood: Vec<_> = (0..).map_while(enter).collect();
        assert_eq!(flood.len(), HttpConfig::default().connections_max / 2);
        assert!(places.enter(&pool("jobs"), 0).is_ok());
    }

    #[tokio::test]
    async fn floods_of_large_bodies_leave_memory_for_others_and_places_for_small_ones() {
        const MIB: usize = 1024 * 1024;
        let places = places();
        let flood = |service: Service, keys: u64| -> Vec<_> {
            (0..).map_while(|n| places.enter(&key(service.clone(), n % keys), MIB).ok()).collect()
        };
        let floods = [flood(Service::Workflows("order".into()), 1000), flood(Service::Cache, 1)];
        assert_eq!(floods.each_ref().map(Vec::len), [32, 11]);
        for (service, bytes) in [
            (Service::Activities, MIB),
            (Service::Cache, MIB),
            (Service::Workflows("order".into()), 1),
        ] {
            assert!(places.enter(&key(service, 7), bytes).is_ok());
        }
    }
}
