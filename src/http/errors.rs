//! Lets an application's own handlers pass on the library's errors with `?`, and answer as the API
//! would.

use axum::{
    http::StatusCode,
    response::{IntoResponse, Response},
};

use super::problem::Problem;
use crate::{
    actor::{CallError, Failure},
    cache::{self, LoadError},
    workflow,
};

impl<M> IntoResponse for CallError<M> {
    fn into_response(self) -> Response {
        Problem::from(Failure::from(self)).into_response()
    }
}

impl IntoResponse for workflow::Error {
    fn into_response(self) -> Response {
        Problem::from(self).into_response()
    }
}

impl IntoResponse for cache::Error {
    fn into_response(self) -> Response {
        Problem::from(self).into_response()
    }
}

/// A loader's own error may tell of the system behind it, so that goes only to the log.
impl IntoResponse for LoadError {
    fn into_response(self) -> Response {
        let (status, detail) = match self {
            Self::Cache(error) => return error.into_response(),
            Self::Timeout => (StatusCode::GATEWAY_TIMEOUT, "the value was not loaded in time"),
            Self::Failed(_) | Self::Panicked(_) => {
                tracing::warn!(error = %self, "a request fails with its loader");
                (StatusCode::INTERNAL_SERVER_ERROR, "the value could not be loaded")
            }
        };
        Problem::new(status, "load_failed", detail).into_response()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::actor::Reason;

    async fn answer(error: impl IntoResponse) -> (u16, String) {
        let response = error.into_response();
        let status = response.status().as_u16();
        let body = axum::body::to_bytes(response.into_body(), 4096).await.unwrap();
        (status, String::from_utf8(body.into()).unwrap())
    }

    #[tokio::test]
    async fn an_error_gets_the_status_that_the_api_gives_it() {
        let refused = || CallError::NotDelivered((), Reason::NoLeader);
        assert_eq!(answer(refused()).await.0, 503);
        assert_eq!(answer(CallError::<()>::OutcomeUnknown(Reason::Timeout)).await.0, 504);
        assert_eq!(answer(workflow::Error::AlreadyStarted).await.0, 409);
        assert_eq!(answer(LoadError::Cache(cache::Error::Call(refused()))).await.0, 503);
        assert_eq!(answer(LoadError::Timeout).await.0, 504);
    }

    #[tokio::test]
    async fn a_client_does_not_see_a_loaders_own_error() {
        let (status, body) = answer(LoadError::Failed("no table prices".into())).await;
        assert_eq!(status, 500);
        assert!(body.contains("load_failed") && !body.contains("prices"), "{body}");
    }
}
