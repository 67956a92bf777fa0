//! Job queues, for operators: their load, their settings and their dead letters.

use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    routing::{delete, get, post},
};
use bytes::Bytes;
use futures_util::future::try_join_all;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json, value::RawValue};

use super::{
    json,
    problem::Problem,
    request::{NoQuery, Path, Query, page_size},
};
use crate::{
    actor::Failure,
    codec::value,
    ids::NodeName,
    jobs::{DeadJob, Error, JobId, Queue},
    node::Node,
};

/// No route needs the type of a queue's jobs.
type AnyQueue = Queue<()>;

type JsonResult = Result<Json<Value>, Problem>;

pub(super) fn routes() -> Router<Node> {
    Router::new()
        .route("/v1/queues", get(all))
        .route("/v1/queues/{queue}", get(one).patch(adjust))
        .route("/v1/queues/{queue}/dead", get(dead_letters).delete(discard_all))
        .route("/v1/queues/{queue}/dead/retry", post(retry_all))
        .route("/v1/queues/{queue}/dead/{id}", delete(discard))
        .route("/v1/queues/{queue}/dead/{id}/retry", post(retry))
}

fn find(node: &Node, name: &str) -> Result<AnyQueue, Error> {
    node.queues().get_as(name)
}

async fn status(queue: Result<AnyQueue, Error>) -> Result<Value, Error> {
    let queue = queue?;
    let status = queue.status().await?;
    Ok(json!({
        "name": queue.name(),
        "ready": status.ready,
        "delayed": status.delayed,
        "running": status.running,
        "dead": status.dead,
        "enqueued": status.enqueued,
        "finished": status.finished,
        "failed_attempts": status.failed_attempts,
        "longest_wait_ms": status.longest_wait.as_millis() as u64,
        "capacity": status.capacity,
        "paused": status.is_paused,
    }))
}

async fn all(State(node): State<Node>, _: NoQuery) -> JsonResult {
    let asked: Vec<_> = node.queues().names().map(|name| status(find(&node, name))).collect();
    Ok(Json(try_join_all(asked).await?.into()))
}

async fn one(State(node): State<Node>, Path(name): Path<String>, _: NoQuery) -> JsonResult {
    Ok(Json(status(find(&node, &name)).await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct QueueSettings {
    paused: Option<bool>,
    /// `null` goes back to the specification's.
    #[serde(default, deserialize_with = "present")]
    capacity: Option<Option<u64>>,
}

/// Tells a field that is `null` from one that is absent.
fn present<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Option<u64>>, D::Error> {
    Option::deserialize(from).map(Some)
}

async fn adjust(
    State(node): State<Node>,
    Path(name): Path<String>,
    _: NoQuery,
    body: Bytes,
) -> Result<StatusCode, Problem> {
    let QueueSettings { paused, capacity } = json::fields(&body)?;
    let queue = find(&node, &name)?;
    if let Some(capacity) = capacity {
        queue.set_capacity(capacity).await?;
    }
    match paused {
        Some(true) => queue.pause().await?,
        Some(false) => queue.resume().await?,
        None => {}
    }
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DeadLetterQuery {
    after: Option<JobId>,
    limit: Option<usize>,
}

#[derive(Serialize)]
struct DeadLetter {
    id: JobId,
    job: Box<RawValue>,
    attempts: u32,
    error: String,
    node: NodeName,
    time_ms: u64,
}

async fn dead_letters(
    State(node): State<Node>,
    Path(name): Path<String>,
    Query(DeadLetterQuery { after, limit }): Query<DeadLetterQuery>,
) -> Result<Json<Vec<DeadLetter>>, Problem> {
    let limit = page_size(limit)?;
    let page =
        find(&node, &name)?.dead_letters_as(after, limit, |job| Ok(value::to_json(job))).await?;
    let shown = page.into_iter().map(|DeadJob { id, job, attempts, error, node, time }| {
        let time_ms = crate::runtime::millis(time);
        DeadLetter { id, job: job.unwrap_or_default(), attempts, error, node, time_ms }
    });
    Ok(Json(shown.collect()))
}

async fn retry(
    State(node): State<Node>,
    Path((name, id)): Path<(String, JobId)>,
    _: NoQuery,
) -> Result<StatusCode, Problem> {
    no_content_if_found(find(&node, &name)?.retry(id).await?, id)
}

async fn discard(
    State(node): State<Node>,
    Path((name, id)): Path<(String, JobId)>,
    _: NoQuery,
) -> Result<StatusCode, Problem> {
    no_content_if_found(find(&node, &name)?.discard(id).await?, id)
}

async fn retry_all(State(node): State<Node>, Path(name): Path<String>, _: NoQuery) -> JsonResult {
    Ok(Json(json!({ "jobs": find(&node, &name)?.retry_all().await? })))
}

async fn discard_all(State(node): State<Node>, Path(name): Path<String>, _: NoQuery) -> JsonResult {
    Ok(Json(json!({ "jobs": find(&node, &name)?.discard_all().await? })))
}

fn no_content_if_found(was_there: bool, id: JobId) -> Result<StatusCode, Problem> {
    was_there.then_some(StatusCode::NO_CONTENT).ok_or_else(|| {
        let detail = format!("job {id} is no dead letter of this queue");
        Problem::new(StatusCode::NOT_FOUND, "no_dead_letter", detail)
    })
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        match error {
            Error::Call(error) => Failure::from(error).into(),
            Error::Unknown { .. } => Self::new(StatusCode::NOT_FOUND, "unknown_name", error),
            _ => Self::new(StatusCode::UNPROCESSABLE_ENTITY, "bad_setting", error),
        }
    }
}
