//! Every request and every message to one of the library's actors, against `tests/fixtures/wire-*`.

use super::*;
use crate::{
    codec::fixtures::Samples,
    entity::{Durable, State},
    jobs::QueueSpec,
    workflow::Workflow,
};

#[derive(Default, Serialize, Deserialize)]
struct Blank;

impl State for Blank {}

#[test]
fn all_that_a_node_serves_matches_its_fixtures() {
    let application = |mut config: Config| {
        config.cluster.shards = 1;
        Node::builder(config)
            .entity(Durable::<Blank>::named("blank"))
            .queue(QueueSpec::<()>::new("queue"))
            .workflow(Workflow::new("workflow").runs(async |_, ()| Ok(())))
    };
    Samples::offered_in(|| drop(Cluster::new(1, 1, application))).check("wire", "services");
}
