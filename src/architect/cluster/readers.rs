//! The rule that places a replica without a vote on a node that reads a shard much, and removes it.

use tokio::time::Instant;

use super::{Amendment, FIRST_HOLD, PATIENCE, Snapshot, summary::LISTED_MAX};
use crate::{
    architect::{
        Action, Config,
        gate::{Benefit, Guard, Proposal},
        governor::{Finding, Plan, Rule, Trial},
        streak::Streaks,
    },
    ids::{NodeName, ShardId},
};

/// Each is one more node that the leader sends every write to.
const READERS_A_SHARD_MAX: usize = 4;

/// A read replica goes below this part of the rate that earns one.
const QUIET_DIVISOR: u64 = 4;

#[derive(Default)]
pub(in crate::architect) struct Readers {
    hot: Streaks<(ShardId, NodeName)>,
    quiet: Streaks<(ShardId, NodeName)>,
}

/// In a second: those that left the node, and all.
fn reads(shard: ShardId, node: &NodeName, now: &Snapshot) -> Option<(u32, u32)> {
    let listed = now.nodes.get(node)?.reads.iter().find(|(read, ..)| *read == shard);
    listed.map(|&(_, remote, all)| (remote, all))
}

impl Rule for Readers {
    type Snapshot = Snapshot;
    type Change = Amendment;

    const TRIALS_MAX: usize = 4;

    fn observe(&mut self, snapshot: &Snapshot, config: &Config, now: Instant) {
        let hot = snapshot.nodes.iter().flat_map(|(node, summary)| {
            let remote = summary
                .reads
                .iter()
                .filter(|(_, remote, _)| u64::from(*remote) >= config.hot_reads);
            remote.map(move |(shard, ..)| (*shard, node.clone()))
        });
        self.hot.note(hot.filter(|reader| !snapshot.readers.contains(reader)), now);
        let is_quiet = |(shard, node): &&(ShardId, NodeName)| match reads(*shard, node, snapshot) {
            Some((_, all)) => u64::from(all) < config.hot_reads.div_ceil(QUIET_DIVISOR),
            None => snapshot.nodes.get(node).is_none_or(|it| it.reads.len() < LISTED_MAX),
        };
        self.quiet.note(snapshot.readers.iter().filter(is_quiet).cloned(), now);
    }

    fn propose(&self, now: &Snapshot, config: &Config) -> Vec<Plan<Amendment>> {
        let additions = self.hot.sustained(config.move_after).filter_map(|((id, node), signal)| {
            let shard = now.shard(*id).filter(|shard| !shard.voters.contains(node))?;
            let remote = reads(*id, node, now)?.0;
            let memory = now.nodes.get(node)?.memory_share();
            let readers = now.readers.iter().filter(|(read, _)| read == id).count();
            let text = format!("place a read replica of shard {id} on {node}: it reads that shard {remote} times a second");
            let proposal = Proposal::new(Action::AddReadReplica, format!("{id} on {node}"), signal, text)
                .guarded(now.guards(shard, config))
                .guarded([
                    Guard::at_most("the shard's read replicas", readers + 1, READERS_A_SHARD_MAX),
                    Guard::AtMost { what: "the node's share of memory in use", value: memory, limit: config.memory },
                ])
                .expecting(Benefit::less("remote_reads_per_second", remote.into(), 0.0));
            Some((proposal, Some(Amendment::Reader(*id, node.clone(), true))))
        });
        let removals = self.quiet.sustained(config.return_after).map(|((id, node), signal)| {
            let text = format!(
                "remove the read replica of shard {id} from {node}: its reads have gone quiet"
            );
            let readers = now.readers.len() as f64;
            let proposal =
                Proposal::new(Action::RemoveReadReplica, format!("{id} on {node}"), signal, text)
                    .expecting(Benefit::less("read_replicas", readers, readers - 1.0));
            (proposal, Some(Amendment::Reader(*id, node.clone(), false)))
        });
        additions.chain(removals).collect()
    }

    fn review(
        &mut self,
        trial: &mut Trial<Amendment>,
        now: &Snapshot,
        _: &Config,
    ) -> Option<Finding<Amendment>> {
        let Amendment::Reader(shard, node, is_wanted) = &trial.change else { return None };
        if !is_wanted {
            let readers = now.readers.len() as f64;
            return match now.readers.contains(&(*shard, node.clone())) {
                false => Some(trial.helped(readers)),
                true => (trial.age >= PATIENCE)
                    .then(|| trial.failed(readers, "the replica is still there", None, FIRST_HOLD)),
            };
        }
        let (remote, all) = reads(*shard, node, now).unwrap_or_default();
        // As if it read as much as before.
        let scaled = trial.benefit.before * f64::from(remote) / f64::from(all.max(1));
        if trial.benefit.share_reached(scaled) >= 0.5 {
            return Some(trial.helped(scaled));
        }
        let undo = Some(Amendment::Reader(*shard, node.clone(), false));
        (trial.age >= PATIENCE)
            .then(|| trial.failed(scaled, "the reads still leave the node", undo, FIRST_HOLD))
    }
}
