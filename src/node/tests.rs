//! Data folders and archives on a real disk.

#[cfg(feature = "forecast")]
mod fixtures;
mod salvage;
#[cfg(feature = "http")]
mod stalls;
mod values;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use tempfile::TempDir;

use super::Node;
use crate::{
    backup::{Archive, Recovery},
    config::Config,
    ids::ShardId,
    shard::{ArchiveError, Table, Writes},
};

/// No layer above reads this table on a data shard.
const TABLE: Table = Table::Roster;

const SHARDS: [ShardId; 2] = [ShardId(0), ShardId(1)];

/// A hash of every file, by its path.
fn fingerprint(folder: &Path) -> BTreeMap<PathBuf, u64> {
    let of = |path: PathBuf| match path.is_dir() {
        true => fingerprint(&path),
        false => [(path.clone(), xxhash_rust::xxh3::xxh3_64(&fs::read(path).unwrap()))].into(),
    };
    fs::read_dir(folder).unwrap().flat_map(|entry| of(entry.unwrap().path())).collect()
}

fn config(folder: PathBuf) -> Config {
    let mut config = Config::default();
    config.cluster.shards = SHARDS.len() as u16;
    config.node.data_dir = folder;
    config.node.listen.set_port(0);
    config
}

async fn start(config: Config) -> Node {
    let node = Node::builder(config).start().await.unwrap();
    node.ready(Duration::from_secs(150)).await.unwrap();
    node
}

async fn write_sample(node: &Node) {
    for shard in SHARDS {
        let mut writes = Writes::default();
        writes.put(TABLE, b"kept", shard.to_string().into());
        writes.put(TABLE, b"deleted", Bytes::new());
        writes.delete(TABLE, b"deleted");
        node.shards().serving(shard).unwrap().commit(writes).await.unwrap();
    }
}

async fn assert_has_sample(config: Config) {
    let node = start(config).await;
    for shard in SHARDS {
        let pairs = node.shards().serving(shard).unwrap().state().scan(TABLE, &[], usize::MAX);
        assert_eq!(pairs.unwrap(), [("kept".into(), shard.to_string().into())]);
    }
    node.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_backup_and_a_dump_each_found_a_cluster_and_leave_the_folder_as_it_was() {
    let scratch = TempDir::new().unwrap();
    let at = |name| scratch.path().join(name);
    let node = start(config(at("old"))).await;
    write_sample(&node).await;
    let backup = node.backup().await.unwrap().save(at("backup")).await.unwrap();
    let again = node.backup().await.unwrap().save(at("backup")).await;
    assert!(matches!(again, Err(ArchiveError::Refused(_))), "{again:?}");
    node.abort().await.unwrap();

    let before = fingerprint(&at("old"));
    let dump = Archive::dump(at("old"), at("dump")).await.unwrap();
    backup.restore(&config(at("restored"))).await.unwrap();
    Recovery::plan(vec![dump]).unwrap().run(&config(at("recovered"))).await.unwrap();
    assert!(fingerprint(&at("old")) == before);
    assert_has_sample(config(at("restored"))).await;
    assert_has_sample(config(at("recovered"))).await;

    // Opening this folder would set its data aside.
    fs::write(at("old/greenroom.mark"), "damaged").unwrap();
    let before = fingerprint(&at("old"));
    let salvaged = Archive::dump(at("old"), at("second dump")).await.unwrap();
    assert_eq!(salvaged.damage, ["greenroom.mark fails its checksum"]);
    assert_eq!((salvaged.shards, salvaged.damaged_shards), (SHARDS.len(), Vec::new()));
    assert!(fingerprint(&at("old")) == before);
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 6, "something was left behind");
}
