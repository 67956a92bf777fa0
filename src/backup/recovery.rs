//! Founds a new cluster on what archives hold of an old one.

use std::{
    fs,
    io::{BufReader, ErrorKind, Read},
    path::Path,
    time::Duration,
};

use super::archive::{Archive, blocking, open};
use crate::{
    collections::VecSet,
    config::{Config, ConfigError, Settings},
    env::{Env, Real},
    ids::{NodeName, ShardId},
    node::{advertise, identity, sharding},
    shard::{
        ArchiveError, Member,
        archive::{Contents, Restoring, newest},
    },
    storage::{self, Store},
};

/// A resolver tries its next server after 5 s.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

/// The way back from the loss of a majority: a new cluster that takes each shard from its most
/// up-to-date surviving replica. The old cluster's nodes cannot join it on their old data.
///
/// ```no_run
/// # async fn recover(config: greenroom::Config) -> Result<(), greenroom::backup::ArchiveError> {
/// use greenroom::backup::{Archive, Recovery};
///
/// let survivor = Archive::dump("data/c", "c.dump").await?;
/// let recovery = Recovery::plan(vec![survivor])?;
/// assert!(recovery.lost_shards().is_empty());
/// recovery.run(&config).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Recovery {
    archives: Vec<Archive>,
    /// By shard, an index into `archives`.
    sources: Vec<Option<usize>>,
}

impl Archive {
    /// Prepares the empty `node.data_dir` of `config` from this backup. The node that is started on
    /// it is a new cluster of one, with the backup's number of shards. Others join it through their
    /// seeds, with any names and in any number.
    ///
    /// # Errors
    /// If this is a dump, if the folder is not empty, or if `cluster.seeds` leaves out this node.
    /// If it fails midway, no node starts on the folder.
    pub async fn restore(&self, config: &Config) -> Result<(), ArchiveError> {
        if let Some(node) = &self.dump_of {
            return Err(ArchiveError::Refused(format!(
                "{:?} is a dump of node {node}, and no consistent backup; use `greenroom recover`",
                self.file
            )));
        }
        Recovery::plan(vec![self.clone()])?.run(config).await
    }
}

impl Recovery {
    /// Chooses among the dumps of all surviving nodes. A backup may be among them, for shards of
    /// which no replica is left. Nothing is written.
    ///
    /// # Errors
    /// If there is no archive, or if they are not all of one cluster.
    pub fn plan(archives: Vec<Archive>) -> Result<Self, ArchiveError> {
        let sources = newest(&archives.iter().map(|it| &it.contents).collect::<Vec<_>>())?;
        Ok(Self { archives, sources })
    }

    /// Each archive, with the shards that will be taken from it.
    pub fn sources(&self) -> impl Iterator<Item = (&Archive, Vec<ShardId>)> {
        self.archives.iter().enumerate().map(|(at, archive)| (archive, self.shards_of(Some(at))))
    }

    /// The shards that no archive holds. They will be empty.
    pub fn lost_shards(&self) -> Vec<ShardId> {
        self.shards_of(None)
    }

    /// The shards of which every copy is damaged. They may lack records, or have outdated ones.
    pub fn damaged_shards(&self) -> Vec<ShardId> {
        let taken = self.sources().flat_map(|(archive, shards)| {
            shards.into_iter().filter(|shard| archive.damaged_shards.contains(shard))
        });
        taken.collect::<VecSet<_>>().into_iter().collect()
    }

    /// The shards that come from a whole copy although a damaged one may be more recent. They will
    /// lack the writes in between. To take the damaged copy, leave the whole ones out.
    pub fn outdated_shards(&self) -> Vec<ShardId> {
        let is_outdated = |shard: ShardId, source: usize| {
            let taken = &self.archives[source].contents.shards[&shard];
            let mut copies = self.archives.iter().filter_map(|it| it.contents.shards.get(&shard));
            copies.any(|copy| copy.may_be_newer_than(taken))
        };
        let sources = (0..).map(ShardId).zip(&self.sources);
        let outdated =
            sources.filter(|(shard, source)| source.is_some_and(|it| is_outdated(*shard, it)));
        outdated.map(|(shard, _)| shard).collect()
    }

    /// The old members of which there is no dump. Writes that only they had will be lost.
    pub fn lost_nodes(&self) -> Vec<NodeName> {
        let members = self.archives.iter().flat_map(|it| &it.contents.header.members);
        let is_lost =
            |node: &&NodeName| self.archives.iter().all(|it| it.dump_of.as_ref() != Some(node));
        members.filter(is_lost).cloned().collect::<VecSet<_>>().into_iter().collect()
    }

