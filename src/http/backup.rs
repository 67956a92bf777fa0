//! The route that streams a backup.

use axum::{
    body::Body,
    extract::State,
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use futures_util::{TryStreamExt, stream};

use super::{problem::Problem, request::NoQuery};
use crate::{node::Node, shard::ArchiveError};

/// A backup that breaks off ends the connection, so that no client takes it for whole.
pub(super) async fn take(State(node): State<Node>, _: NoQuery) -> Result<Response, Problem> {
    let backup = node.backup().await.map_err(|why| Problem::unavailable("no_backup", why))?;
    let chunks = stream::try_unfold(backup, async |mut backup| {
        Ok(backup.chunk().await?.map(|chunk| (chunk, backup)))
    });
    let chunks = chunks.inspect_err(|error: &ArchiveError| tracing::warn!("{error}"));
    Ok(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(chunks)).into_response())
}
