//! Calls to pools and sharded actors: JSON in, the reply as JSON.

use axum::{
    Extension,
    extract::State,
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use bytes::Bytes;

use super::{
    json,
    problem::{Problem, RetrySafety},
    request::{NoQuery, Path, idempotency_key},
};
use crate::{
    node::Node,
    remote::{JsonError, KEY_BYTES_MAX},
};

pub(super) async fn pool(
    State(node): State<Node>,
    Path((pool, message)): Path<(String, String)>,
    _: NoQuery,
    body: Bytes,
) -> Result<Response, Problem> {
    call(&body, |json| node.call_pool(&pool, &message, json)).await
}

pub(super) async fn entity(
    State(node): State<Node>,
    Path((kind, id, message)): Path<(String, String, String)>,
    _: NoQuery,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, Problem> {
    if !(1..=KEY_BYTES_MAX).contains(&id.len()) {
        let detail = format!("the id has {} bytes, and must have 1 to {KEY_BYTES_MAX}", id.len());
        return Err(Problem::bad_request("bad_key", detail));
    }
    let request = idempotency_key(&headers)?;
    let ask = |json| node.call_sharded((&kind, &id), request, &message, json);
    let heeds_key = node.is_durable(&kind).then_some(Extension(RetrySafety::SameKey));
    Ok((heeds_key, call(&body, ask).await).into_response())
}

async fn call<'a, F>(body: &'a [u8], ask: impl Fn(&'a [u8]) -> F) -> Result<Response, Problem>
where
    F: Future<Output = Result<Vec<u8>, JsonError>>,
{
    let json = json::text(body, b"{}")?;
    let mut reply = ask(json).await;
    // serde reads a unit struct only from `null`. A message that was not read was not sent.
    if matches!(reply, Err(JsonError::BadMessage(_))) && json.trim_ascii() == b"{}" {
        reply = match ask(b"null").await {
            Err(JsonError::BadMessage(_)) => reply,
            other => other,
        };
    }
    Err(match reply {
        Ok(reply) => return Ok(([(CONTENT_TYPE, "application/json")], reply).into_response()),
        Err(JsonError::Failed(failure)) => failure.into(),
        Err(JsonError::NotFound(why)) => Problem::new(StatusCode::NOT_FOUND, "unknown_name", why),
        Err(JsonError::BadMessage(why)) => {
            json::checked(json, b"{}").err().unwrap_or_else(|| json::unfit(why))
        }
    })
}
