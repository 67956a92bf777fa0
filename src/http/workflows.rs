//! The routes of workflows.

use std::time::{Duration, SystemTime};

use axum::{
    Json, Router,
    extract::{FromRequestParts, State},
    http::{StatusCode, header::CONTENT_TYPE, request::Parts},
    response::{IntoResponse, Response},
    routing::{delete, get, post},
};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use super::{
    json,
    problem::Problem,
    request::{NoQuery, Path, Query, bad_parameter, duration, idempotency_key, page_size},
};
use crate::{
    actor::Failure,
    node::Node,
    workflow::{Description, Error, Filter, Page, Payload, Status, UntypedHandle},
};

/// A request that waits holds its connection.
const WAIT_MAX: Duration = Duration::from_secs(300);

type RouteResult<T = Json<Value>> = Result<T, Problem>;

pub(super) fn routes() -> Router<Node> {
    Router::new()
        .route("/v1/workflows", get(list))
        .route("/v1/workflows/{type}/{id}", get(describe).post(start))
        .route("/v1/workflows/{type}/{id}/history", get(history))
        .route("/v1/workflows/{type}/{id}/signals/{name}", post(signal))
        .route("/v1/workflows/{type}/{id}/signal-with-start/{name}", post(signal_with_start))
        .route("/v1/workflows/{type}/{id}/queries/{name}", get(query).post(query))
        .route("/v1/workflows/{type}/{id}/cancel", post(cancel))
        .route("/v1/workflows/{type}/{id}/terminate", post(terminate))
        .route("/v1/workflows/{type}/{id}/retry", post(retry))
        .route("/v1/workflows/{type}/{id}/compensations", delete(dismiss))
}

/// What the path of a route names.
struct WorkflowPath {
    /// The workflow, under the request's idempotency key.
    target: UntypedHandle,
    /// That of a signal or a query. It is empty in other routes.
    name: String,
}

impl FromRequestParts<Node> for WorkflowPath {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, node: &Node) -> RouteResult<Self> {
        #[derive(Deserialize)]
        struct Names {
            r#type: String,
            id: String,
            #[serde(default)]
            name: String,
        }
        let Path(names) = Path::<Names>::from_request_parts(parts, node).await?;
        let target =
            node.workflows().target(&names.r#type, &names.id).map_err(|error| match error {
                Error::Invalid(cause) => Problem::bad_request("bad_key", cause),
                other => other.into(),
            })?;
        Ok(Self { target: target.keyed(idempotency_key(&parts.headers)?), name: names.name })
    }
}

pub(super) fn payload(body: &[u8]) -> RouteResult<Payload> {
    Ok(Payload::of_json(json::checked(body, b"null")?)?)
}

/// serde reads a struct of optional fields only from `{}`, and a unit only from `null`.
fn input(target: &UntypedHandle, body: &[u8]) -> RouteResult<Payload> {
    let json = json::checked(body, b"{}")?;
    let given = Payload::of_json(json)?;
    let unit = Payload::of_json(b"null")?;
    match target.check_input(&given) {
        Ok(()) => Ok(given),
        Err(_) if json == b"{}" && target.check_input(&unit).is_ok() => Ok(unit),
        Err(error) => Err(error.into()),
    }
}

async fn start(
    WorkflowPath { target, .. }: WorkflowPath,
    _: NoQuery,
    body: Bytes,
) -> RouteResult<StatusCode> {
    target.start(input(&target, &body)?, Duration::ZERO).await?;
    Ok(StatusCode::CREATED)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DescribeQuery {
    wait: Option<String>,
}

/// The result is apart, since a `Value` holds no number of over 64 bits.
#[derive(Serialize)]
struct DescriptionBody {
    result: Option<Box<RawValue>>,
    #[serde(flatten)]
    rest: Value,
}

async fn describe(
    WorkflowPath { target, .. }: WorkflowPath,
    Query(DescribeQuery { wait }): Query<DescribeQuery>,
) -> RouteResult<Json<DescriptionBody>> {
    let wait = duration("wait", wait.as_deref())?.unwrap_or_default();
    if wait > WAIT_MAX {
        return Err(bad_parameter("wait", format!("it can be at most {WAIT_MAX:?}")));
    }
    let description = target.describe(wait).await?;
    let result = target.result_in_json(&description);
    let Description { summary, error, blockage, warnings, .. } = &description;
    let cause = error.as_ref().map(ToString::to_string);
    let rest = json!({
        "type": summary.kind,
        "id": summary.id,
        "status": summary.status,
        "error": cause.or(blockage.as_ref().map(ToString::to_string)),
        "error_kind": error.as_ref().map(|error| error.kind()),
        "blockage": blockage,
        "started_ms": summary.started_ms,
        "ended_ms": summary.ended_ms,
        "run": description.run,
        "events": description.events,
        "cancel_requested": description.is_cancel_requested,
        "activities": description.activities,
        "calls": description.calls,
        "failed_compensations": summary.failed_compensations,
        "wakes_ms": description.wakes_ms,
        "signals_waiting": description.signals_waiting,
        "warnings": warnings,
    });
    Ok(Json(DescriptionBody { result, rest }))
}

async fn history(WorkflowPath { target, .. }: WorkflowPath, _: NoQuery) -> RouteResult<Response> {
    Ok(([(CONTENT_TYPE, "application/json")], target.history().await?.to_json()).into_response())
}

async fn signal(
    WorkflowPath { target, name }: WorkflowPath,
    _: NoQuery,
    body: Bytes,
) -> RouteResult<StatusCode> {
    target.signal(&name, payload(&body)?, None).await?;
    Ok(StatusCode::ACCEPTED)
}

/// Both stay as they were written: parsing would round large numbers.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SignalAndInput {
    #[serde(default)]
    signal: Box<RawValue>,
    #[serde(default = "no_fields")]
    input: Box<RawValue>,
}

