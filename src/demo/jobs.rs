//! The pool `jobs`, whose workers wait, burn CPU time or panic on request.

use actix::Message;
use serde::{Deserialize, Serialize};

use super::effort::{self, Millis};
use crate::{
    NodeName,
    actor::{Async, AsyncActor, AsyncHandler, Ctx},
    pool::PoolSpec,
    remote::Protocol,
};

pub(super) const NAME: &str = "jobs";

pub(super) fn protocol() -> Protocol<Async<Worker>> {
    Protocol::new(NAME).message::<Run>("run")
}

pub(super) fn pool(node: NodeName) -> PoolSpec<Async<Worker>> {
    PoolSpec::new(NAME, move || Async::new(Worker { node: node.clone() })).workers(2, 256)
}

pub(super) struct Worker {
    node: NodeName,
}

#[derive(Default, Message, Serialize, Deserialize)]
#[rtype(Done)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Run {
    pub(super) sleep_ms: Option<Millis>,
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
        effort::spin(job.spin_ms);
        assert!(job.panic != Some(true), "the job was asked to panic");
        Done { node: self.node.clone() }
    }
}
