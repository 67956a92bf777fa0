//! What a node says of itself when another asks, for the views of the whole cluster.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{runtime::Parts, traffic::Tally};
use crate::{
    cache,
    codec::cbor,
    ids::NodeName,
    membership::Liveness,
    transport::{Lane, Request},
};

/// A node that takes longer is left out of the view.
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Topic {
    /// [`Vitals`].
    Vitals,
    /// A list of [`crate::pool::Status`].
    Pools,
    /// A list of [`crate::architect::Decision`].
    Decisions,
    /// [`Condition`], with the requests of this window.
    Condition(Duration),
}

impl Request for Topic {
    const NAME: &'static str = "node.report";
    const LANE: Lane = Lane::Calls;
    /// CBOR, so that a report can gain fields.
    type Reply = Bytes;
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Vitals {
    pub(super) actors: usize,
    pub(super) memory_bytes: u64,
    pub(super) uptime_seconds: u64,
    pub(super) is_ready: bool,
    /// The nodes that it has a connection to.
    pub(super) connected: Vec<NodeName>,
    pub(super) cache: cache::Status,
    pub(super) lost_states: u64,
}

/// What the verdict on the cluster needs besides.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Condition {
    pub(super) unready: Option<String>,
    /// For how long every scheduler has been blocked.
    pub(super) wedged_for: Duration,
    pub(super) traffic: Tally,
}

pub(super) fn serve(parts: &Arc<Parts>) {
    let reporter = parts.clone();
    parts
        .transport
        .handle::<Topic, _>(move |_, topic| std::future::ready(report(&reporter, topic)));
}

fn report(parts: &Parts, topic: Topic) -> Bytes {
    let report = match topic {
        Topic::Pools => cbor::encode(&parts.pools.status()),
        Topic::Decisions => cbor::encode(&parts.scaling.decisions.all()),
        Topic::Condition(window) => cbor::encode(&Condition {
            unready: parts.shards.unready(),
            wedged_for: parts.actors.wedged_for(),
            traffic: parts.traffic.within(window),
        }),
        Topic::Vitals => {
            let view = parts.membership.view();
            let others = view.members.keys().filter(|node| *node != parts.remotes.node());
            cbor::encode(&Vitals {
                actors: parts.actors.status().actors,
                memory_bytes: parts.env.memory_bytes(),
                uptime_seconds: parts.started.elapsed().as_secs(),
                is_ready: parts.shards.unready().is_none(),
                connected: others
                    .filter(|node| parts.transport.link(node, Lane::Calls).is_some())
                    .cloned()
                    .collect(),
                cache: parts.cache.status(),
                lost_states: parts.entities.lost_states(),
            })
        }
    };
    report.expect("a report holds only plain data")
}

/// The reports of the live nodes that answer in time.
pub(super) async fn gather<T: DeserializeOwned>(
    parts: &Parts,
    topic: Topic,
) -> BTreeMap<NodeName, T> {
    let view = parts.membership.view();
    let live = view.members.values().filter(|member| member.liveness == Liveness::Live);
    let reports = join_all(live.map(|member| async {
        let bytes = match member.name == *parts.remotes.node() {
            true => report(parts, topic),
            false => parts.transport.call(&member.name, &topic, TIMEOUT).await.ok()?,
        };
        Some((member.name.clone(), cbor::decode(&bytes).ok()?))
    }));
    reports.await.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        architect::{ApprovalError, Decision},
        codec::fixtures::Samples,
    };

    #[test]
    fn reports_match_their_fixtures() {
        Samples::default()
            .cbor::<Vitals>("vitals")
            .cbor::<Condition>("condition")
            .cbor::<Vec<crate::pool::Status>>("pools")
            .cbor::<Vec<Decision>>("decisions")
            .cbor::<Result<Decision, ApprovalError>>("approval")
            .check("wire", "reports");
    }
}
