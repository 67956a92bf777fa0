//! Admits a request, or refuses it at once: nothing queues here.

use std::{sync::Arc, time::Duration};

use axum::{
    RequestPartsExt,
    body::HttpBody,
    extract::{RawPathParams, Request, State},
    http::StatusCode,
    middleware::Next,
    response::Response,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    body::{self, BodyLimits},
    party::{Group, Party},
    places::Places,
    problem::Problem,
};
use crate::{node::Node, remote::admission::LARGE_BYTES};

/// The requests of this long may come at once.
const BURST: Duration = Duration::from_secs(1);

pub(super) struct RequestLimits {
    node: Node,
    rate: Option<RateLimiter>,
    bodies: BodyLimits,
    places: Places,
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
    let (mut head, body) = request.into_parts();
    let parameters = head.extract::<RawPathParams>().await.ok();
    let party = Party::of(&head, parameters.as_ref(), &limits.node);
    let is_read = head.method.is_safe();
    let request = Request::from_parts(head, body);
    if let Err(refusal) = limits.check_head(&party, &request) {
        body::ignore(request);
        return Err(refusal);
    }
    // First, so that a client that sends slowly holds no place.
    let request = limits.bodies.read(request).await?;
    let place = limits.places.enter(&party, announced_bytes(&request))?;
    let answer = next.run(request).await;
    place.leave(!matches!(answer.status().as_u16(), 429 | 503 | 504));
    limits.bodies.hold(answer, is_read).await
}

impl RequestLimits {
    pub(super) fn new(node: &Node) -> Self {
        let config = &node.config().http;
        Self {
            node: node.clone(),
            rate: (config.rate_limit > 0)
                .then(|| RateLimiter::new(config.rate_limit, Instant::now())),
            bodies: BodyLimits::new(config),
            places: Places::new(config, node.config().actors.ask_timeout),
        }
    }

    fn check_head(&self, party: &Party, request: &Request) -> Result<(), Problem> {
        if party.group != Group::Status
            && let Some(rate) = &self.rate
            && !rate.allows(Instant::now())
        {
            let detail =
                format!("the node takes {} requests a second (http.rate_limit)", rate.per_second);
            return Err(Problem::new(StatusCode::TOO_MANY_REQUESTS, "rate_limited", detail));
        }
        let bytes = announced_bytes(request);
        self.bodies.check_length(bytes)?;
        // A small body comes with its head, and costs less to read than a second look.
        if request.body().size_hint().exact().is_none() || bytes > LARGE_BYTES {
            self.places.enter(party, bytes)?;
        }
        Ok(())
    }
}

fn announced_bytes(request: &Request) -> usize {
    usize::try_from(request.body().size_hint().lower()).unwrap_or(usize::MAX)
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
