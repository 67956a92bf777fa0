//! The rule that places a replica without a vote on a node that reads a shard much, and removes it.

use tokio::time::Instant;

use super::{roster_change::RosterChange, sample::ClusterSample};
use crate::{
    architect::{
        Action, Config,
        condition::ConditionTrackers,
        node_load::LISTED_MAX,
        proposal::{Benefit, Candidate, Proposal, SafetyCheck},
        rule::{Review, Rule, Trial},
    },
    ids::{NodeName, ShardId},
};

/// Each is one more node that the leader sends every write to.
const READERS_PER_SHARD_MAX: usize = 4;

/// A read replica goes below this part of the rate that earns one.
const QUIET_DIVISOR: u64 = 4;

#[derive(Default)]
pub(crate) struct ReadReplicasRule {
    hot: ConditionTrackers<(ShardId, NodeName)>,
    quiet: ConditionTrackers<(ShardId, NodeName)>,
}

/// A node's reads of a shard in a second: those that left the node, and all.
fn reads(shard: ShardId, node: &NodeName, cluster: &ClusterSample) -> Option<(u32, u32)> {
    let listed = cluster.nodes.get(node)?.reads.iter().find(|(read, ..)| *read == shard);
    listed.map(|&(_, remote, all)| (remote, all))
}

impl Rule for ReadReplicasRule {
    type Sample = ClusterSample;
    type Change = RosterChange;

    const TRIALS_MAX: usize = 4;

    fn observe(&mut self, cluster: &ClusterSample, config: &Config, now: Instant) {
        let hot = cluster.nodes.iter().flat_map(|(node, summary)| {
            let remote = summary
                .reads
                .iter()
                .filter(|(_, remote, _)| u64::from(*remote) >= config.hot_reads);
            remote.map(move |(shard, ..)| (*shard, node.clone()))
        });
        self.hot.record(hot.filter(|reader| !cluster.readers.contains(reader)).collect(), now);
        let is_quiet = |(shard, node): &&(ShardId, NodeName)| match reads(*shard, node, cluster) {
            Some((_, all)) => u64::from(all) < config.hot_reads.div_ceil(QUIET_DIVISOR),
            None => cluster.nodes.get(node).is_none_or(|it| it.reads.len() < LISTED_MAX),
        };
        self.quiet.record(cluster.readers.iter().filter(is_quiet).cloned().collect(), now);
    }

    fn propose(&self, cluster: &ClusterSample, config: &Config) -> Vec<Candidate<RosterChange>> {
        let additions = self.hot.sustained(config.move_after).filter_map(|((id, node), signal)| {
            let shard = cluster.shard(*id).filter(|shard| !shard.voters.contains(node))?;
            let (remote, _) = reads(*id, node, cluster)?;
            let memory = cluster.nodes.get(node)?.memory_share();
            let readers = cluster.readers.iter().filter(|(read, _)| read == id).count();
            let text = format!(
                "place a read replica of shard {id} on {node}: it reads that shard {remote} \
                 times a second"
            );
            let target = format!("{id} on {node}");
            let readers = SafetyCheck::count_at_most(
                "the shard's read replicas",
                readers + 1,
                READERS_PER_SHARD_MAX,
            );
            let memory =
                SafetyCheck::at_most("the node's share of memory in use", memory, config.memory);
            let proposal = Proposal::new(Action::AddReadReplica, target, signal, text)
                .requiring(cluster.move_safety(shard, config).and(readers).and(memory))
                .expecting(Benefit::less("remote_reads_per_second", remote.into(), 0.0));
            Some(proposal.by(RosterChange::Reader(*id, node.clone(), true)))
        });
        let removals = self.quiet.sustained(config.return_after).map(|((id, node), signal)| {
            let text = format!(
                "remove the read replica of shard {id} from {node}: its reads have gone quiet"
            );
            let readers = cluster.readers.len() as f64;
            let proposal =
                Proposal::new(Action::RemoveReadReplica, format!("{id} on {node}"), signal, text)
                    .expecting(Benefit::less("read_replicas", readers, readers - 1.0));
            proposal.by(RosterChange::Reader(*id, node.clone(), false))
        });
        additions.chain(removals).collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<RosterChange>,
        cluster: &ClusterSample,
        _: &Config,
    ) -> Review<RosterChange> {
        let RosterChange::Reader(shard, node, is_wanted) = &trial.change else { return None };
        if !is_wanted {
            let readers = cluster.readers.len() as f64;
            let is_gone = !cluster.readers.contains(&(*shard, node.clone()));
            return trial.helps_if(is_gone, readers, "the replica is still there", None);
        }
        let (remote, all) = reads(*shard, node, cluster).unwrap_or_default();
        // As if it read as much as before.
        let scaled = trial.benefit.before * f64::from(remote) / f64::from(all.max(1));
        let are_local = trial.benefit.share_reached(scaled) >= 0.5;
        let undo = Some(RosterChange::Reader(*shard, node.clone(), false));
        trial.helps_if(are_local, scaled, "the reads still leave the node", undo)
    }
}
