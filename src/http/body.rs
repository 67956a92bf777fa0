//! Bodies in memory: each within its limit, and all together within theirs.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    body::{Body, HttpBody},
    extract::Request,
    http::{StatusCode, header::EXPECT},
    response::Response,
};
use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::BodyExt;
use tokio::time::timeout;

use super::problem::Problem;
use crate::config::HttpConfig;

/// The default body limit takes this long at 35 kB/s.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// This much of a refused body is read and dropped. Many clients read no answer before they have
/// sent everything, and would see only a reset connection.
const DISCARDED_BYTES_MAX: usize = 128 * 1024 * 1024;

/// A body of this size is not counted, so that large ones cannot crowd out ordinary calls. A
/// connection's own buffers are as large.
const SMALL_BYTES: usize = 16 * 1024;

pub(super) struct BodyLimits {
    each_max: usize,
    total_max: usize,
    total: Arc<AtomicUsize>,
}

/// Bytes that count towards the total until this is dropped.
struct Reservation {
    total: Arc<AtomicUsize>,
    bytes: usize,
}

/// Bytes that count for as long as anything refers to them.
struct Counted {
    bytes: Bytes,
    _reservation: Reservation,
}

impl BodyLimits {
    pub(super) fn new(config: &HttpConfig) -> Self {
        let size = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
        let each_max = size(config.body_limit);
        let total_max = size(config.body_memory_limit);
        Self { each_max, total_max, total: Arc::default() }
    }

    /// For the length that a request's head announces.
    pub(super) fn check_length(&self, bytes: usize) -> Result<(), Problem> {
        if bytes > self.each_max { Err(self.too_large()) } else { Ok(()) }
    }

    /// Reads the body before any route sees it, so that all routes share its limits.
    pub(super) async fn read(&self, request: Request) -> Result<Request, Problem> {
        let (parts, mut body) = request.into_parts();
        let read = timeout(BODY_TIMEOUT, self.collect(&mut body)).await;
        match read {
            Ok(Ok(whole)) => Ok(Request::from_parts(parts, whole.into())),
            Ok(Err(problem)) => {
                discard(body);
                Err(problem)
            }
            Err(_) => {
                let detail = format!("the body did not arrive within {BODY_TIMEOUT:?}");
                Err(Problem::new(StatusCode::REQUEST_TIMEOUT, "slow_body", detail))
            }
        }
    }

    /// Memory is taken as bytes arrive, so a client cannot hold any by only announcing them.
    async fn collect(&self, body: &mut Body) -> Result<Bytes, Problem> {
        let announced = body.size_hint().exact().and_then(|it| usize::try_from(it).ok());
        let mut whole = Vec::<u8>::new();
        let mut reservation = self.reservation();
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| Problem::bad_request("bad_body", error))?;
            let data = frame.into_data().unwrap_or_default();
            let length = whole.len() + data.len();
            if length > self.each_max {
                return Err(self.too_large());
            }
            if length > whole.capacity() {
                let room = (length * 2).min(announced.unwrap_or(self.each_max)).max(length);
                if room > SMALL_BYTES && !reservation.grow_to(room, self.total_max) {
                    return Err(out_of_memory());
                }
                whole.reserve_exact(room - whole.len());
            }
            whole.extend_from_slice(&data);
        }
        Ok(Bytes::from_owner(Counted { bytes: whole.into(), _reservation: reservation }))
    }

    /// Counts an answer until its client has taken it. One to a request that only read is refused
    /// if there is no room; any other has to be given. A streamed one is made as it is taken.
    pub(super) async fn hold(&self, answer: Response, is_read: bool) -> Result<Response, Problem> {
        let size = answer.body().size_hint().exact().and_then(|it| usize::try_from(it).ok());
        let Some(size) = size.filter(|&size| size > SMALL_BYTES) else { return Ok(answer) };
        // One that is larger than the whole limit can still be had alone.
        let mut reservation = self.reservation();
        let total_max = self.total_max.max(size);
        if !reservation.grow_to(size, if is_read { total_max } else { usize::MAX }) {
            return Err(out_of_memory());
        }
        let (parts, body) = answer.into_parts();
        let whole = body
            .collect()
            .await
            .map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "bad_reply", error))?;
        let counted =
            Bytes::from_owner(Counted { bytes: whole.to_bytes(), _reservation: reservation });
        Ok(Response::from_parts(parts, counted.into()))
    }

    fn reservation(&self) -> Reservation {
        Reservation { total: self.total.clone(), bytes: 0 }
    }

    fn too_large(&self) -> Problem {
        let limit = self.each_max;
        let detail = format!("the body is over the limit of {limit} bytes (http.body_limit)");
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", detail)
    }
}

