//! Keeps a node from serving what its release cannot read.
//!
//! Before a node gossips what it reads, it adds that to its *pledge* on disk. So the pledge has all
//! that the roster may believe of the node, and with that all that can be in use. A release that
//! reads its whole pledge serves at once, with or without a control leader. Any other waits until
//! the roster names this very run, and only then lowers the pledge.

use std::{convert::Infallible, sync::atomic::Ordering::Relaxed, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{Release, Versions};
use crate::{
    codec::cbor::Record,
    ids::ShardId,
    shard::{
        Error, Roster, Shards,
        layout::{self, Descriptor, PLEDGE, ShardRecord},
        state::State,
    },
    storage::Store,
};

/// About as often as the control shard's leader admits nodes.
const INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Pledge(Versions);

impl Record for Pledge {}

impl Pledge {
    fn read(store: &dyn Store) -> Result<Self, Error> {
        Ok(layout::read(&*store.view(), PLEDGE)?.unwrap_or_default())
    }

    async fn write(self, store: &dyn Store) -> Result<(), Error> {
        if self != Self::read(store)? {
            layout::write_synced(store, PLEDGE, &self).await?;
        }
        Ok(())
    }
}

impl Release {
    fn check(&self, roster: &Roster) -> Result<(), Error> {
        let shortfall = self.repertoire.shortfall(&roster.releases.in_use);
        shortfall.map_or(Ok(()), |what| Err(Error::TooOld(what)))
    }

    /// Call it before gossip starts. It fails if the store knows that this release is too old, and
    /// otherwise says whether the node may serve before it is enrolled.
    pub(crate) async fn pledge(&self, store: &dyn Store) -> Result<bool, Error> {
        if let Some(control) = Descriptor::read(&*store.view(), ShardId::CONTROL)?
            && let Some(roster) = Roster::read(&State::new(store.view(), control.slot))?
        {
            self.check(&roster)?;
        }
        let Pledge(mut pledged) = Pledge::read(store)?;
        let is_kept = self.repertoire.shortfall(&pledged).is_none();
        for (format, version) in self.stored_reads() {
            format.at(version).raise(&mut pledged);
        }
        Pledge(pledged).write(store).await?;
        Ok(is_kept)
    }

    fn stored_reads(&self) -> Versions {
        let mut reads = self.repertoire.reads.clone();
        reads.retain(|format, _| !format.is_message());
        reads
    }
}

/// Clears the node to serve once it is enrolled, and ends it if it turns out to be too old.
///
/// It also declares the node fit for jobs. The pledge is not enough for that, since it binds the
/// cluster only to a member: not to a new node, nor to one that was removed while it was down.
pub(in crate::shard) async fn watch_enrolment(shards: &Shards) -> Result<Infallible, Error> {
    let releases = shards.releases();
    let me = shards.0.transport.identity();
    let mut rosters = releases.rosters();
    let mut checked = None;
    let mut turn = 0;
    let mut is_member = false;
    let mut is_enrolled = false;
    let mut has_fetched = false;
    loop {
        let newest = rosters.borrow_and_update().clone();
        if let Some(roster) = newest.filter(|it| Some(it.version) != checked) {
            releases.own().check(&roster)?;
            checked = Some(roster.version);
            let member = roster.members.get(&me.name).filter(|it| it.store == me.store);
            let enrolled = member.and_then(|it| it.enrolment).map(|it| it.generation);
            (is_member, is_enrolled) = (member.is_some(), enrolled == Some(me.generation));
            if is_enrolled {
                shards.0.is_cleared.store(true, Relaxed);
                Pledge(releases.own().stored_reads()).write(&*shards.0.context.store).await?;
            }
        }
        // The roster on its own disk may be from before its removal. A removed node gets no lease.
        let is_current = is_enrolled || has_fetched || !shards.0.leases.is_empty();
        if is_member && is_current && shards.is_cleared() {
            releases.declare_fit();
        }
        // A node without a replica of the control shard hears of no change.
        let claim = shards.directory().claim(ShardId::CONTROL);
        if !is_enrolled || claim.is_some_and(|it| it.replicas.iter().all(|it| it.node != me.name)) {
            turn += 1;
            has_fetched |= shards.fetch_roster(turn).await;
        }
        tokio::select! {
            biased;
            Ok(()) = rosters.changed() => {}
            () = sleep(INTERVAL) => {}
        }
    }
}
