//! What one node asks of another for the views of the whole cluster, and how it is answered.

use std::{future::ready, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::layers::Layers;
use crate::{
    actor::SupervisionTree,
    codec::cbor,
    collections::VecMap,
    ids::NodeName,
    membership::Liveness,
    pool,
    runtime::{MessageBacklog, millis},
    status::{Lookback, NodeReport, Waiting},
    transport::{Lane, PeerRequest},
    workflow::{Attention, Troubled},
};

/// A node that takes longer is left out of the view.
const VIEW_TIMEOUT: Duration = Duration::from_secs(1);

/// An approval only sets a flag.
const APPROVAL_TIMEOUT: Duration = Duration::from_secs(2);

/// An application may make up pools as it runs. The tree has no more rows than this either.
const SUPERVISED_POOLS_MAX: usize = 500;

/// Each variant names its answer.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum NodeRequest {
    /// A [`NodeReport`].
    Report(Lookback),
    /// A list of [`pool::Status`].
    Pools,
    /// A [`Supervision`].
    Supervision,
    /// A list of [`Decision`](crate::architect::Decision).
    Decisions,
    /// The decision with this id once it is approved, or else why it is not.
    Approve(u64),
}

impl PeerRequest for NodeRequest {
    const NAME: &'static str = "node.request.1";
    const LANE: Lane = Lane::Calls;
    /// CBOR, so that an answer can gain fields.
    type Reply = Bytes;
}

/// One node's supervision tree, and what is beside it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Supervision {
    /// With pools' workers and sharded actors, which have no rows.
    actors: usize,
    tree: SupervisionTree,
    pools: Vec<pool::Status>,
}

impl Layers {
    pub(super) fn serve_requests(self: &Arc<Self>) {
        let this = self.clone();
        self.transport.handle::<NodeRequest, _>(move |_, request| ready(this.answer(request)));
    }

    fn answer(&self, request: NodeRequest) -> Bytes {
        let decisions = &self.architect.log;
        let answer = match request {
            NodeRequest::Report(lookback) => {
                cbor::encode(&self.add_waiting(self.report_with_past(lookback)))
            }
            NodeRequest::Pools => cbor::encode(&self.pools.status()),
            NodeRequest::Supervision => cbor::encode(&Supervision {
                actors: self.actors.status().actors,
                tree: self.actors.tree(),
                pools: self.pools.status().into_iter().take(SUPERVISED_POOLS_MAX).collect(),
            }),
            NodeRequest::Decisions => cbor::encode(&decisions.all()),
            NodeRequest::Approve(id) => cbor::encode(&decisions.approve(id)),
        };
        answer.expect("an answer holds only plain data")
    }

    /// Completes a report with what waits for a person on the shards that this node leads.
    pub(crate) fn add_waiting(&self, report: NodeReport) -> NodeReport {
        let waiting =
            |count, since, examples| Waiting { count, longest: self.time_since(since), examples };
        let troubled =
            |Troubled { count, oldest_ms, examples }| waiting(count, oldest_ms, examples);
        let parked = self.message_backlog().parked;
        let Attention { blocked, failed_compensations } = self.workflows.attention();
        NodeReport {
            parked: waiting(parked.messages, parked.oldest, Vec::new()),
            blocked_workflows: troubled(blocked),
            failed_compensations: troubled(failed_compensations),
            ..report
        }
    }

    pub(crate) fn message_backlog(&self) -> MessageBacklog {
        self.runtime.backlog()
    }

    /// `then` is the cluster's time in milliseconds. Zero without one.
    pub(crate) fn time_since(&self, then: Option<u64>) -> Duration {
        let now = millis(self.actors.env().cluster_time());
        Duration::from_millis(then.map_or(0, |then| now.saturating_sub(then)))
    }

    /// `None` if `node`, which may be this one, gives no readable answer in time.
    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        node: &NodeName,
        request: NodeRequest,
    ) -> Option<T> {
        cbor::decode(&self.ask_encoded(node, request).await?).ok()
    }

    /// The answers of the live nodes that give one in time.
    pub(crate) async fn ask_all<T: DeserializeOwned>(
        &self,
        request: NodeRequest,
    ) -> VecMap<NodeName, T> {
        let answers = self.ask_all_encoded(request).await.into_iter().flatten();
        answers.filter_map(|(node, bytes)| Some((node, cbor::decode(&bytes).ok()?))).collect()
    }

    async fn ask_all_encoded(&self, request: NodeRequest) -> Vec<Option<(NodeName, Bytes)>> {
        let view = self.membership.view();
        let live = view.members.values().filter(|member| member.liveness == Liveness::Live);
        let answers = live.map(|member| async {
            Some((member.name.clone(), self.ask_encoded(&member.name, request).await?))
        });
        join_all(answers).await
    }

    async fn ask_encoded(&self, node: &NodeName, request: NodeRequest) -> Option<Bytes> {
        let timeout = match request {
            _ if *node == self.transport.identity().name => return Some(self.answer(request)),
            NodeRequest::Approve(_) => APPROVAL_TIMEOUT,
            _ => VIEW_TIMEOUT,
        };
        self.transport.call(node, &request, timeout).await.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        architect::{ApprovalError, Decision},
        codec::fixtures::Samples,
    };

    #[test]
    fn answers_match_their_fixtures() {
        Samples::default()
            .cbor::<NodeReport>("report")
            .cbor::<Vec<pool::Status>>("pools")
            .cbor::<Supervision>("supervision")
            .cbor::<Vec<Decision>>("decisions")
            .cbor::<Result<Decision, ApprovalError>>("approval")
            .check("wire", "reports");
    }
}