pub(super) fn out_of_memory() -> Problem {
    let detail = "other large bodies take all the memory that they may (http.body_memory_limit)";
    Problem::unavailable("too_many_bytes", detail)
}

/// Lets go of a request that is refused unread. The answer does not wait for that.
pub(super) fn ignore(request: Request) {
    // A client that asks first sends nothing unless the body is polled.
    if !request.headers().contains_key(EXPECT) {
        discard(request.into_body());
    }
}

/// A connection has one such task at most, which ends with it.
fn discard(body: Body) {
    if !body.is_end_stream() {
        tokio::spawn(timeout(BODY_TIMEOUT, drain(body)).map(drop).boxed());
    }
}

async fn drain(mut body: Body) {
    let mut length = 0;
    while length <= DISCARDED_BYTES_MAX
        && let Some(Ok(frame)) = body.frame().await
    {
        length += frame.data_ref().map_or(0, Bytes::len);
    }
}

impl Reservation {
    fn grow_to(&mut self, bytes: usize, total_max: usize) -> bool {
        let more = bytes.saturating_sub(self.bytes);
        let fits = self.total.fetch_add(more, Relaxed) + more <= total_max;
        match fits {
            true => self.bytes += more,
            false => _ = self.total.fetch_sub(more, Relaxed),
        }
        fits
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        self.bytes.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use axum::response::IntoResponse;
    use futures_util::stream;

    use super::*;

    const LIMIT: usize = 100_000;

    fn bodies() -> BodyLimits {
        BodyLimits { each_max: LIMIT, total_max: 2 * LIMIT, total: Arc::default() }
    }

    fn endless() -> Body {
        Body::from_stream(stream::repeat_with(|| io::Result::Ok(vec![0_u8; 65_536])))
    }

    async fn status(bodies: &BodyLimits, body: impl Into<Body>) -> u16 {
        bodies.read(Request::new(body.into())).await.map(drop).into_response().status().as_u16()
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_that_never_arrives_is_given_up() {
        let never = stream::pending::<io::Result<Vec<u8>>>();
        assert_eq!(status(&bodies(), Body::from_stream(never)).await, 408);
    }

    #[tokio::test]
    async fn a_body_may_fill_the_limit_and_an_endless_one_is_cut_off() {
        assert_eq!(status(&bodies(), vec![0_u8; LIMIT]).await, 200);
        assert_eq!(status(&bodies(), vec![0_u8; LIMIT + 1]).await, 413);
        assert_eq!(status(&bodies(), endless()).await, 413);
        drain(endless()).await;
    }

    #[tokio::test]
    async fn requests_and_answers_share_the_memory_until_they_are_dropped() {
        let bodies = bodies();
        let large = || Body::from(vec![0_u8; LIMIT]);
        let request = bodies.read(Request::new(large())).await.unwrap();
        let answer = bodies.hold(Response::new(large()), true).await.unwrap();
        assert_eq!(status(&bodies, large()).await, 503);
        assert_eq!(status(&bodies, vec![0_u8; SMALL_BYTES]).await, 200);
        assert!(bodies.hold(Response::new(large()), true).await.is_err());
        assert!(bodies.hold(Response::new(large()), false).await.is_ok(), "a write was applied");

        drop((request, answer));
        assert_eq!(bodies.total.load(Relaxed), 0);
        assert!(bodies.hold(Response::new(vec![0_u8; 3 * LIMIT].into()), true).await.is_ok());
    }
}
