//! The real store on a simulated disk, crashed at every write and sync of its appends, checkpoints,
//! recyclings and starts.

use std::{collections::BTreeMap, panic::Location, sync::Arc};

use bytes::Bytes;

use super::{entries, get, put, synced};
use crate::{
    ids::ShardId,
    sim::{SimDisk, SimEnv},
    storage::{Batch, Space, Store},
};

/// Each batch has an entry of this shard, applies it and releases it.
const BUSY: ShardId = ShardId(0);

/// Its entries are never released, so they move to the tables. Some are replaced or cleared there.
const KEPT: ShardId = ShardId(1);

/// Enough for several checkpoints, and for recycled segments to be written again.
const BATCHES: usize = 100;

/// What a writer has been told, and what it has written since.
#[derive(Default)]
struct History {
    /// Each batch's payload. They differ after a crash, so that none can come back unseen.
    payloads: Vec<Bytes>,
    acknowledged: usize,
}

/// What batch `n` does to the kept log: it puts this entry, or else clears it.
fn kept_index(n: usize, last: u64) -> Option<u64> {
    match n % 90 {
        89 => None,
        70 => Some(last / 4 + 1),
        _ => Some(last + 1),
    }
}

impl History {
    fn kept_log(&self) -> BTreeMap<u64, Bytes> {
        let mut log = BTreeMap::new();
        for (n, payload) in self.payloads.iter().enumerate() {
            let index = kept_index(n, log.len() as u64);
            log.split_off(&index.unwrap_or(0));
            log.extend(index.map(|index| (index, payload.slice(..16))));
        }
        log
    }

    /// Writes until the store fails, or has `batches`.
    async fn write(&mut self, store: &dyn Store, batches: usize, random: &mut fastrand::Rng) {
        while self.payloads.len() < batches {
            let n = self.payloads.len();
            // Now and then one that is larger than a segment.
            let bytes = if n % 41 == 40 { 40_000 } else { random.usize(16..9000) };
            let payload = Bytes::from(random.u64(..).to_be_bytes().repeat(bytes / 8));
            let mut batch = put("applied", n.to_string()).unlogged();
            batch.put(Space::State, "written", n.to_string().into());
            batch.put_entry(BUSY, n as u64 + 1, &[&payload]);
            batch.release_entries(BUSY, n as u64 + 1);
            match kept_index(n, self.kept_log().len() as u64) {
                Some(index) => batch.put_entry(KEPT, index, &[&payload[..16]]),
                None => batch.clear_entries(KEPT),
            }
            self.payloads.push(payload);
            let syncs = random.u8(..3) > 0 && n + 1 < batches;
            match store.write(if syncs { synced(batch) } else { batch }).await {
                Ok(()) if syncs => self.acknowledged = n + 1,
                Ok(()) => {}
                Err(_) => return,
            }
        }
    }

    /// The store must have a prefix of the batches, with all that were acknowledged. What it has
    /// is then a fact.
    fn check(&mut self, store: &dyn Store) -> Result<(), String> {
        let count = |key| {
            get(store, key).map_or(0, |n| 1 + str::from_utf8(&n).unwrap().parse::<usize>().unwrap())
        };
        let (written, applied) = (count("written"), count("applied"));
        if !(self.acknowledged..=self.payloads.len()).contains(&written) || applied > written {
            return Err(format!(
                "{written} written, {applied} applied, {} acknowledged",
                self.acknowledged
            ));
        }
        self.payloads.truncate(written);
        self.acknowledged = written;
        let busy = entries(store, BUSY);
        let expected = (1..).zip(self.payloads.iter().cloned());
        if busy.len() < written - applied || !expected.skip(written - busy.len()).eq(busy) {
            return Err(format!("the entries after {applied} are not as they were written"));
        }
        let is_whole = entries(store, KEPT).into_iter().eq(self.kept_log());
        if is_whole { Ok(()) } else { Err("the kept entries are not as they were written".into()) }
    }
}

struct Trial {
    disk: SimDisk,
    env: SimEnv,
    random: fastrand::Rng,
    history: History,
}

