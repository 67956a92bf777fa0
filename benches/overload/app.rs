//! The nodes: the sample application, with what the rows need beside it.

use std::{
    process::ExitCode,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use axum::{
    Json, Router,
    extract::Path,
    http::StatusCode,
    response::IntoResponse,
    routing::{get, post},
};
use bytes::Bytes;
use greenroom::{
    Builder, Node,
    actix::Message,
    cli::App,
    demo,
    entity::{Command, Durable, Effects, State},
    jobs::{self, QueueSpec},
    workflow::{Context, Signal, TaskQueueSpec, Workflow, WorkflowError},
};
use serde::{Deserialize, Serialize};

use crate::shared::saga::{self, STEPS};

const LISTENER: Workflow<u64, ()> = Workflow::new("listener");
const NOTE: Signal<String> = Signal::new("note");

/// Of each node, for activities and for jobs.
const WORKERS: usize = 256;

/// A listener's history is dropped after this many bytes of notes, or this many notes.
const RUN_BYTES: usize = 512 * 1024;
const RUN_NOTES: usize = 200;

/// The jobs, and the last steps of sagas, that this node has run.
static COMPLETED: AtomicU64 = AtomicU64::new(0);

pub const TEXT_BYTES: usize = 64 * 1024;

/// Each edit puts 64 KiB through the log.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Document {
    edits: u64,
    text: Bytes,
}

impl State for Document {}

/// Replies with the number of edits, as [`Count`] does.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Edit {}

#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Count {}

impl Command<Edit> for Document {
    fn handle(&mut self, _: Edit, _: &mut Effects<Durable<Self>>) -> u64 {
        self.edits += 1;
        // Random, so that nothing compresses it.
        let mut text = vec![0; TEXT_BYTES];
        fastrand::Rng::with_seed(self.edits).fill(&mut text);
        self.text = text.into();
        self.edits
    }
}

impl Command<Count> for Document {
    fn handle(&mut self, _: Count, _: &mut Effects<Durable<Self>>) -> u64 {
        self.edits
    }
}

async fn listener(ctx: Context, runs: u64) -> Result<(), WorkflowError> {
    let mut bytes = 0;
    for _ in 0..RUN_NOTES {
        bytes += ctx.signal(NOTE).await?.len();
        if bytes >= RUN_BYTES {
            break;
        }
    }
    ctx.continue_as_new(LISTENER, &(runs + 1)).await
}

/// A saga starts with 0, and each step adds one.
fn count_last_step(result: u64) {
    if result == STEPS.len() as u64 {
        COMPLETED.fetch_add(1, Relaxed);
    }
}

fn describe(node: Builder) -> Builder {
    let documents =
        Durable::<Document>::named("document").command::<Edit>("edit").command::<Count>("count");
    let node = demo::describe(node)
        .entity(documents)
        .workflow(LISTENER.runs(listener))
        .task_queue(TaskQueueSpec::new("default").workers(WORKERS, WORKERS))
        .queue(QueueSpec::<u64>::new("chores").workers(WORKERS, WORKERS))
        .on_start(async |node| {
            let chore = async |_: u64, _: jobs::Attempt| {
                COMPLETED.fetch_add(1, Relaxed);
                Ok(())
            };
            node.queue::<u64>("chores")?.work(chore).await
        });
    saga::describe(node, count_last_step)
}

/// No limit of the HTTP API covers these, so a job meets only what any Rust caller meets.
fn routes(node: Node) -> Router {
    let chores = node.queue::<u64>("chores").expect("the node has the queue");
    let enqueue = async move |Path(number): Path<u64>| match chores.enqueue(&number).await {
        Ok(_) => StatusCode::ACCEPTED.into_response(),
        Err(jobs::Error::Call(error)) => error.into_response(),
        Err(_) => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response(),
    };
    Router::new()
        .route("/chores/{number}", post(enqueue))
        .route("/completed", get(async || Json(COMPLETED.load(Relaxed))))
        .route("/nothing/{number}", post(async |_: Bytes| StatusCode::ACCEPTED))
}

pub fn run() -> ExitCode {
    App::new("overload", "0").hosts(describe).routes(routes).run()
}
