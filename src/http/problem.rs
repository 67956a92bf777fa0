//! RFC 9457 problem documents, and the status that each failure gets.

use axum::{
    Json,
    http::{
        HeaderValue, StatusCode,
        header::{CONTENT_TYPE, RETRY_AFTER},
    },
    response::{IntoResponse, Response},
};
use serde::Serialize;
use serde_json::json;

use crate::{
    actor::{Failure, Reason},
    cache,
};

/// A detail may quote a request, which can be long.
const DETAIL_CHARS_MAX: usize = 1000;

/// About the time that a failover takes.
const RETRY_AFTER_SECONDS: HeaderValue = HeaderValue::from_static("1");

#[derive(Debug, Clone)]
pub(super) struct Problem {
    status: StatusCode,
    /// Stable, for programs.
    code: &'static str,
    detail: String,
    /// Only if the request's outcome is unknown.
    advice: Option<RetryAdvice>,
}

/// Whether a request may be sent again.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum RetrySafety {
    Safe,
    SameKey,
    IfHarmless,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct RetryAdvice {
    pub(super) retry: RetrySafety,
    /// The same for people.
    pub(super) text: &'static str,
}

impl RetryAdvice {
    /// An application's own routes give this too, since we do not know what they do with a key.
    pub(super) const DEFAULT: Self = Self {
        retry: RetrySafety::IfHarmless,
        text: "it may have been applied, so repeat it only if twice is harmless",
    };
}

impl Problem {
    pub(super) fn new(status: StatusCode, code: &'static str, detail: impl ToString) -> Self {
        let advice = (status == StatusCode::GATEWAY_TIMEOUT).then_some(RetryAdvice::DEFAULT);
        Self { status, code, detail: shortened(detail.to_string()), advice }
    }

    pub(super) fn with_advice(self, advice: RetryAdvice) -> Self {
        Self { advice: Some(advice), ..self }
    }

    pub(super) fn bad_request(code: &'static str, detail: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, detail)
    }

    /// Only for a request of which nothing was applied.
    pub(super) fn unavailable(code: &'static str, detail: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, code, detail)
    }
}

fn shortened(mut detail: String) -> String {
    if let Some((end, _)) = detail.char_indices().nth(DETAIL_CHARS_MAX) {
        detail.replace_range(end.., "…");
    }
    detail
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Self { status, code, ref detail, advice } = self;
        let mut document = json!({
            "type": "about:blank",
            "title": status.canonical_reason(),
            "status": status.as_u16(),
            "code": code,
            "detail": detail,
        });
        if let Some(RetryAdvice { retry, text }) = advice {
            document["retry"] = json!(retry);
            document["detail"] = format!("{detail}; {text}").into();
        }
        let content_type = [(CONTENT_TYPE, "application/problem+json")];
        let mut response = (status, content_type, Json(document)).into_response();
        if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            response.headers_mut().insert(RETRY_AFTER, RETRY_AFTER_SECONDS);
        }
        if advice.is_some() {
            // So that the advice can be fitted to the route.
            response.extensions_mut().insert(self);
        }
        response
    }
}

impl From<Failure> for Problem {
    fn from(failure: Failure) -> Self {
        use Failure::{NotDelivered, OutcomeUnknown};
        let (status, code) = match &failure {
            NotDelivered(Reason::MailboxFull) => (StatusCode::TOO_MANY_REQUESTS, "mailbox_full"),
            NotDelivered(Reason::TooLarge) => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            NotDelivered(Reason::Unknown(_)) => (StatusCode::NOT_FOUND, "unknown_name"),
            NotDelivered(Reason::Encoding(_)) => (StatusCode::UNPROCESSABLE_ENTITY, "bad_message"),
            NotDelivered(Reason::KeyReused) | OutcomeUnknown(Reason::KeyReused) => {
                (StatusCode::UNPROCESSABLE_ENTITY, "key_reused")
            }
            NotDelivered(Reason::Unreadable(_)) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "unreadable")
            }
            NotDelivered(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason.code()),
            OutcomeUnknown(Reason::Panicked) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "handler_failed")
            }
            OutcomeUnknown(Reason::TooLarge | Reason::Encoding(_)) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "bad_reply")
            }
            OutcomeUnknown(_) => (StatusCode::GATEWAY_TIMEOUT, "outcome_unknown"),
        };
        Self::new(status, code, failure.with_message(()))
    }
}

impl From<cache::Error> for Problem {
    fn from(error: cache::Error) -> Self {
        use cache::Error::{Call, Conflict, KeyTooLong, ValueTooLarge};
        match error {
            Call(error) => Failure::from(error).into(),
            Conflict { .. } => Self::new(StatusCode::PRECONDITION_FAILED, "wrong_version", error),
            KeyTooLong { .. } => Self::bad_request("bad_key", error),
            ValueTooLarge { .. } => Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_that_was_not_delivered_invites_a_retry() {
        let text = String::new;
        for (reason, not_delivered, outcome_unknown) in [
            (Reason::MailboxFull, 429, 504),
            (Reason::Stopped, 503, 504),
            (Reason::Timeout, 503, 504),
            (Reason::Panicked, 503, 500),
            (Reason::Unreachable, 503, 504),
            (Reason::NoLeader, 503, 504),
            (Reason::Moved, 503, 504),
            (Reason::TooLarge, 413, 500),
            (Reason::Encoding(text()), 422, 500),
            (Reason::Unknown(text()), 404, 504),
            (Reason::Unreadable(text()), 500, 504),
        ] {
            let answer = |failure| {
                let response = Problem::from(failure).into_response();
                (response.status().as_u16(), response.headers().contains_key(RETRY_AFTER))
            };
            let retry = matches!(not_delivered, 429 | 503);
            assert_eq!(answer(Failure::NotDelivered(reason.clone())), (not_delivered, retry));
            assert_eq!(answer(Failure::OutcomeUnknown(reason)), (outcome_unknown, false));
        }
    }

    #[test]
    fn a_long_detail_is_cut_between_characters() {
        let problem = Problem::bad_request("bad_key", "é".repeat(5000));
        assert_eq!(problem.detail, "é".repeat(DETAIL_CHARS_MAX) + "…");
    }
}