impl Trial {
    /// `None` if the process was killed meanwhile.
    fn open(&mut self, steps: Option<u64>) -> Result<Option<Arc<dyn Store>>, String> {
        self.disk.script(|script| script.steps_left = steps);
        match self.disk.try_open(&self.env) {
            Ok(store) => self.history.check(&*store).map(|()| Some(store)),
            Err(crate::storage::Cause::Closed) => Ok(None),
            Err(cause) => Err(cause.to_string()),
        }
    }

    /// Ends with the process killed at its step `steps`, or else closed. Says whether it was killed.
    async fn live(&mut self, steps: u64, batches: usize) -> Result<bool, String> {
        if let Some(store) = self.open(Some(steps))? {
            self.history.write(&*store, batches, &mut self.random).await;
            store.close().await;
            if !store.failure().is_set() {
                self.history.acknowledged = self.history.payloads.len();
            }
        }
        Ok(self.disk.script(|script| script.steps_left == Some(0)))
    }
}

/// Kills a store at `step`, and the next two early in their lives. The power fails after some.
/// Says whether the first was killed.
async fn crash_at(
    step: u64,
    vain_sync: Option<&'static Location<'static>>,
    disk: SimDisk,
) -> Result<bool, String> {
    disk.script(|script| script.vain_sync = vain_sync);
    // The first life is the same each time, so that each of its steps is met.
    let random = fastrand::Rng::with_seed(1);
    let mut trial = Trial { disk, env: SimEnv::new(step), random, history: History::default() };
    let was_killed = trial.live(step, BATCHES).await?;
    trial.random.seed(step);
    for _ in 0..2 {
        if trial.random.bool() {
            trial.disk.crash();
        }
        let (steps, batches) = (trial.random.u64(1..50), trial.history.payloads.len() + 6);
        trial.live(steps, batches).await?;
    }
    trial.disk.crash();
    trial.open(None)?.expect("nothing kills it").close().await;
    Ok(was_killed)
}

/// Returns the number of steps.
async fn crash_at_every_step(vain_sync: Option<&'static Location<'static>>) -> Result<u64, String> {
    let mut step = 1;
    while crash_at(step, vain_sync, SimDisk::default())
        .await
        .map_err(|it| format!("{step}: {it}"))?
    {
        step += 1;
    }
    Ok(step)
}

#[tokio::test(start_paused = true)]
async fn a_crash_at_any_write_or_sync_loses_nothing_that_was_acknowledged() {
    let steps = crash_at_every_step(None).await.unwrap();
    assert!(steps > 3 * BATCHES as u64, "{steps}");
}

#[tokio::test(start_paused = true)]
async fn the_checks_notice_each_sync_that_is_taken_out() {
    let disk = SimDisk::default();
    crash_at(u64::MAX, None, disk.clone()).await.unwrap();
    let mut unnoticed = Vec::new();
    let syncs = disk.script(|script| script.syncs.clone());
    for &sync in &syncs {
        if crash_at_every_step(Some(sync)).await.is_ok() {
            unnoticed.push(sync);
        }
    }
    // Only speed rests on that of a new spare's zeros.
    let files = Vec::from_iter(unnoticed.iter().map(|it| it.file()));
    assert!(matches!(files[..], [file] if file.ends_with("segments.rs")), "{unnoticed:#?}");
    assert_eq!(syncs.len(), 8, "{syncs:#?}");
}

#[tokio::test(start_paused = true)]
async fn the_log_stays_short_and_what_is_overwritten_or_deleted_soon_never_reaches_the_tables() {
    let disk = SimDisk::default();
    let store = disk.open(&SimEnv::new(1));
    let mut largest = (0, 0);
    for n in 1..=3000u64 {
        let mut batch = put("overwritten", n.to_string());
        batch.put(Space::State, n.to_be_bytes(), Bytes::new());
        batch.delete(Space::State, (n - 1).to_be_bytes());
        let mut batch: Batch = batch.unlogged();
        batch.put_entry(BUSY, n, &[&[0; 2000]]);
        batch.release_entries(BUSY, n);
        store.write(synced(batch)).await.unwrap();
        let (log_bytes, records) = disk.usage();
        largest = (largest.0.max(log_bytes), largest.1.max(records));
    }
    // Twelve segments. The tables have the stamp and two keys.
    assert!(largest.0 <= 12 * 32 * 1024 && largest.1 == 3, "{largest:?}");
}
