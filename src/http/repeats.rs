//! Tells a client what repeating its request would do.
//!
//! A write may take effect twice unless its route says otherwise, by putting a [`RetrySafety`] among its
//! answer's extensions.

use axum::{
    Extension,
    extract::{Request, State},
    http::{HeaderValue, StatusCode},
    middleware::Next,
    response::{IntoResponse, Response},
};

use super::problem::{Problem, RetryAdvice, RetrySafety};

/// On the answer to a write whose `Idempotency-Key` had no effect.
pub(crate) const KEY_IGNORED: &str = "idempotency-key-ignored";

/// Marks the answers of a route that is safe to repeat, or that heeds `Idempotency-Key`.
pub(super) async fn mark(State(safety): State<RetrySafety>, answer: Response) -> Response {
    (Extension(safety), answer).into_response()
}

pub(super) async fn advise(request: Request, next: Next) -> Response {
    let is_read = request.method().is_safe();
    let has_key = request.headers().contains_key("idempotency-key");
    let mut answer = next.run(request).await;
    let route = match is_read {
        true => RetrySafety::Safe,
        false => answer.extensions().get().copied().unwrap_or(RetrySafety::IfHarmless),
    };
    if let Some(problem) = answer.extensions_mut().remove::<Problem>() {
        answer = problem.with_advice(advice(route, has_key)).into_response();
    }
    let may_have_run =
        answer.status().is_success() || answer.status() == StatusCode::GATEWAY_TIMEOUT;
    if has_key && route == RetrySafety::IfHarmless && may_have_run {
        answer.headers_mut().insert(KEY_IGNORED, HeaderValue::from_static("true"));
    }
    answer
}

fn advice(route: RetrySafety, has_key: bool) -> RetryAdvice {
    let (retry, text) = match (route, has_key) {
        (RetrySafety::Safe, _) => (RetrySafety::Safe, "it is safe to repeat"),
        (RetrySafety::SameKey, true) => (
            RetrySafety::SameKey,
            "repeat it under the same Idempotency-Key, and it is applied once",
        ),
        (RetrySafety::SameKey, false) => (
            RetrySafety::IfHarmless,
            "it may have been applied and had no Idempotency-Key, so repeat it only if twice is harmless",
        ),
        (RetrySafety::IfHarmless, true) => (
            RetrySafety::IfHarmless,
            "it may have been applied and this route ignores Idempotency-Key, so repeat it only if \
             twice is harmless",
        ),
        (RetrySafety::IfHarmless, false) => return RetryAdvice::DEFAULT,
    };
    RetryAdvice { retry, text }
}
