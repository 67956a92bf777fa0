//! Disks that hang, or read slowly.

use super::*;

#[test]
fn a_hung_disk_acknowledges_nothing_until_it_is_released() {
    let mut cluster = counters(1, 1);
    cluster.hang_disk(0);
    let adding = cluster.spawn(0, async |node| add_to_all(&node, 1).await);
    cluster.run_for(secs(2));
    assert!(!adding.is_done());
    cluster.release_disk(0);
    assert_eq!(cluster.join(adding), [1; COUNTERS]);
}

#[test]
fn a_slow_read_holds_up_the_thread_that_makes_it() {
    let mut cluster = counters(2, 1);
    cluster.slow_reads(0, millis(20));
    let took = cluster.on(0, async |node| {
        let state = node.shards().serving(ShardId(0)).unwrap().state();
        let started = tokio::time::Instant::now();
        for key in 0..10 {
            state.get(crate::shard::Table::Heads, &[key]).unwrap();
        }
        tokio::time::sleep(millis(5)).await;
        started.elapsed()
    });
    assert!(took >= millis(200), "{took:?}");
}

#[tokio::test]
async fn a_read_that_hangs_off_the_raft_thread_makes_its_node_unready() {
    let folder = tempfile::tempdir().unwrap();
    let node = Node::builder(Config::standalone(&folder)).start().await.unwrap();
    node.ready(secs(30)).await.unwrap();

    let (release, released) = std::sync::mpsc::channel::<()>();
    let hung = node.shards().on_reader_thread(async move { released.recv() });
    let is_noticed = || node.shards().unready().is_some_and(|it| it.contains("for its disk"));
    let noticed = async {
        while !is_noticed() {
            tokio::time::sleep(millis(50)).await;
        }
    };
    tokio::time::timeout(secs(60), noticed).await.unwrap();
    drop(release);
    hung.await;
    node.ready(secs(30)).await.unwrap();
    node.shutdown().await.unwrap();
}
