//! What a test can do to the disks of a simulated cluster.

use std::time::Duration;

use super::{Cluster, FolderCopy};

impl Cluster {
    /// Copies the node's data folder, as a snapshot of its disk would. The node may be running.
    pub fn copy_folder(&mut self, node: usize) -> FolderCopy {
        self.world.hosts[node].disk.copy()
    }

    /// Crashes the node, and puts `copy` in the place of its data folder.
    pub fn roll_back(&mut self, node: usize, copy: &FolderCopy) {
        self.crash(node);
        self.world.hosts[node].disk.roll_back(copy);
    }

    /// Makes a `share`, from 0 to 1, of the node's stored records unreadable. It finds that out
    /// when it reads one, or within 10 s by its background check. It then [fails](Self::failure),
    /// and is rebuilt from its peers after a [restart](Self::restart).
    pub fn damage_disk(&mut self, node: usize, share: f64) {
        self.world.hosts[node].disk.damage(share);
    }

    /// No write or sync of the node ends until [`Cluster::release_disk`], even after a restart.
    pub fn hang_disk(&mut self, node: usize) {
        self.world.hosts[node].disk.set_hung(true);
    }

    /// Ends a hang of the node's disk.
    pub fn release_disk(&mut self, node: usize) {
        self.world.hosts[node].disk.set_hung(false);
    }

    /// Sets the time that each read of the node's store takes. It starts at zero. A read by an
    /// actor holds up that actor's scheduler; any other holds up the whole node, Raft included.
    pub fn slow_reads(&mut self, node: usize, latency: Duration) {
        self.world.hosts[node].disk.set_read_latency(latency);
    }
}
