//! The pool `jobs`, whose workers wait, query a make-believe database, burn CPU time or panic
//! on request.

use std::sync::Arc;

use actix::Message;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::effort::{self, Millis};
use crate::{
    NodeName,
    actor::{Async, AsyncActor, AsyncHandler, Ctx},
    pool::PoolSpec,
    remote::Protocol,
};

pub(super) const NAME: &str = "jobs";

/// The queries that the database serves at once. More workers than that only wait for it.
const DATABASE_PLACES: usize = 4;

pub(super) fn protocol() -> Protocol<Async<Worker>> {
    Protocol::new(NAME).message::<Run>("run")
}

pub(super) fn pool(node: NodeName) -> PoolSpec<Async<Worker>> {
    let database = Arc::new(Semaphore::new(DATABASE_PLACES));
    let worker = move || Async::new(Worker { node: node.clone(), database: database.clone() });
    PoolSpec::new(NAME, worker).workers(2, 256)
}

pub(super) struct Worker {
    node: NodeName,
    database: Arc<Semaphore>,
}

#[derive(Default, Message, Serialize, Deserialize)]
#[rtype(Done)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Run {
    pub(super) sleep_ms: Option<Millis>,
    pub(super) query_ms: Option<Millis>,
    pub(super) spin_ms: Option<Millis>,
    pub(super) panic: Option<bool>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Done {
    node: NodeName,
}

impl AsyncActor for Worker {}

impl AsyncHandler<Run> for Worker {
    async fn handle(&mut self, job: Run, _: &mut Ctx<Self>) -> Done {
        effort::sleep(job.sleep_ms).await;
        if job.query_ms.is_some() {
            let _place = self.database.acquire().await;
            effort::sleep(job.query_ms).await;
        }
        effort::spin(job.spin_ms);
        assert!(job.panic != Some(true), "the job was asked to panic");
        Done { node: self.node.clone() }
    }
}
