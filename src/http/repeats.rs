//! Tells a client what repeating its request would do.
//!
//! A write may take effect twice unless its route says otherwise, by putting a [`Repeat`] among its
//! answer's extensions.

use axum::{
    extract::Request,
    http::{HeaderValue, StatusCode},
    middleware::Next,
    response::{IntoResponse, Response},
};
use serde::Serialize;

use super::Problem;

/// On the answer to a write whose `Idempotency-Key` had no effect.
pub(crate) const KEY_IGNORED: &str = "idempotency-key-ignored";

/// On what terms a request may be sent again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Repeat {
    Safe,
    SameKey,
    IfHarmless,
}

/// What an application's own route says too, since its keys are its own affair.
pub(super) const IF_HARMLESS: (Repeat, &str) =
    (Repeat::IfHarmless, "it may have been applied, so repeat it only if twice is harmless");

/// Marks the answers of routes that heed `Idempotency-Key`.
pub(super) async fn heeds_key(mut answer: Response) -> Response {
    answer.extensions_mut().insert(Repeat::SameKey);
    answer
}

/// Marks the answers of routes that do the same however often they are asked.
pub(super) async fn is_idempotent(mut answer: Response) -> Response {
    answer.extensions_mut().insert(Repeat::Safe);
    answer
}

pub(super) async fn advise(request: Request, next: Next) -> Response {
    let is_read = request.method().is_safe();
    let has_key = request.headers().contains_key("idempotency-key");
    let mut answer = next.run(request).await;
    let route = match is_read {
        true => Repeat::Safe,
        false => answer.extensions().get().copied().unwrap_or(Repeat::IfHarmless),
    };
    if let Some(problem) = answer.extensions_mut().remove::<Problem>() {
        answer = problem.advising(advice(route, has_key)).into_response();
    }
    let may_have_run =
        answer.status().is_success() || answer.status() == StatusCode::GATEWAY_TIMEOUT;
    if has_key && route == Repeat::IfHarmless && may_have_run {
        answer.headers_mut().insert(KEY_IGNORED, HeaderValue::from_static("true"));
    }
    answer
}

fn advice(route: Repeat, has_key: bool) -> (Repeat, &'static str) {
    match (route, has_key) {
        (Repeat::Safe, _) => (Repeat::Safe, "it is safe to repeat"),
        (Repeat::SameKey, true) => {
            (Repeat::SameKey, "repeat it under the same Idempotency-Key, and it is applied once")
        }
        (Repeat::SameKey, false) => (
            Repeat::IfHarmless,
            "it may have been applied and had no Idempotency-Key, so repeat it only if twice is harmless",
        ),
        (Repeat::IfHarmless, true) => (
            Repeat::IfHarmless,
            "it may have been applied and this route ignores Idempotency-Key, so repeat it only if \
             twice is harmless",
        ),
        (Repeat::IfHarmless, false) => IF_HARMLESS,
    }
}
