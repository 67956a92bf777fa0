//! Reads the parts of a request, and refuses bad ones with a [`Problem`].

use std::{fmt::Display, time::Duration};

use axum::{
    extract::{self, FromRequestParts},
    http::{HeaderMap, Uri, request::Parts},
};
use serde::de::DeserializeOwned;

use super::problem::Problem;
use crate::{codec::units, remote::KEY_BYTES_MAX};

const PAGE_DEFAULT: usize = 100;

/// Keeps an answer to a size that a terminal or a browser can take.
pub(crate) const PAGE_MAX: usize = 1000;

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

/// The query's parameter `name`, such as `30s`.
pub(super) fn duration(name: &str, text: Option<&str>) -> Result<Option<Duration>, Problem> {
    text.map(units::duration::parse).transpose().map_err(|why| bad_parameter(name, why))
}

/// The query's `limit`.
pub(super) fn page_size(limit: Option<usize>) -> Result<usize, Problem> {
    match limit.unwrap_or(PAGE_DEFAULT) {
        size @ 1..=PAGE_MAX => Ok(size),
        _ => Err(bad_parameter("limit", format!("use 1 to {PAGE_MAX}"))),
    }
}

pub(super) fn bad_parameter(name: &str, why: impl Display) -> Problem {
    Problem::bad_request("bad_query", format!("`{name}`: {why}"))
}

/// Whether it asks to wait for a workflow's end, and so is slow by its own wish.
pub(super) fn waits(uri: &Uri) -> bool {
    uri.query().is_some_and(|query| query.starts_with("wait="))
}

/// With or without the quotes that the header's specification asks for.
pub(super) fn idempotency_key(headers: &HeaderMap) -> Result<Option<&str>, Problem> {
    let mut values = headers.get_all("idempotency-key").iter();
    let Some(value) = values.next() else { return Ok(None) };
    let key = str::from_utf8(value.as_bytes()).ok().filter(|_| values.next().is_none());
    let key =
        key.map(|key| key.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(key));
    key.filter(|key| (1..=KEY_BYTES_MAX).contains(&key.len())).map(Some).ok_or_else(|| {
        let detail = format!("give one Idempotency-Key, of 1 to {KEY_BYTES_MAX} bytes of UTF-8");
        Problem::bad_request("bad_idempotency_key", detail)
    })
}
