//! The history in a node's store: one record a day, under `load/` and the day since 1970, in the
//! space `Meta`.
//!
//! It is local to the node: no shard holds it, and no backup. Writes are not synced,
//! so a loss of power costs the last samples. A record that cannot be read is left as it is.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    History,
    history::{DAY, DAYS_MAX, HOUR, Sample},
    measure::{self, MEASURES_MAX},
};
use crate::{
    codec::cbor::Record,
    collections::VecMap,
    storage::{Batch, Error, Space, Store},
};

const PREFIX: &[u8] = b"load/";

/// About a millisecond's work for the node's thread.
const PAGE_BYTES: usize = 16 * 1024;

#[derive(Clone)]
pub(crate) struct LoadJournal(pub(crate) Arc<dyn Store>);

/// Days, each with its record.
pub(super) type JournalPage = Vec<(u32, Bytes)>;

/// By measure and hour: the mean, and the number of its samples.
#[derive(Default, Serialize, Deserialize)]
struct DayRecord(BTreeMap<String, [(f32, u16); 24]>);

impl Record for DayRecord {}

impl DayRecord {
    fn hours(&mut self, measure: &str) -> Option<&mut [(f32, u16); 24]> {
        let has_room = self.0.len() < MEASURES_MAX || self.0.contains_key(measure);
        has_room.then(|| self.0.entry(measure.to_owned()).or_default())
    }
}

impl LoadJournal {
    /// Adds one sample of each measure to the hour of `time`, in seconds since 1970.
    pub(crate) async fn add(&self, time: i64, values: &BTreeMap<String, f64>) -> Result<(), Error> {
        let Ok(day) = u32::try_from(time / DAY) else { return Ok(()) };
        let hour = (time.rem_euclid(DAY) / HOUR) as usize;
        // Pools come last, so that they are what is left out of a full record.
        let of = |is_pool| values.iter().filter(move |(name, _)| measure::is_pool(name) == is_pool);
        self.change(day, |record| {
            for (measure, &value) in of(false).chain(of(true)) {
                if let Some((mean, count)) = record.hours(measure).map(|it| &mut it[hour]) {
                    *count = count.saturating_add(1);
                    *mean += (value as f32 - *mean) / f32::from(*count);
                }
            }
        })
        .await
    }

    /// Takes over each hour of which another node's `page` has more samples.
    pub(super) async fn merge(&self, page: &JournalPage) -> Result<(), Error> {
        for (day, theirs) in page {
            let Ok(DayRecord(theirs)) = DayRecord::from_record(theirs) else { continue };
            let take = |record: &mut DayRecord| {
                for (measure, hours) in theirs {
                    let pairs = record.hours(&measure).into_iter().flatten().zip(hours);
                    for (ours, theirs) in pairs.filter(|((_, ours), (_, theirs))| theirs > ours) {
                        *ours = theirs;
                    }
                }
            };
            self.change(*day, take).await?;
        }
        Ok(())
    }

    /// The first days from `from` on; none after the last.
    pub(super) fn page(&self, from: u32) -> Result<JournalPage, Error> {
        self.scan(from, PAGE_BYTES)
    }

    pub(super) fn first_day(&self) -> Option<u32> {
        self.scan(0, 0).ok()?.first().map(|(day, _)| *day)
    }

    /// Keeps the last days by their number, not by their age, so that a wall clock that is far
    /// ahead for a while erases nothing.
    pub(super) async fn trim(&self) -> Result<(), Error> {
        let mut batch = Batch::default();
        for (day, _) in self.scan(0, usize::MAX)?.iter().rev().skip(DAYS_MAX) {
            batch.delete(Space::Meta, key(*day));
        }
        if batch.is_empty() { Ok(()) } else { self.0.write(batch).await }
    }

    /// Up to the hour of `now`. It decodes every record, so it is not for the node's thread.
    pub(super) fn history(&self, now: i64) -> Result<History, Error> {
        let mut sources = VecMap::<String, Vec<Sample>>::new();
        let mut unread = Vec::new();
        for (day, record) in self.scan(0, usize::MAX)?.into_iter().rev() {
            let DayRecord(record) = DayRecord::from_record(&record).unwrap_or_else(|cause| {
                unread.push(cause);
                DayRecord::default()
            });
            for (measure, hours) in record {
                let times = (0..).map(|hour| i64::from(day) * DAY + hour * HOUR);
                let known = times.zip(hours).filter(|&(time, (_, count))| count > 0 && time <= now);
                if sources.len() < MEASURES_MAX || sources.contains_key(&measure) {
                    let samples = known.map(|(time, (mean, _))| (time, f64::from(mean)));
                    sources.entry(measure).or_default().extend(samples);
                }
            }
        }
        let note = |cause| format!("{} of the recorded days cannot be read: {cause}", unread.len());
        let notes = unread.first().map(note).into_iter().collect();
        Ok(History::new(HOUR, &sources.into_iter().collect::<Vec<_>>(), notes))
    }

