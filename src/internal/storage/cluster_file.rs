//! The id of the cluster that a folder belongs to, kept beside the store so that it outlasts damage.
//!
//! It only spares a damaged node the need for a seed, and every start puts it right. So it is not
//! synced, and a file that cannot be read or written stops nothing.

use std::{fs, path::Path};

use crate::ids::ClusterId;

pub(super) const NAME: &str = "greenroom.cluster";

pub(super) fn read(file: &Path) -> Option<ClusterId> {
    super::raft_thread::assert_elsewhere();
    u64::from_str_radix(fs::read_to_string(file).ok()?.trim(), 16).ok().map(ClusterId)
}

pub(super) fn write(file: &Path, cluster: ClusterId) {
    if read(file) != Some(cluster)
        && let Err(cause) = fs::write(file, format!("{cluster}\n"))
    {
        tracing::warn!(?file, %cause, "cannot record the cluster's id");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        env::Real,
        storage::{folder::MARK, open},
    };

    #[tokio::test]
    async fn the_cluster_is_remembered_when_damaged_data_is_set_aside() {
        let folder = tempfile::tempdir().unwrap();
        let store = open(&Real::new(), folder.path()).unwrap();
        assert_eq!(store.remembered_cluster(), None);
        store.remember_cluster(ClusterId(0xabc));
        store.close().await;

        fs::write(folder.path().join(MARK), "damaged").unwrap();
        let store = open(&Real::new(), folder.path()).unwrap();
        assert!(store.replaces_lost_data());
        assert_eq!(store.remembered_cluster(), Some(ClusterId(0xabc)));
        store.close().await;
    }
}
