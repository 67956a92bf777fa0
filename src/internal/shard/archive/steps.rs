//! A leader's part in a backup: it holds its shards' messages, pins a view, and reads from it.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::{MappedMutexGuard, MutexGuard};
use serde::{Deserialize, Serialize};

use super::{
    format::{ShardHead, is_archived},
    holds::LocalCut,
};
use crate::{
    ids::ShardId,
    shard::{
        Error, Lease, Shards,
        layout::{Descriptor, Progress, ShardRecord},
        state::{Pairs, read_part},
    },
    storage::View,
    transport::{Lane, PeerRequest},
};

/// A cut takes three round trips and a commit. Messages between shards wait this long at most.
pub(super) const HOLD_LEASES: u32 = 4;

/// A view keeps old values on disk, so it is dropped when its reader has been silent this long.
pub(super) const VIEW_LIFE: Duration = Duration::from_secs(60);

const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub(super) struct BackupRequest {
    pub(super) cut: u64,
    pub(super) step: BackupStep,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum BackupStep {
    /// Stops these shards' messages to other shards.
    Hold(Vec<ShardId>),
    /// Takes a view with all that the held shards have committed.
    Pin,
    /// Ends the hold. Fails unless every shard was held throughout, under one lease.
    Release,
    /// Keeps the view for another [`VIEW_LIFE`].
    Renew,
    /// A part of the shard, from this key on.
    Read(ShardId, Bytes),
    Forget,
}

#[derive(Serialize, Deserialize)]
pub(super) enum BackupReply {
    Done,
    /// The pairs, and the key at which to go on.
    Part(ShardHead, Pairs, Option<Bytes>),
}

impl PeerRequest for BackupRequest {
    const NAME: &'static str = "shard.backup";
    const LANE: Lane = Lane::Bulk;
    type Reply = Result<BackupReply, String>;
}

const GONE: &str = "its part of the backup has expired, or it has restarted";

impl Shards {
    pub(super) async fn answer_backup(self, request: BackupRequest) -> Result<BackupReply, String> {
        let BackupRequest { cut: id, step } = request;
        let cuts = &self.0.cuts;
        match step {
            BackupStep::Hold(wanted) => {
                let lease = |it| self.serving(it).ok_or(format!("it does not lead shard {it}"));
                let held = wanted.into_iter().map(lease).collect::<Result<_, _>>()?;
                let span = self.roster().ok_or("it is no member")?.lease * HOLD_LEASES;
                cuts.hold(id, held, self.env().now() + span)?;
            }
            BackupStep::Pin => {
                let settled = try_join_all(self.cut(id)?.held.iter().map(Lease::settled));
                settled.await.map_err(|_| "it lost a lead")?;
                self.cut(id)?.view = Some(self.store().view());
            }
            BackupStep::Release => {
                let mut cut = self.cut(id)?;
                cut.until = self.env().now() + VIEW_LIFE;
                let held = std::mem::take(&mut cut.held);
                drop(cut);
                // A lease never comes back, so one that is held now has been all along.
                let is_unbroken = held.iter().all(Lease::is_held);
                cuts.lift(&held);
                if !is_unbroken {
                    return Err("it lost a lead".into());
                }
            }
            BackupStep::Renew => self.cut(id)?.until = self.env().now() + VIEW_LIFE,
            BackupStep::Read(shard, from) => {
                let view = self.cut(id)?.view.clone().ok_or(GONE)?;
                let part = self.read(move || read(&*view, shard, &from)).await;
                return part.map_err(|error| error.to_string())?.ok_or(GONE.into());
            }
            BackupStep::Forget => {
                let cut = cuts.0.lock().remove(&id);
                if let Some(cut) = cut {
                    cuts.lift(&cut.held);
                }
            }
        }
        Ok(BackupReply::Done)
    }

    /// Locks this node's part of a cut, unless that has expired.
    fn cut(&self, id: u64) -> Result<MappedMutexGuard<'_, LocalCut>, &'static str> {
        let cut = MutexGuard::try_map(self.0.cuts.0.lock(), |cuts| cuts.get_mut(&id));
        cut.ok().filter(|cut| self.env().now() < cut.until).ok_or(GONE)
    }
}

fn read(view: &dyn View, shard: ShardId, from: &[u8]) -> Result<Option<BackupReply>, Error> {
    let replica = Descriptor::read(view, shard)?.zip(Progress::read(view, shard)?);
    let Some((descriptor, progress)) = replica else { return Ok(None) };
    let (mut pairs, next) = read_part(view, descriptor.slot, from)?;
    pairs.retain(|(key, _)| is_archived(key));
    let head =
        ShardHead { shard, position: progress.applied, term: progress.term, is_damaged: false };
    Ok(Some(BackupReply::Part(head, pairs, next)))
}

/// Answers other nodes' backups, and drops what they have abandoned.
pub(in crate::shard) async fn run(shards: &Shards) -> Infallible {
    shards.serve(Shards::answer_backup);
    loop {
        tokio::time::sleep(EXPIRY_INTERVAL).await;
        let now = shards.env().now();
        shards.0.cuts.0.lock().retain(|_, cut| now < cut.until);
    }
}