    /// Prepares the empty `node.data_dir` of `config`, as [`Archive::restore`] does.
    ///
    /// # Errors
    /// If the folder is not empty, or if `cluster.seeds` leaves out this node. If it fails midway,
    /// no node starts on the folder.
    pub async fn run(&self, config: &Config) -> Result<(), ArchiveError> {
        Self::check(config).await?;
        let archives = self.archives.clone();
        let config = config.clone();
        let runtime = tokio::runtime::Handle::current();
        blocking(move || {
            let sources = archives.iter().map(|it| {
                Ok((it.file.display().to_string(), &it.contents, BufReader::new(open(&it.file)?)))
            });
            let sources = sources.collect::<Result<_, ArchiveError>>()?;
            let env = Real::new();
            let store = storage::open(&env, &config.node.data_dir)?;
            let filled = runtime.block_on(fill(&*store, &env, &config, sources));
            runtime.block_on(store.close());
            filled
        })
        .await
    }

    /// Whether a new cluster can be founded under `config`.
    pub(crate) async fn check(config: &Config) -> Result<(), ArchiveError> {
        config.check().map_err(|it| ArchiveError::Refused(ConfigError::from(it).to_string()))?;
        if config.node.client {
            let why = "a client hosts no data; restore on a node without node.client";
            return Err(ArchiveError::Refused(why.into()));
        }
        check_empty(&config.node.data_dir)?;
        check_seeds(&Real::new(), config).await
    }

    fn shards_of(&self, source: Option<usize>) -> Vec<ShardId> {
        let shards = (0..).map(ShardId).zip(&self.sources);
        shards.filter(|(_, it)| **it == source).map(|(shard, _)| shard).collect()
    }
}

/// Writes the new cluster into the empty `store`. Each source is an archive's name, what it was
/// verified to hold, and its bytes.
pub(crate) async fn fill(
    store: &dyn Store,
    env: &dyn Env,
    config: &Config,
    sources: Vec<(String, &Contents, impl Read)>,
) -> Result<(), ArchiveError> {
    // Another process may have used the folder since it was seen empty.
    if identity::stored(store)?.is_some() {
        return Err(not_empty(&config.node.data_dir, "a node's data"));
    }
    let contents: Vec<_> = sources.iter().map(|(_, contents, _)| *contents).collect();
    let restoring = Restoring::begin(store, env, &contents).await?;
    identity::bind(store, config, false).await.map_err(|it| ArchiveError::Io(it.to_string()))?;
    for (index, (name, _, source)) in sources.into_iter().enumerate() {
        restoring.copy(index, &name, source).await?;
    }
    let node = &config.node;
    let member = Member {
        store: store.id(),
        address: advertise::guess(env, config).await,
        zone: node.zone.clone(),
        region: node.region.clone(),
        release: None,
    };
    restoring.finish(node.name.clone(), member, &sharding(&config.cluster)).await
}

fn not_empty(folder: &Path, content: &str) -> ArchiveError {
    ArchiveError::Refused(format!(
        "the data folder {folder:?} is not empty: it holds {content}; move it away, or set \
         node.data_dir to another"
    ))
}

fn check_empty(folder: &Path) -> Result<(), ArchiveError> {
    let failed =
        |error| ArchiveError::Io(format!("cannot read the data folder {folder:?}: {error}"));
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries.map_err(failed)?,
    };
    for entry in entries {
        let name = entry.map_err(failed)?.file_name().to_string_lossy().into_owned();
        // File systems and desktops put these into empty folders.
        if name != "lost+found" && !name.starts_with('.') {
            return Err(not_empty(folder, &format!("{name:?}")));
        }
    }
    Ok(())
}

/// Fresh nodes found no cluster while a seed is silent or has one. So as long as this node is a
/// seed, they wait for it, in whatever order they are started.
async fn check_seeds(env: &dyn Env, config: &Config) -> Result<(), ArchiveError> {
    let seeds = &config.cluster.seeds;
    let address = advertise::guess(env, config).await;
    for seed in seeds {
        match tokio::time::timeout(RESOLVE_TIMEOUT, env.resolve(seed)).await {
            Ok(Ok(found)) if !found.contains(&address) && !found.contains(&config.node.listen) => {}
            // A name may get its address only when its node is up.
            _ => return Ok(()),
        }
    }
    match seeds.is_empty() {
        true => Ok(()),
        false => Err(ArchiveError::Refused(format!(
            "cluster.seeds leaves out this node, so the others could found an empty cluster \
             without it; add \"{address}\" to the seeds of every node"
        ))),
    }
}
