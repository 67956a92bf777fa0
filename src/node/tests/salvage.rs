//! Recoveries from folders that have lost records.

use super::*;
use crate::{
    env::Real,
    storage::{self, Batch, Space},
};

#[tokio::test]
async fn a_damaged_dump_says_so_and_is_taken_only_where_no_copy_is_whole() {
    const LOST: &[u8] = b"a value that a flipped bit will cost";
    let scratch = TempDir::new().unwrap();
    let at = |name| scratch.path().join(name);
    let node = start(config(at("old"))).await;
    let backup = node.backup().await.unwrap().save(at("backup")).await.unwrap();
    for shard in SHARDS {
        let mut writes = Writes::default();
        writes.put(TABLE, b"lost", LOST.into());
        let lease = node.shards().serving(shard).unwrap();
        lease.commit(writes).await.unwrap();
        lease.settled().await.unwrap();
    }
    write_sample(&node).await;
    for shard in SHARDS {
        node.shards().serving(shard).unwrap().settled().await.unwrap();
    }
    node.shutdown().await.unwrap();

    for segment in fs::read_dir(at("old/log")).unwrap().map(|entry| entry.unwrap().path()) {
        let mut bytes = fs::read(&segment).unwrap();
        // The rest is zeros.
        bytes.truncate(1024 * 1024);
        while let Some(place) = bytes.windows(LOST.len()).position(|bytes| bytes == LOST) {
            bytes[place] ^= 1;
        }
        fs::write(segment, bytes).unwrap();
    }

    let dump = Archive::dump(at("old"), at("dump")).await.unwrap();
    assert!(dump.damage.iter().any(|it| it.contains("cannot be read")), "{:?}", dump.damage);
    assert_eq!(dump.damaged_shards, SHARDS);

    let with_backup = Recovery::plan(vec![dump.clone(), backup]).unwrap();
    assert_eq!(
        (with_backup.damaged_shards(), with_backup.outdated_shards()),
        (vec![], SHARDS.into())
    );
    let alone = Recovery::plan(vec![dump]).unwrap();
    assert_eq!((alone.damaged_shards(), alone.outdated_shards()), (SHARDS.into(), vec![]));
    alone.run(&config(at("recovered"))).await.unwrap();
    assert_has_sample(config(at("recovered"))).await;
}

#[tokio::test]
async fn a_shard_is_salvaged_without_the_records_that_describe_its_replica() {
    let scratch = TempDir::new().unwrap();
    let at = |name| scratch.path().join(name);
    let node = start(config(at("old"))).await;
    let backup = node.backup().await.unwrap().save(at("backup")).await.unwrap();
    write_sample(&node).await;
    for shard in SHARDS {
        node.shards().serving(shard).unwrap().settled().await.unwrap();
    }
    node.shutdown().await.unwrap();

    // They are few, and so share a block.
    let store = storage::open(&Real::new(), &at("old")).unwrap();
    let mut batch = Batch::default();
    for (key, _) in store.view().scan(Space::Meta, &[], &[u8::MAX], usize::MAX).unwrap() {
        batch.delete(Space::Meta, key);
    }
    store.write(batch).await.unwrap();
    store.close().await;

    let dump = Archive::dump(at("old"), at("dump")).await.unwrap();
    assert_eq!(dump.damaged_shards, SHARDS);
    assert_eq!(Recovery::plan(vec![dump.clone(), backup]).unwrap().outdated_shards(), SHARDS);
    Recovery::plan(vec![dump]).unwrap().run(&config(at("recovered"))).await.unwrap();
    assert_has_sample(config(at("recovered"))).await;
}
