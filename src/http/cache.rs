//! `/v1/cache/{key}`: raw bytes, with the version as `ETag`.

use std::time::Duration;

use axum::{
    extract::State,
    http::{
        StatusCode,
        header::{CACHE_CONTROL, ETAG, X_CONTENT_TYPE_OPTIONS},
    },
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use serde::Deserialize;

use super::{
    conditions::Conditions,
    problem::Problem,
    request::{Path, Query, bad_parameter, duration},
};
use crate::{
    cache::{Cache, Entry, Error, Version},
    node::Node,
};

/// A condition that many versions meet, such as `If-Match: *`, can lose a race and still hold.
const ATTEMPTS_MAX: usize = 16;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct CacheQuery {
    ttl: Option<String>,
    /// A read may be answered from this node's near cache.
    #[serde(default)]
    near: bool,
}

impl CacheQuery {
    fn ttl(&self) -> Result<Option<Duration>, Problem> {
        match duration("ttl", self.ttl.as_deref())? {
            Some(Duration::ZERO) => {
                Err(bad_parameter("ttl", "it must be above zero; leave it out for no expiry"))
            }
            ttl => Ok(ttl),
        }
    }
}

fn tag(version: Version) -> String {
    format!("\"{version}\"")
}

fn wrong_version(current: Option<Version>) -> Problem {
    let has = current.map_or("no value".into(), |version| format!("version {version}"));
    let detail = format!("the condition does not hold: the key has {has}");
    Problem::new(StatusCode::PRECONDITION_FAILED, "wrong_version", detail)
}

pub(super) async fn no_key() -> Problem {
    Problem::bad_request("bad_key", "the key is empty")
}

pub(super) async fn get(
    State(node): State<Node>,
    Path(key): Path<String>,
    Query(options): Query<CacheQuery>,
    conditions: Conditions,
) -> Result<Response, Problem> {
    options.ttl()?;
    let found = match options.near {
        true => node.cache().get_near(&key).await?,
        false => node.cache().get(&key).await?,
    };
    let Some(Entry { value, version }) = found else {
        let detail = format!("the key {key:?} has no value");
        return Err(Problem::new(StatusCode::NOT_FOUND, "no_value", detail));
    };
    let tag = tag(version);
    // A value is a user's bytes: no browser may take it for a page, and no proxy may keep it.
    let headers = [(ETAG, &*tag), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-cache")];
    match (conditions.match_holds(Some(&tag)), conditions.none_match_holds(Some(&tag))) {
        (false, _) => Err(wrong_version(Some(version))),
        (true, false) => Ok((StatusCode::NOT_MODIFIED, headers).into_response()),
        (true, true) => Ok((headers, value).into_response()),
    }
}

pub(super) async fn put(
    State(node): State<Node>,
    Path(key): Path<String>,
    Query(options): Query<CacheQuery>,
    conditions: Conditions,
    value: Bytes,
) -> Result<Response, Problem> {
    // The cache counts a value's length, so it must not keep a larger buffer alive.
    let value = Bytes::copy_from_slice(&value);
    let ttl = options.ttl()?;
    let version = match conditions.are_absent() {
        true => node.cache().set(&key, value, ttl).await?,
        false => set_if(node.cache(), &key, value, ttl, &conditions).await?,
    };
    Ok((StatusCode::NO_CONTENT, [(ETAG, tag(version))]).into_response())
}

/// Writes over exactly the version that was found to meet the conditions.
async fn set_if(
    cache: &Cache,
    key: &str,
    value: Bytes,
    ttl: Option<Duration>,
    conditions: &Conditions,
) -> Result<Version, Problem> {
    let mut found = if conditions.if_match.is_empty() { None } else { cache.get(key).await? };
    for _ in 0..ATTEMPTS_MAX {
        let version = found.map(|entry| entry.version);
        let tag = version.map(tag);
        if !(conditions.match_holds(tag.as_deref()) && conditions.none_match_holds(tag.as_deref()))
        {
            return Err(wrong_version(version));
        }
        match cache.compare_and_set(key, version, value.clone(), ttl).await {
            Err(Error::Conflict { current }) => found = current,
            written => return Ok(written?),
        }
    }
    Err(Problem::unavailable("contended", "other writes kept coming first; nothing was written"))
}

pub(super) async fn delete(
    State(node): State<Node>,
    Path(key): Path<String>,
    Query(options): Query<CacheQuery>,
    conditions: Conditions,
) -> Result<StatusCode, Problem> {
    options.ttl()?;
    if !conditions.are_absent() {
        let detail = "DELETE takes neither If-Match nor If-None-Match; nothing was deleted";
        return Err(Problem::bad_request("bad_condition", detail));
    }
    node.cache().delete(&key).await?;
    Ok(StatusCode::NO_CONTENT)
}
