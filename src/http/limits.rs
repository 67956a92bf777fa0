//! Limits the rate of requests, and how many run at once. One that is past a limit is refused at
//! once: nothing queues here.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::{Request, State},
    http::{Method, StatusCode},
    middleware::Next,
    response::Response,
};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use super::{
    body::{self, BodyLimits},
    problem::Problem,
    request::waits,
};
use crate::config::HttpConfig;

/// Enough for some scrapers and open dashboards.
const STATUS_REQUESTS_MAX: usize = 64;

/// The requests of this long may come at once.
const BURST: Duration = Duration::from_secs(1);

/// Each kind of request has permits of its own, so that none can crowd out another.
pub(super) struct RequestLimits {
    rate: Option<RateLimiter>,
    bodies: BodyLimits,
    working: Semaphore,
    /// For those that wait for a workflow's end, perhaps for minutes, and cost next to nothing.
    waiting: Semaphore,
    /// For an operator's view of the node, which is needed most under overload.
    status: Semaphore,
}

/// A token bucket, kept as the time at which it will be full again.
struct RateLimiter {
    per_second: u32,
    full_at: Mutex<Instant>,
}

pub(super) async fn admit(
    State(limits): State<Arc<RequestLimits>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let is_read = request.method().is_safe();
    if !is_for_status(&request)
        && let Some(rate) = &limits.rate
        && !rate.allows(Instant::now())
    {
        body::ignore(request);
        let detail =
            format!("the node takes {} requests a second (http.rate_limit)", rate.per_second);
        return Err(Problem::new(StatusCode::TOO_MANY_REQUESTS, "rate_limited", detail));
    }
    // First, so that a client that sends slowly holds no permit.
    let request = limits.bodies.read(request).await?;
    let (permits, what) = if is_for_status(&request) {
        (&limits.status, "requests for its status as it takes")
    } else if request.method() == Method::GET && waits(request.uri()) {
        (&limits.waiting, "waiting requests as it takes (http.requests_max)")
    } else {
        (&limits.working, "requests as it takes (http.requests_max)")
    };
    let _permit = permits.try_acquire().map_err(|_| {
        Problem::unavailable("too_many_requests", format!("the node has as many {what}"))
    })?;
    limits.bodies.hold(next.run(request).await, is_read).await
}

impl RequestLimits {
    pub(super) fn new(config: &HttpConfig) -> Self {
        Self {
            rate: (config.rate_limit > 0)
                .then(|| RateLimiter::new(config.rate_limit, Instant::now())),
            bodies: BodyLimits::new(config),
            working: Semaphore::new(config.requests_max),
            waiting: Semaphore::new(config.requests_max),
            status: Semaphore::new(STATUS_REQUESTS_MAX),
        }
    }
}

/// axum has taken off any prefix under which the routes are nested.
fn is_for_status(request: &Request) -> bool {
    request.method() == Method::GET
        && match request.uri().path() {
            "/metrics" | "/v1/cluster" | "/v1/health" | "/v1/pools" => true,
            "/v1/scaling" | "/v1/scaling/decisions" => true,
            path => path.starts_with("/v1/dashboard/"),
        }
}

impl RateLimiter {
    fn new(per_second: u32, now: Instant) -> Self {
        Self { per_second, full_at: Mutex::new(now) }
    }

    fn allows(&self, now: Instant) -> bool {
        let mut full_at = self.full_at.lock();
        let then = now.max(*full_at) + Duration::from_secs(1) / self.per_second;
        let has_room = then <= now + BURST;
        if has_room {
            *full_at = then;
        }
        has_room
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seconds_worth_may_come_at_once_and_no_more_is_saved_up() {
        let start = Instant::now();
        let rate = RateLimiter::new(50, start);
        let taken = |millis| {
            (0..1000).filter(|_| rate.allows(start + Duration::from_millis(millis))).count()
        };
        assert_eq!([0, 10, 20, 520, 60_000].map(taken), [50, 0, 1, 25, 50]);
    }
}