    async fn change(&self, day: u32, change: impl FnOnce(&mut DayRecord)) -> Result<(), Error> {
        let before = self.0.view().get(Space::Meta, &key(day))?;
        let Ok(mut record) =
            before.as_deref().map_or(Ok(DayRecord::default()), DayRecord::from_record)
        else {
            return Ok(());
        };
        change(&mut record);
        let after = record.to_record();
        if before.as_ref() == Some(&after) {
            return Ok(());
        }
        let mut batch = Batch::default();
        batch.put(Space::Meta, key(day), after);
        self.0.write(batch).await
    }

    fn scan(&self, from: u32, bytes_max: usize) -> Result<JournalPage, Error> {
        let pairs = self.0.view().scan(Space::Meta, &key(from), &key(u32::MAX), bytes_max)?;
        let day = |key: &[u8]| Some(u32::from_be_bytes(key[PREFIX.len()..].try_into().ok()?));
        Ok(pairs.into_iter().filter_map(|(key, record)| Some((day(&key)?, record))).collect())
    }
}

fn key(day: u32) -> Vec<u8> {
    [PREFIX, &day.to_be_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::{SimDisk, SimEnv};

    const NOON: i64 = 20_000 * DAY + 12 * HOUR;

    fn journal() -> LoadJournal {
        LoadJournal(SimDisk::default().open(&SimEnv::new(7)))
    }

    async fn add(journal: &LoadJournal, time: i64, load: f64) {
        journal.add(time, &[("load".into(), load)].into()).await.unwrap();
    }

    fn load(journal: &LoadJournal, now: i64) -> String {
        format!("{:?}", journal.history(now).unwrap().series["load"])
    }

    #[tokio::test(start_paused = true)]
    async fn an_hour_is_the_mean_of_its_samples_or_of_a_peers_if_those_are_more() {
        let ours = journal();
        let theirs = journal();
        for (minute, value) in [(0, 1.0), (59, 2.0), (120, 7.0)] {
            add(&ours, NOON + minute * 60, value).await;
        }
        assert_eq!(load(&ours, NOON + DAY), "[1.5, NaN, 7.0]");
        for (minute, value) in [(0, 1.0), (60, 4.0), (120, 7.0), (121, 9.0)] {
            add(&theirs, NOON + minute * 60, value).await;
        }
        ours.merge(&theirs.page(0).unwrap()).await.unwrap();
        assert_eq!(load(&ours, NOON + DAY), "[1.5, 4.0, 8.0]");
    }

    #[tokio::test(start_paused = true)]
    async fn the_days_and_the_measures_are_bounded_and_a_wrong_clock_erases_nothing() {
        let journal = journal();
        let pools = (0..100).map(|it| (format!("pool:{it}"), 1.0));
        journal.add(NOON, &pools.chain([("load".into(), 5.0)]).collect()).await.unwrap();
        add(&journal, NOON + 9000 * DAY, 1.0).await;
        add(&journal, 0, 1.0).await;
        journal.trim().await.unwrap();
        assert_eq!(journal.history(NOON).unwrap().series.len(), MEASURES_MAX);
        assert_eq!(load(&journal, NOON), "[5.0]");

        for day in 1..=DAYS_MAX as i64 {
            add(&journal, NOON + day * DAY, 1.0).await;
        }
        journal.trim().await.unwrap();
        assert_eq!(journal.scan(0, usize::MAX).unwrap().len(), DAYS_MAX);
        assert_eq!(journal.first_day(), Some(20_002));
    }

    #[tokio::test(start_paused = true)]
    async fn a_record_of_a_later_release_is_named_and_left_as_it_is() {
        let journal = journal();
        let later = Bytes::from_static(&[2, 0]);
        let mut batch = Batch::default();
        batch.put(Space::Meta, key(20_000), later.clone());
        journal.0.write(batch).await.unwrap();
        add(&journal, NOON, 1.0).await;
        add(&journal, NOON + DAY, 3.0).await;
        assert_eq!(journal.page(0).unwrap()[0], (20_000, later));
        assert_eq!(load(&journal, NOON + DAY), "[3.0]");
        let notes = journal.history(NOON + DAY).unwrap().notes;
        assert!(notes[0].starts_with("1 of the recorded days") && notes[0].contains("version 2"));
    }
}
