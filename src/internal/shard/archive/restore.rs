//! Fills an empty store from archives, as the only founder of a new cluster.
//!
//! From the first write to the last, which stores the first roster, no node can start on the store.

use std::{collections::BTreeMap, io::Read};

use super::{
    ArchiveError, Contents,
    format::{Reader, time_ms},
};
use crate::{
    env::Env,
    ids::{NodeName, ShardId},
    shard::{
        Config, Member, Roster, StartRefusal, founding,
        layout::{self, START_REFUSAL, Slot},
        members::Peer,
    },
    storage::{Space, Store},
};

/// Terms name messages and feed offsets, so none that the old cluster used after the archive was
/// written may be used again. At ten elections a second, it needs 13 years to get this far.
const TERM_JUMP: u64 = 1 << 32;

/// For each shard, the archive with its most up-to-date copy. A damaged copy is the last resort,
/// however recent: a whole one is a state that the shard once had, and that one is not.
pub(crate) fn newest(archives: &[&Contents]) -> Result<Vec<Option<usize>>, ArchiveError> {
    let refused = |why: String| Err(ArchiveError::Refused(why));
    let Some(first) = archives.first().map(|it| &it.header) else {
        return refused("there is no archive to recover from".into());
    };
    let identity = |it: &Contents| (it.header.cluster, it.header.shards);
    if let Some(other) = archives.iter().find(|it| identity(it) != (first.cluster, first.shards)) {
        let other = &other.header;
        return refused(format!(
            "the archives are of different clusters: {:?} with id {}, and {:?} with id {}",
            first.cluster_name, first.cluster, other.cluster_name, other.cluster
        ));
    }
    let newest = |shard| {
        let copies =
            archives.iter().enumerate().rev().filter_map(|(at, archive)| {
                archive.shards.get(&ShardId(shard)).map(|head| (at, head))
            });
        copies.max_by_key(|(_, head)| (!head.is_damaged, head.recency())).map(|(at, _)| at)
    };
    Ok((0..first.shards).map(newest).collect())
}

pub(crate) struct Restoring<'a> {
    store: &'a dyn Store,
    env: &'a dyn Env,
    archives: &'a [&'a Contents],
    /// For each shard, the index of the archive that it is taken from.
    sources: Vec<Option<usize>>,
    slots: Vec<Slot>,
    term: u64,
}

impl<'a> Restoring<'a> {
    pub(crate) async fn begin(
        store: &'a dyn Store,
        env: &'a dyn Env,
        archives: &'a [&'a Contents],
    ) -> Result<Self, ArchiveError> {
        let sources = newest(archives)?;
        let terms = archives.iter().flat_map(|it| it.shards.values()).map(|head| head.term);
        let term = terms.max().unwrap_or(0).checked_add(TERM_JUMP).filter(|it| *it < u64::MAX / 2);
        let term = term.ok_or(ArchiveError::Unreadable("an archive has no valid term".into()))?;
        // The clock tells apart two clusters that are founded on the same archive.
        let term = term.max(time_ms(env));
        layout::write_synced(store, START_REFUSAL, &StartRefusal::Restoring).await?;
        let slots = sources.iter().map(|_| Slot::fresh(env)).collect();
        Ok(Self { store, env, archives, sources, slots, term })
    }

    /// Copies the shards for which the archive at `index` is the newest. Call it for each.
    pub(crate) async fn copy(
        &self,
        index: usize,
        name: &str,
        source: impl Read,
    ) -> Result<(), ArchiveError> {
        let mut reader = Reader::open(name, source)?;
        while let Some((shard, pairs)) = reader.next_pairs()? {
            if self.sources.get(shard.index()) == Some(&Some(index)) {
                self.store.write(self.slots[shard.index()].batch_of(pairs)).await?;
            }
        }
        match reader.contents == *self.archives[index] {
            true => Ok(()),
            false => Err(ArchiveError::Unreadable(format!("{name:?} changed while it was read"))),
        }
    }

    pub(crate) async fn finish(
        self,
        node: NodeName,
        member: Member,
        config: &Config,
    ) -> Result<(), ArchiveError> {
        let config = Config { shards: self.slots.len() as u16, ..config.clone() };
        let cluster = self.archives[0].header.cluster.restored(self.env.random());
        let me = Peer { node: node.clone(), store: member.store };
        let founders = BTreeMap::from([(node, member)]);
        let mut first_roster = Roster::founding(cluster, founders, &config);
        for (format, version) in self.archives.iter().flat_map(|it| &it.header.in_use) {
            format.clone().at(*version).raise(&mut first_roster.releases.in_use);
        }
        let control = Slot::fresh(self.env);
        let slot_of = |shard: ShardId| self.slots.get(shard.index()).copied().unwrap_or(control);
        let mut batch = founding::first_records(&first_roster, &me, self.term, &slot_of)?;
        batch.delete(Space::Meta, START_REFUSAL);
        Ok(self.store.write(batch).await?)
    }
}
