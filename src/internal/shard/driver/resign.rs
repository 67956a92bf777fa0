//! The driver's last act when the store has failed.

use std::time::Duration;

use super::Driver;

/// Lets the last packets, and the answers that send callers on, leave before the links are closed.
const FLUSH_TIME: Duration = Duration::from_millis(100);

impl Driver {
    /// Passes on every lead, so that no shard has to wait until its lease has run out.
    pub(super) async fn resign(&mut self) {
        let now = self.context.env.now();
        for replica in self.replicas.values_mut().filter(|replica| replica.is_leader()) {
            replica.resign(now, &mut self.effects);
        }
        self.send_packets(now);
        tokio::time::sleep(FLUSH_TIME).await;
    }
}
