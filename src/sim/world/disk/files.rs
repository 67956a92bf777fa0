//! Files in memory, of which a loss of power keeps only some of what was not synced.

use std::{collections::BTreeMap, sync::Arc};

use crate::storage::SegmentNumber;

/// Each is written whole or not at all, and in any order.
const SECTOR_BYTES: usize = 512;

#[derive(Clone, Default)]
pub(super) struct Files {
    /// By an id that stays through a renaming.
    files: BTreeMap<u64, StoredFile>,
    made: u64,
}

#[derive(Clone, Default)]
struct StoredFile {
    name: Option<SegmentNumber>,
    durable_name: Option<SegmentNumber>,
    /// Shared with copies of the folder until it is written.
    bytes: Arc<Vec<u8>>,
    /// What the disk still has in place of each sector that was written since the last sync.
    stale_sectors: BTreeMap<usize, Vec<u8>>,
}

impl Files {
    pub(super) fn names(&self) -> Vec<SegmentNumber> {
        let mut names = Vec::from_iter(self.files.values().filter_map(|file| file.name));
        crate::collections::sort_by_key(&mut names, |name| *name);
        names
    }

    pub(super) fn find(&self, name: SegmentNumber) -> Option<u64> {
        self.files.iter().find(|(_, file)| file.name == Some(name)).map(|(id, _)| *id)
    }

    pub(super) fn create(&mut self, name: SegmentNumber) -> u64 {
        assert!(self.find(name).is_none(), "segment {name} would be made twice");
        self.made += 1;
        self.files.insert(self.made, StoredFile { name: Some(name), ..StoredFile::default() });
        self.made
    }

    /// With no name, the file is deleted.
    pub(super) fn rename(&mut self, id: u64, name: Option<SegmentNumber>) {
        self.files.get_mut(&id).expect("it has just been found").name = name;
    }

    pub(super) fn sync_names(&mut self) {
        self.files.retain(|_, file| {
            file.durable_name = file.name;
            file.name.is_some()
        });
    }

    /// Nothing, once the file is gone.
    pub(super) fn bytes(&self, id: u64) -> &[u8] {
        self.files.get(&id).map_or(&[], |file| &file.bytes)
    }

    pub(super) fn write(&mut self, id: u64, offset: usize, written: &[u8]) {
        let file = self.files.get_mut(&id).expect("no file is written after its deletion");
        let bytes = Arc::make_mut(&mut file.bytes);
        let end = offset + written.len();
        bytes.resize(bytes.len().max(end), 0);
        for start in (offset / SECTOR_BYTES * SECTOR_BYTES..end).step_by(SECTOR_BYTES) {
            let sector = &bytes[start..bytes.len().min(start + SECTOR_BYTES)];
            file.stale_sectors.entry(start).or_insert_with(|| sector.to_vec());
        }
        bytes[offset..end].copy_from_slice(written);
    }

    pub(super) fn sync(&mut self, id: u64) {
        self.files.get_mut(&id).into_iter().for_each(|file| file.stale_sectors.clear());
    }

    /// Of the names and sectors that were not synced, only those stay for which `keeps` says so.
    pub(super) fn lose_power(&mut self, keeps: &mut dyn FnMut() -> bool) {
        for file in self.files.values_mut() {
            if file.name != file.durable_name && !keeps() {
                file.name = file.durable_name;
            }
            for (start, mut stale) in std::mem::take(&mut file.stale_sectors) {
                if !keeps() {
                    let bytes = Arc::make_mut(&mut file.bytes);
                    stale.resize(SECTOR_BYTES.min(bytes.len() - start), 0);
                    bytes[start..start + stale.len()].copy_from_slice(&stale);
                }
            }
        }
        self.sync_names();
    }
}
