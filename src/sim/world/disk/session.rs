//! One open store's way to the simulated disk.

use std::{ops::Bound, sync::Arc};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use rpds::RedBlackTreeMapSync;

use super::{DiskState, SimDisk};
use crate::{
    ids::ClusterId,
    storage::{Cause, Change, Disk, File, Pairs, SegmentFile, SegmentNumber, Tables},
};

/// So small that a short simulation has many checkpoints, and recycles many segments.
const SEGMENT_BYTES: usize = 32 * 1024;

/// It reaches the disk only until the next crash or open.
#[derive(Clone)]
pub(super) struct Session {
    pub(super) disk: SimDisk,
    pub(super) number: u64,
}

impl Session {
    pub(super) fn read<T>(
        &self,
        act: impl FnOnce(&mut DiskState) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let mut disk = self.disk.0.lock();
        if disk.session == self.number { act(&mut disk) } else { Err(Cause::Closed) }
    }

    fn write<T>(&self, act: impl FnOnce(&mut DiskState) -> Result<T, Cause>) -> Result<T, Cause> {
        self.read(|disk| {
            #[cfg(test)]
            if let Some(steps) = &mut disk.script.steps_left {
                *steps = steps.saturating_sub(1);
                disk.refusal = disk.refusal.take().or((*steps == 0).then_some(Cause::Closed));
            }
            disk.refusal.clone().map_or_else(|| act(disk), Err)
        })
    }

    #[track_caller]
    fn sync(&self, act: impl FnOnce(&mut DiskState)) -> Result<(), Cause> {
        #[cfg(test)]
        let place = std::panic::Location::caller();
        self.write(|disk| {
            #[cfg(test)]
            {
                disk.script.syncs.insert(place);
                if disk.script.vain_sync == Some(place) {
                    return Ok(());
                }
            }
            act(disk);
            Ok(())
        })
    }

    fn file(&self, id: u64) -> SegmentFile {
        Box::new(SimFile { session: self.clone(), id })
    }
}

fn find(disk: &DiskState, number: SegmentNumber) -> Result<u64, Cause> {
    let id = disk.folder.segments.find(number);
    id.ok_or_else(|| Cause::Damaged(format!("segment {number} is missing")))
}

impl Disk for Session {
    fn segment_bytes(&self) -> usize {
        SEGMENT_BYTES
    }

    fn segments(&self) -> Result<Vec<SegmentNumber>, Cause> {
        self.read(|disk| Ok(disk.folder.segments.names()))
    }

    fn write_segment(&self, number: SegmentNumber, is_new: bool) -> Result<SegmentFile, Cause> {
        let id = self.write(|disk| match is_new {
            true => Ok(disk.folder.segments.create(number)),
            false => find(disk, number),
        });
        Ok(self.file(id?))
    }

    fn read_segment(&self, number: SegmentNumber) -> Result<SegmentFile, Cause> {
        Ok(self.file(self.read(|disk| find(disk, number))?))
    }

    fn rename_segment(&self, from: SegmentNumber, to: SegmentNumber) -> Result<(), Cause> {
        self.write(|disk| find(disk, from).map(|id| disk.folder.segments.rename(id, Some(to))))
    }

    fn remove_segment(&self, number: SegmentNumber) -> Result<(), Cause> {
        self.write(|disk| find(disk, number).map(|id| disk.folder.segments.rename(id, None)))
    }

    #[track_caller]
    fn sync_names(&self) -> Result<(), Cause> {
        self.sync(|disk| disk.folder.segments.sync_names())
    }

    fn raise_mark(&self, frame: u64) -> Result<(), Cause> {
        self.write(|disk| {
            disk.folder.mark = frame;
            Ok(())
        })
    }

    fn tables(&self) -> Arc<dyn Tables> {
        let tables = self.read(|disk| Ok(disk.folder.tables.clone()));
        Arc::new(SimTables(tables.ok()))
    }

    fn write_tables(
        &self,
        _sequence: u64,
        changes: &mut dyn Iterator<Item = Change<'_>>,
    ) -> Result<(), Cause> {
        self.write(|disk| {
            let tables = &mut disk.folder.tables;
            for (key, value) in changes {
                match value {
                    Some(it) => tables.insert_mut(Bytes::copy_from_slice(key), it.to_vec().into()),
                    None => drop(tables.remove_mut(key)),
                }
            }
            Ok(())
        })
    }

    fn delay(&self, syncs: bool) -> Option<BoxFuture<'static, Result<(), Cause>>> {
        let session = self.clone();
        let delay = async move {
            let look = || {
                session.read(|disk| match disk.refusal.clone() {
                    Some(cause) => Err(cause),
                    None => Ok((disk.end_wait.clone(), disk.sync_latency, disk.is_hung)),
                })
            };
            let (end_wait, latency, _) = look()?;
            if syncs && !latency.is_zero() {
                let _ = tokio::time::timeout(latency, end_wait.notified()).await;
            }
            while let (end_wait, _, true) = look()? {
                end_wait.notified().await;
            }
            Ok(())
        };
        Some(delay.boxed())
    }

    fn spawn(&self, _name: &str, task: BoxFuture<'static, ()>) -> Result<(), Cause> {
        tokio::spawn(task);
        Ok(())
    }

    fn remember_cluster(&self, cluster: ClusterId) {
        let _ = self.read(|disk| Ok(disk.folder.cluster.replace(cluster)));
    }

    fn remembered_cluster(&self) -> Option<ClusterId> {
        self.read(|disk| Ok(disk.folder.cluster)).ok()?
    }

    fn close(&self) {
        let _ = self.read(|disk| Ok(disk.refusal.replace(Cause::Closed)));
    }
}

struct SimFile {
    session: Session,
    id: u64,
}

impl File for SimFile {
    fn bytes(&self) -> Result<usize, Cause> {
        self.session.read(|disk| Ok(disk.folder.segments.bytes(self.id).len()))
    }

    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<(), Cause> {
        self.session.read(|disk| {
            let bytes = disk.folder.segments.bytes(self.id).get(offset..offset + into.len());
            into.copy_from_slice(bytes.ok_or(Cause::Damaged("a segment is cut short".into()))?);
            Ok(())
        })
    }

    fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<(), Cause> {
        self.session.write(|disk| {
            disk.folder.segments.write(self.id, offset, bytes);
            Ok(())
        })
    }

    #[track_caller]
    fn sync(&self) -> Result<(), Cause> {
        self.session.sync(|disk| disk.folder.segments.sync(self.id))
    }
}

/// `None` after the session.
struct SimTables(Option<RedBlackTreeMapSync<Bytes, Bytes>>);

impl Tables for SimTables {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Cause> {
        Ok(self.0.as_ref().ok_or(Cause::Closed)?.get(key).cloned())
    }

    fn range(&self, from: &[u8], to: &[u8]) -> Pairs<'_> {
        let Some(tables) = &self.0 else { return Box::new([Err(Cause::Closed)].into_iter()) };
        let [from, to] = [from, to].map(Bytes::copy_from_slice);
        let pairs = tables.range((Bound::Included(from), Bound::Excluded(to)));
        Box::new(pairs.map(|(key, value)| Ok((key.clone(), value.clone()))))
    }
}
