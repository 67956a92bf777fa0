//! What a node shows of its insides when another's dashboard asks.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{pulses::Pulse, runtime::Parts};
use crate::{
    actor::Tree,
    codec::cbor,
    pool,
    transport::{Lane, Request},
};

/// An application may make up pools as it runs. The tree has no more rows than this either.
const POOLS_MAX: usize = 500;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Look {
    /// [`Recent`], over these many milliseconds.
    Recent(u64),
    /// [`Supervision`].
    Supervision,
}

impl Request for Look {
    const NAME: &'static str = "node.look.1";
    const LANE: Lane = Lane::Calls;
    /// CBOR, so that an answer can gain fields.
    type Reply = Bytes;
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Recent {
    /// Another one means that the node has started again, and its times with it.
    generation: u64,
    uptime_ms: u64,
    /// Of actors, since the start.
    failures: u64,
    samples: Vec<Pulse>,
}

/// One node's supervision tree, and what is beside it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Supervision {
    /// With pools' workers and sharded actors, which have no rows.
    actors: usize,
    tree: Tree,
    pools: Vec<pool::Status>,
}

pub(super) fn serve(parts: &Arc<Parts>) {
    let shown = parts.clone();
    parts.transport.handle::<Look, _>(move |_, look| std::future::ready(show(&shown, look)));
}

fn show(parts: &Parts, look: Look) -> Bytes {
    let shown = match look {
        Look::Recent(span_ms) => {
            let uptime_ms = parts.started.elapsed().as_millis() as u64;
            cbor::encode(&Recent {
                generation: parts.transport.identity().generation.0,
                uptime_ms,
                failures: parts.actors.failure_count(),
                samples: parts.pulses.since(uptime_ms.saturating_sub(span_ms)),
            })
        }
        Look::Supervision => cbor::encode(&Supervision {
            actors: parts.actors.status().actors,
            tree: parts.actors.tree(),
            pools: parts.pools.status().into_iter().take(POOLS_MAX).collect(),
        }),
    };
    shown.expect("it holds only plain data")
}

#[cfg(feature = "http")]
pub(crate) use self::asking::{Live, Unseen};

#[cfg(feature = "http")]
mod asking {
    use std::{collections::BTreeMap, time::Duration};

    use futures_util::future::{join, join_all};
    use serde::{Serialize, de::DeserializeOwned};

    use super::{Look, Parts, Recent, Supervision, cbor, show};
    use crate::{
        ids::{NodeName, ShardId},
        membership::Liveness,
        node::{ClusterStatus, Node, ShardStatus, pulses::Handover},
    };

    /// A node that takes longer is left out, as it is of the cluster's status.
    const TIMEOUT: Duration = Duration::from_secs(1);

    /// The cluster at this moment, and its recent past.
    #[derive(Serialize)]
    pub(crate) struct Live {
        /// The node that answers. The times of `handovers` count from its start.
        node: NodeName,
        uptime_ms: u64,
        cluster: String,
        status: ClusterStatus,
        health: crate::node::health::Health,
        moves: Vec<Move>,
        handovers: Vec<Handover>,
        /// Of the nodes that answered.
        recent: BTreeMap<NodeName, Recent>,
    }

    /// A shard that is not yet where the roster wants it.
    #[derive(Serialize)]
    struct Move {
        shard: ShardId,
        /// The live node that is to take the lead.
        lead: Option<NodeName>,
        adding: Vec<NodeName>,
        removing: Vec<NodeName>,
    }

    pub(crate) enum Unseen {
        Unknown,
        Silent,
    }

    impl Node {
        /// Asks every live node for its last `span_ms`, for up to a second.
        pub(crate) async fn live(&self, span_ms: u64) -> Live {
            let parts = &self.0.parts;
            let view = parts.membership.view();
            let live = view.members.values().filter(|it| it.liveness == Liveness::Live);
            let recent = join_all(live.map(|member| async {
                Some((member.name.clone(), ask(parts, &member.name, Look::Recent(span_ms)).await?))
            }));
            let judged = self.health_and_status(Duration::ZERO, false);
            let ((health, status), recent) = join(judged, recent).await;
            let recent: BTreeMap<_, _> = recent.into_iter().flatten().collect();
            let roster = parts.shards.roster();
            let assignment = roster.as_ref().map_or(&[][..], |roster| &roster.assignment);
            Live {
                node: self.name().clone(),
                uptime_ms: parts.started.elapsed().as_millis() as u64,
                cluster: self.config().cluster.name.to_string(),
                moves: moves(&status.shards, assignment, |node| recent.contains_key(node)),
                status,
                health,
                handovers: parts.pulses.handovers(),
                recent,
            }
        }

        pub(crate) async fn supervision(&self, node: &NodeName) -> Result<Supervision, Unseen> {
            let parts = &self.0.parts;
            let is_listed = parts.shards.roster().is_some_and(|it| it.members.contains_key(node));
            if !is_listed && !parts.membership.view().members.contains_key(node) {
                return Err(Unseen::Unknown);
            }
            ask(parts, node, Look::Supervision).await.ok_or(Unseen::Silent)
        }
    }

    async fn ask<T: DeserializeOwned>(parts: &Parts, node: &NodeName, look: Look) -> Option<T> {
        let bytes = match node == parts.remotes.node() {
            true => show(parts, look),
            false => parts.transport.call(node, &look, TIMEOUT).await.ok()?,
        };
        cbor::decode(&bytes).ok()
    }

    fn moves(
        shards: &[ShardStatus],
        assignment: &[Vec<NodeName>],
        is_live: impl Fn(&NodeName) -> bool,
    ) -> Vec<Move> {
        let beyond = |these: &[NodeName], those: &[NodeName]| -> Vec<NodeName> {
            these.iter().filter(|it| !those.contains(it)).cloned().collect()
        };
        let moves = shards.iter().zip(assignment).filter_map(|(shard, wanted)| {
            let leader = shard.leader.as_ref()?;
            let lead = wanted.first().filter(|&it| it != leader && is_live(it)).cloned();
            let adding = beyond(wanted, &shard.replicas);
            let removing = beyond(&shard.replicas, wanted);
            let is_moving = lead.is_some() || !adding.is_empty() || !removing.is_empty();
            is_moving.then_some(Move { shard: shard.id, lead, adding, removing })
        });
        moves.collect()
    }

    #[cfg(test)]
    mod tests {
        use serde_json::json;

        use super::*;

        #[test]
        fn a_shard_moves_while_it_differs_from_the_roster_but_not_towards_a_dead_leader() {
            let names = |all: &str| -> Vec<NodeName> {
                all.chars().map(|it| it.to_string().parse().unwrap()).collect()
            };
            let shards = [0, 1, 2, 3].map(|id| ShardStatus {
                id: ShardId(id),
                leader: names("a").pop(),
                replicas: names("abc"),
            });
            let wanted = ["acb", "bac", "cab", "adb"].map(names);
            assert_eq!(
                json!(moves(&shards, &wanted, |node| node.as_str() != "c")),
                json!([
                    { "shard": 1, "lead": "b", "adding": [], "removing": [] },
                    { "shard": 3, "lead": null, "adding": ["d"], "removing": ["c"] },
                ])
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::fixtures::Samples;

    #[test]
    fn answers_match_their_fixtures() {
        Samples::default()
            .cbor::<Recent>("recent")
            .cbor::<Supervision>("supervision")
            .check("wire", "looks");
    }
}
