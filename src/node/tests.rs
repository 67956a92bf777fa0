//! Data folders and archives on a real disk, among them those that earlier releases wrote.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use tempfile::TempDir;

use super::{Archive, Config, Node, Recovery};
use crate::{
    codec::cbor,
    ids::ShardId,
    shard::{ArchiveError, Table, Writes},
};

/// No layer above reads this table on a data shard.
const TABLE: Table = Table::Roster;

const SHARDS: [ShardId; 2] = [ShardId(0), ShardId(1)];

/// A folder's files and subfolders in one value, since version control keeps neither empty folders
/// nor holes. A file is its length, and its bytes without the zeros at their end.
type Packed = BTreeMap<String, Option<(u64, Bytes)>>;

fn pack(folder: &Path) -> Packed {
    let mut packed = Packed::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let file = entry.path().is_file().then(|| {
            let bytes = fs::read(entry.path()).unwrap();
            let used = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
            (bytes.len() as u64, Bytes::copy_from_slice(&bytes[..used]))
        });
        if file.is_none() {
            let within = pack(&entry.path()).into_iter();
            packed.extend(within.map(|(path, it)| (format!("{name}/{path}"), it)));
        }
        packed.insert(name, file);
    }
    packed
}

fn unpack(packed: Packed, folder: &Path) {
    fs::create_dir(folder).unwrap();
    for (path, file) in packed.into_iter().map(|(path, file)| (folder.join(path), file)) {
        match file {
            None => fs::create_dir(path).unwrap(),
            Some((length, bytes)) => {
                fs::write(&path, bytes).unwrap();
                fs::File::options().write(true).open(path).unwrap().set_len(length).unwrap();
            }
        }
    }
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn config(folder: PathBuf) -> Config {
    let mut config = Config::default();
    (config.cluster.shards, config.node.data_dir) = (SHARDS.len() as u16, folder);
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
async fn the_folder_and_the_backup_of_format_1_still_open() {
    let scratch = TempDir::new().unwrap();
    let [old, restored] = ["old", "restored"].map(|name| config(scratch.path().join(name)));
    let packed = fs::read(fixture("format-1.folder")).unwrap();
    unpack(cbor::decode(&packed).unwrap(), &old.node.data_dir);
    assert_has_sample(old).await;
    Archive::open(fixture("format-1.backup")).await.unwrap().restore(&restored).await.unwrap();
    assert_has_sample(restored).await;
}

#[tokio::test]
#[ignore = "adds fixtures: run it once for each new format, and rename what it writes"]
async fn write_fixtures() {
    let scratch = TempDir::new().unwrap();
    let node = start(config(scratch.path().into())).await;
    write_sample(&node).await;
    node.backup().await.unwrap().save(fixture("new.backup")).await.unwrap();
    node.shutdown().await.unwrap();
    fs::write(fixture("new.folder"), cbor::encode(&pack(scratch.path())).unwrap()).unwrap();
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

    let before = pack(&at("old"));
    let dump = Archive::dump(at("old"), at("dump")).await.unwrap();
    backup.restore(&config(at("restored"))).await.unwrap();
    Recovery::plan(vec![dump]).unwrap().run(&config(at("recovered"))).await.unwrap();
    assert!(pack(&at("old")) == before);
    assert_has_sample(config(at("restored"))).await;
    assert_has_sample(config(at("recovered"))).await;

    // Opening this folder would set its data aside.
    fs::write(at("old/greenroom.mark"), "damaged").unwrap();
    let before = pack(&at("old"));
    let error = Archive::dump(at("old"), at("second dump")).await.unwrap_err();
    assert!(error.to_string().contains("is damaged"), "{error}");
    assert!(pack(&at("old")) == before);
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 5, "something was left behind");
}
