//! Parked messages, for operators.

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode},
    routing::{delete, get, post},
};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{
    problem::Problem,
    request::{NoQuery, Path, Query, bad_parameter, idempotency_key, page_size},
};
use crate::{
    actor::{CallError, Failure, Reason},
    entity::{Parked, ParkedMessage, Party},
    node::Node,
    runtime::millis,
};

pub(super) fn routes() -> Router<Node> {
    Router::new()
        .route("/v1/parked", get(list))
        .route("/v1/parked/{id}", delete(discard))
        .route("/v1/parked/{id}/retry", post(retry))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListQuery {
    after: Option<String>,
    limit: Option<usize>,
}

#[derive(Serialize)]
struct ShownPage {
    messages: Vec<ShownMessage>,
    next: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ShownMessage {
    pub(crate) id: String,
    pub(crate) to: String,
    pub(crate) from: Option<String>,
    pub(crate) message: String,
    pub(crate) body: Box<RawValue>,
    pub(crate) attempts: u32,
    pub(crate) error: String,
    pub(crate) sent_ms: u64,
}

async fn list(
    State(node): State<Node>,
    Query(ListQuery { after, limit }): Query<ListQuery>,
) -> Result<Json<ShownPage>, Problem> {
    let page = node.parked().list(after.as_deref(), page_size(limit)?).await;
    let page = page.map_err(|error| match error.reason() {
        Reason::Unknown(why) if after.is_some() => bad_parameter("after", why),
        _ => Failure::from(error).into(),
    })?;
    Ok(Json(ShownPage { messages: page.messages.into_iter().map(show).collect(), next: page.next }))
}

fn show(parked: ParkedMessage) -> ShownMessage {
    let ParkedMessage { id, to, from, message, body, attempts, error, sent } = parked;
    let name = |Party { kind, key }| format!("{kind}/{key}");
    let sent_ms = millis(sent);
    let body = RawValue::from_string(body).expect("it is JSON");
    ShownMessage { id, to: name(to), from: from.map(name), message, body, attempts, error, sent_ms }
}

async fn retry(
    State(node): State<Node>,
    Path(id): Path<String>,
    _: NoQuery,
    headers: HeaderMap,
) -> Result<StatusCode, Problem> {
    no_content_if_parked(keyed(&node, &headers)?.retry(&id).await, &id)
}

async fn discard(
    State(node): State<Node>,
    Path(id): Path<String>,
    _: NoQuery,
    headers: HeaderMap,
) -> Result<StatusCode, Problem> {
    no_content_if_parked(keyed(&node, &headers)?.discard(&id).await, &id)
}

fn keyed(node: &Node, headers: &HeaderMap) -> Result<Parked, Problem> {
    Ok(match idempotency_key(headers)? {
        Some(key) => node.parked().keyed(key),
        None => node.parked().clone(),
    })
}

fn no_content_if_parked(
    was_parked: Result<bool, CallError<()>>,
    id: &str,
) -> Result<StatusCode, Problem> {
    let detail = match was_parked {
        Ok(true) => return Ok(StatusCode::NO_CONTENT),
        Ok(false) => format!("message {id} is not parked; it may have been handled or discarded"),
        Err(CallError::NotDelivered((), Reason::Unknown(why))) => why,
        Err(error) => return Err(Failure::from(error).into()),
    };
    Err(Problem::new(StatusCode::NOT_FOUND, "not_parked", detail))
}
