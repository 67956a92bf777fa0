//! A leader's part in a backup: it holds its shards' messages, pins a view, and reads from it.
//!
//! Holds and views expire, so a backup that is abandoned costs only a moment and some disk space.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Pairs, format::ShardHead};
use crate::{
    env::Moment,
    ids::ShardId,
    shard::{
        Lease, Shards,
        layout::{Descriptor, Progress, ShardRecord},
    },
    storage::View,
    transport::{Lane, Request},
};

/// A cut takes three round trips and a commit. Messages between shards wait this long at most.
pub(super) const HOLD_LEASES: u32 = 4;

/// A view keeps old values on disk, so it is dropped when its reader has been silent this long.
pub(super) const VIEW_LIFE: Duration = Duration::from_secs(60);

/// Backups that one node serves at once, abandoned attempts included.
const CUTS_MAX: usize = 8;

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub(super) cut: u64,
    pub(super) step: Step,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Step {
    Hold(Vec<ShardId>),
    Pin,
    /// Fails unless every shard was held throughout, under one lease.
    Release,
    Renew,
    Read(ShardId, Bytes),
    Forget,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    Done,
    /// The pairs, and the key at which to go on.
    Part(ShardHead, Pairs, Option<Bytes>),
}

impl Request for Order {
    const NAME: &'static str = "shard.backup";
    const LANE: Lane = Lane::Bulk;
    type Reply = Result<Answer, String>;
}

#[derive(Default)]
pub(in crate::shard) struct Cuts(Mutex<BTreeMap<u64, Cut>>);

struct Cut {
    /// Empty once they are released.
    held: Vec<Lease>,
    /// The end of the hold, and after that of the view.
    until: Moment,
    view: Option<Arc<dyn View>>,
}

const GONE: &str = "its part of the backup has expired, or it has restarted";

impl Cuts {
    pub(super) async fn obey(&self, shards: &Shards, order: Order) -> Result<Answer, String> {
        let Order { cut: id, step } = order;
        let context = &shards.0.context;
        let with = |act: &mut dyn FnMut(&mut Cut, Moment)| {
            let mut cuts = self.0.lock();
            let now = context.env.now();
            cuts.get_mut(&id).filter(|cut| now < cut.until).map(|cut| act(cut, now)).ok_or(GONE)
        };
        match step {
            Step::Hold(wanted) => self.hold(shards, id, wanted)?,
            Step::Pin => {
                let mut settled = Vec::new();
                with(&mut |cut, _| settled.extend(cut.held.iter().map(Lease::settled)))?;
                try_join_all(settled).await.map_err(|_| "it lost a lead")?;
                with(&mut |cut, _| cut.view = Some(context.store.view()))?;
            }
            Step::Release => {
                let mut held = Vec::new();
                with(&mut |cut, now| {
                    (held, cut.until) = (std::mem::take(&mut cut.held), now + VIEW_LIFE);
                })?;
                // A lease never comes back, so one that is held now has been all along.
                let is_unbroken = held.iter().all(Lease::is_held);
                self.lift(&held);
                if !is_unbroken {
                    return Err("it lost a lead".into());
                }
            }
            Step::Renew => with(&mut |cut, now| cut.until = now + VIEW_LIFE)?,
            Step::Read(shard, from) => {
                let mut view = None;
                with(&mut |cut, _| view.clone_from(&cut.view))?;
                let part = read(&*view.ok_or(GONE)?, shard, &from);
                return part.map_err(|error| error.to_string())?.ok_or(GONE.into());
            }
            Step::Forget => {
                let cut = self.0.lock().remove(&id);
                cut.inspect(|cut| self.lift(&cut.held));
            }
        }
        Ok(Answer::Done)
    }

    fn hold(&self, shards: &Shards, id: u64, wanted: Vec<ShardId>) -> Result<(), String> {
        let lease = |shard| shards.serving(shard).ok_or(format!("it does not lead shard {shard}"));
        let held = wanted.into_iter().map(lease).collect::<Result<Vec<_>, _>>()?;
        let span = shards.roster().ok_or("it is no member")?.lease * HOLD_LEASES;
        let mut cuts = self.0.lock();
        if cuts.len() >= CUTS_MAX {
            return Err(format!("it serves {CUTS_MAX} backups already"));
        }
        let until = shards.0.context.env.now() + span;
        held.iter().for_each(|lease| lease.hold(until));
        cuts.insert(id, Cut { held, until, view: None });
        Ok(())
    }

    /// Ends the hold on `leases`, as far as no other backup needs it.
    fn lift(&self, leases: &[Lease]) {
        let cuts = self.0.lock();
        for lease in leases {
            let holds = |cut: &&Cut| cut.held.iter().any(|held| held.shard() == lease.shard());
            let until = cuts.values().filter(holds).map(|cut| cut.until).max();
            lease.hold(until.unwrap_or_default());
        }
    }
}

fn read(
    view: &dyn View,
    shard: ShardId,
    from: &[u8],
) -> Result<Option<Answer>, crate::shard::Error> {
    let replica = Descriptor::read(view, shard)?.zip(Progress::read(view, shard)?);
    let Some((descriptor, progress)) = replica else { return Ok(None) };
    let (pairs, next) = super::part(view, descriptor.slot, from)?;
    let head =
        ShardHead { shard, position: progress.applied, term: progress.term, is_damaged: false };
    Ok(Some(Answer::Part(head, pairs, next)))
}

/// Answers other nodes' backups, and drops what they have abandoned.
pub(in crate::shard) async fn run(shards: &Shards) -> Infallible {
    let answering = shards.clone();
    shards.0.transport.handle::<Order, _>(move |_, order| {
        let shards = answering.clone();
        async move { shards.0.cuts.obey(&shards, order).await }
    });
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let now = shards.0.context.env.now();
        shards.0.cuts.0.lock().retain(|_, cut| now < cut.until);
    }
}
