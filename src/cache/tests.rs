//! What a simulation cannot show: parts on real threads, and callers on the host's runtime.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use tempfile::TempDir;

use super::SettingError;
use crate::{Config, Node, ShardId};

async fn one_shard() -> (Node, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let mut config = Config::default();
    config.cluster.shards = 1;
    config.node.data_dir = folder.path().join("data");
    // Neither a busy machine nor a slow disk may cost the lease.
    config.cluster.lease = secs(3);
    config.actors.ask_timeout = secs(60);
    config.actors.schedulers = 4;
    config.node.listen.set_port(0);
    let node = Node::builder(config).start().await.unwrap();
    node.ready(secs(150)).await.unwrap();
    (node, folder)
}

fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn on_real_threads_splits_keep_the_order_and_misses_load_once() {
    let (node, _folder) = one_shard().await;
    let changes = Arc::new(AtomicUsize::new(0));
    let writers = (0..16).map(|key| {
        let cache = node.cache().clone();
        let changes = changes.clone();
        let key = key.to_string();
        tokio::spawn(async move {
            while changes.load(Relaxed) < 100 {
                let set = |n: u8| cache.set(&key, vec![n], None);
                let (first, second, seen, third) =
                    tokio::join!(biased; set(1), set(2), cache.get(&key), set(3));
                let versions = [first, second, third].map(Result::unwrap);
                assert!(versions.is_sorted(), "{versions:?}");
                assert_eq!(seen.unwrap().unwrap().version, versions[1]);
                assert_eq!(cache.get(&key).await.unwrap().unwrap().version, versions[2]);
                match cache.set_parts(ShardId(0), [4, 1, 16, 3][changes.load(Relaxed) % 4]) {
                    Ok(()) => _ = changes.fetch_add(1, Relaxed),
                    Err(SettingError::Changing(_) | SettingError::NotLed(_)) => {}
                    Err(error) => panic!("{error}"),
                }
            }
        })
    });
    join_all(writers).await.into_iter().for_each(Result::unwrap);

    let loads = Arc::new(AtomicUsize::new(0));
    let subscribers = (0..200).map(|_| {
        let cache = node.cache().clone();
        let loads = loads.clone();
        let load = move || async move {
            loads.fetch_add(1, Relaxed);
            Ok::<_, Infallible>(Some("loaded"))
        };
        tokio::spawn(async move { cache.get_or_load("missing", None, load).await })
    });
    for value in join_all(subscribers).await {
        assert_eq!(value.unwrap().unwrap().unwrap(), "loaded");
    }
    assert_eq!(loads.load(Relaxed), 1);
    node.shutdown().await.unwrap();
}
