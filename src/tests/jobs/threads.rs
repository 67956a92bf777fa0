//! On real threads, where a debug build panics if the Raft thread reads the store.

use tempfile::TempDir;

use super::*;
use crate::shard::Table;

async fn start(folder: &TempDir, number: usize, seed: Option<&Node>) -> Node {
    let mut config = Config::default();
    config.node.name = name(number);
    config.node.data_dir = folder.path().join(number.to_string());
    config.node.listen.set_port(0);
    config.cluster.seeds.extend(seed.map(|seed| seed.address().to_string()));
    let node = hosting(1, |spec| spec)(config).start().await.unwrap();
    node.ready(secs(150)).await.unwrap();
    node
}

#[tokio::test]
async fn neither_a_cold_partition_nor_a_snapshot_is_read_on_the_raft_thread() {
    let folder = TempDir::new().unwrap();
    let first = start(&folder, 0, None).await;
    let job = chores(&first).enqueue(&Chore::Sleep(1)).await.unwrap();
    first.shutdown().await.unwrap();

    let first = start(&folder, 0, None).await;
    let log = Log::default();
    log.clone().work(first.clone(), 1).await.unwrap();
    // A new replica begins with a snapshot.
    let second = start(&folder, 1, Some(&first)).await;
    let has_copy = || {
        let state = second.shards().replica_state(ShardId(0), secs(9));
        state.is_some_and(|it| !it.scan(Table::Jobs, &[], 4096).unwrap().is_empty())
    };
    let done = async {
        while !log.succeeded().contains(&job) || !has_copy() {
            sleep(millis(50)).await;
        }
    };
    tokio::time::timeout(secs(150), done).await.unwrap();

    let state = second.shards().replica_state(ShardId(0), secs(3600)).unwrap();
    let read = async move { state.get(Table::Jobs, b"any").is_ok() };
    let read = second.shards().raft_thread().unwrap().spawn(read).await;
    assert_eq!(read.is_err(), cfg!(debug_assertions), "a read there is noticed");
    second.abort().await.unwrap();
    first.abort().await.unwrap();
}
