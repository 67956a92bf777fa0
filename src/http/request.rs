//! Reads the parts of a request within bounds, and refuses bad ones with a [`Problem`].

use std::time::Duration;

use axum::{
    body::{Body, HttpBody},
    extract::{self, FromRequestParts, Request, State},
    http::{StatusCode, header::EXPECT, request::Parts},
    middleware::Next,
    response::Response,
};
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;

use super::Problem;

/// The default body limit takes this long at 35 kB/s.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// This much of a body that is too large is read and dropped. Most clients read no answer before
/// they have sent everything, and would see only a reset connection.
const DISCARDED_BYTES_MAX: usize = 64 * 1024 * 1024;

/// Reads the body before any route sees it, so that all routes share its limits.
pub(super) async fn read_whole(
    State(limit): State<usize>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let (parts, body) = request.into_parts();
    let body = read(body, limit, parts.headers.contains_key(EXPECT)).await?;
    Ok(next.run(Request::from_parts(parts, body.into())).await)
}

/// A client that `asks_first` sends nothing until the body is polled.
async fn read(mut body: Body, limit: usize, asks_first: bool) -> Result<Vec<u8>, Problem> {
    let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    let tolerated = if asks_first { limit } else { DISCARDED_BYTES_MAX };
    let (mut whole, mut length) = (Vec::new(), 0);
    let reading = async {
        while announced <= tolerated
            && length <= DISCARDED_BYTES_MAX
            && let Some(frame) = body.frame().await
        {
            let data = frame?.into_data().unwrap_or_default();
            length += data.len();
            if length <= limit {
                whole.extend_from_slice(&data);
            }
        }
        Ok::<_, axum::Error>(())
    };
    match tokio::time::timeout(BODY_TIMEOUT, reading).await {
        _ if announced.max(length) > limit => {
            let detail = format!("the body is over the limit of {limit} bytes (http.body_limit)");
            Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", detail))
        }
        Ok(Ok(())) => Ok(whole),
        Ok(Err(error)) => Err(Problem::bad_request("bad_body", error)),
        Err(_) => {
            let detail = format!("the body did not arrive within {BODY_TIMEOUT:?}");
            Err(Problem::new(StatusCode::REQUEST_TIMEOUT, "slow_body", detail))
        }
    }
}

/// The route's parameters, percent-decoded.
pub(super) struct Path<T>(pub(super) T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let path = extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|it| Problem::bad_request("bad_path", it.body_text()))
    }
}

/// The query string. A misspelt parameter must not pass for an absent one, so `T` denies unknown
/// fields.
pub(super) struct Query<T>(pub(super) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let query = extract::Query::try_from_uri(&parts.uri);
        query.map(|it| Self(it.0)).map_err(|it| Problem::bad_request("bad_query", it.body_text()))
    }
}

/// Marks a route that takes no query string.
pub(super) struct NoQuery;

impl<S: Send + Sync> FromRequestParts<S> for NoQuery {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let Some(query) = parts.uri.query().filter(|it| !it.is_empty()) else { return Ok(Self) };
        let detail = format!("this route takes no query string, and got {query:?}");
        Err(Problem::bad_request("bad_query", detail))
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use axum::response::IntoResponse;
    use futures_util::stream;

    use super::*;

    async fn status(body: Body) -> StatusCode {
        read(body, 1024, false).await.map(drop).into_response().status()
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_that_never_arrives_is_given_up() {
        let never = stream::pending::<io::Result<Vec<u8>>>();
        assert_eq!(status(Body::from_stream(never)).await, StatusCode::REQUEST_TIMEOUT);
    }

    #[tokio::test]
    async fn a_body_may_fill_the_limit_and_an_endless_one_is_cut_off() {
        assert_eq!(status(vec![0; 1024].into()).await, StatusCode::OK);
        assert_eq!(status(vec![0; 1025].into()).await, StatusCode::PAYLOAD_TOO_LARGE);
        let endless = stream::repeat_with(|| io::Result::Ok(vec![0; 65_536]));
        assert_eq!(status(Body::from_stream(endless)).await, StatusCode::PAYLOAD_TOO_LARGE);
    }
}