fn no_fields() -> Box<RawValue> {
    RawValue::from_string("{}".into()).expect("it is JSON")
}

async fn signal_with_start(
    WorkflowPath { target, name }: WorkflowPath,
    _: NoQuery,
    body: Bytes,
) -> RouteResult<StatusCode> {
    let both: SignalAndInput = json::fields(&body)?;
    let input = input(&target, both.input.get().as_bytes())?;
    let signal = payload(both.signal.get().as_bytes())?;
    let has_started = target.signal(&name, signal, Some(input)).await?;
    Ok(if has_started { StatusCode::CREATED } else { StatusCode::ACCEPTED })
}

async fn query(
    WorkflowPath { target, name }: WorkflowPath,
    _: NoQuery,
    body: Bytes,
) -> RouteResult<Json<Box<RawValue>>> {
    Ok(Json(target.query(&name, payload(&body)?).await?.to_json()))
}

async fn cancel(WorkflowPath { target, .. }: WorkflowPath, _: NoQuery) -> RouteResult<StatusCode> {
    target.cancel().await?;
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Termination {
    #[serde(default)]
    reason: String,
}

async fn terminate(
    WorkflowPath { target, .. }: WorkflowPath,
    _: NoQuery,
    body: Bytes,
) -> RouteResult<StatusCode> {
    target.terminate(&json::fields::<Termination>(&body)?.reason).await?;
    Ok(StatusCode::ACCEPTED)
}

async fn retry(WorkflowPath { target, .. }: WorkflowPath, _: NoQuery) -> RouteResult {
    Ok(Json(json!({ "compensations": target.retry().await? })))
}

async fn dismiss(WorkflowPath { target, .. }: WorkflowPath, _: NoQuery) -> RouteResult {
    Ok(Json(json!({ "compensations": target.dismiss().await? })))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListQuery {
    r#type: Option<String>,
    status: Option<Status>,
    prefix: Option<String>,
    started_from_ms: Option<u64>,
    started_before_ms: Option<u64>,
    #[serde(default)]
    failed_compensations: bool,
    after: Option<String>,
    limit: Option<usize>,
}

async fn list(State(node): State<Node>, Query(asked): Query<ListQuery>) -> RouteResult<Json<Page>> {
    let limit = page_size(asked.limit)?;
    // The bound keeps it within every system's clock.
    let time = |millis: u64| SystemTime::UNIX_EPOCH + Duration::from_millis(millis.min(1 << 47));
    let mut filter = Filter::default().id_prefix(&asked.prefix.unwrap_or_default());
    if let Some(name) = &asked.r#type {
        filter = filter.kind(name);
    }
    if let Some(status) = asked.status {
        filter = filter.status(status);
    }
    if let Some(millis) = asked.started_from_ms {
        filter = filter.started_from(time(millis));
    }
    if let Some(millis) = asked.started_before_ms {
        filter = filter.started_before(time(millis));
    }
    if asked.failed_compensations {
        filter = filter.with_failed_compensations();
    }
    Ok(Json(node.workflows().list(&filter, asked.after.as_deref(), limit).await?))
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let (status, code) = match error {
            Error::Call(error) => return Failure::from(error).into(),
            Error::Unknown(_) => (StatusCode::NOT_FOUND, "unknown_name"),
            Error::Invalid(_) => (StatusCode::UNPROCESSABLE_ENTITY, "bad_message"),
            Error::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Error::AlreadyStarted => (StatusCode::CONFLICT, "already_started"),
            Error::NotFound => (StatusCode::NOT_FOUND, "no_workflow"),
            Error::Ended => (StatusCode::CONFLICT, "ended"),
            Error::Full => (StatusCode::TOO_MANY_REQUESTS, "mailbox_full"),
            Error::NoActivity => (StatusCode::NOT_FOUND, "no_activity"),
            Error::Blocked(_) => (StatusCode::CONFLICT, "blocked"),
            Error::Failed(_) | Error::Query(_) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "handler_failed")
            }
        };
        Self::new(status, code, error)
    }
}
