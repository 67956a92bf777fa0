//! Keeps a node from serving what its release cannot read.
//!
//! Before a node gossips which formats it reads, it adds them to a record on its disk. So that has
//! all that the roster may believe of the node, and with that all that can be in use. A release that
//! reads all of the record serves at once, with or without a control leader. Any other waits until
//! the roster has accepted this very run's release, and only then cuts the record down to its own.

use std::{convert::Infallible, sync::atomic::Ordering::Relaxed, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{Release, Versions};
use crate::{
    codec::cbor::Record,
    ids::ShardId,
    shard::{
        Error, Roster, Shards,
        layout::{self, ADVERTISED_FORMATS, Descriptor, ShardRecord},
        state::State,
    },
    storage::{Store, View},
};

/// About as often as the control shard's leader admits nodes.
const INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default, Serialize, Deserialize)]
struct AdvertisedFormats(Versions);

impl Record for AdvertisedFormats {}

fn advertised(view: &dyn View) -> Result<Versions, Error> {
    Ok(layout::read::<AdvertisedFormats>(view, ADVERTISED_FORMATS)?.unwrap_or_default().0)
}

async fn advertise(store: &dyn Store, before: &Versions, formats: Versions) -> Result<(), Error> {
    if formats != *before {
        layout::write_synced(store, ADVERTISED_FORMATS, &AdvertisedFormats(formats)).await?;
    }
    Ok(())
}

impl Release {
    fn check(&self, roster: &Roster) -> Result<(), Error> {
        let unreadable_of = self.support.unreadable_of(&roster.releases.in_use);
        unreadable_of.map_or(Ok(()), |what| Err(Error::TooOld(what)))
    }

    /// Call it before gossip starts. It fails if the store knows that this release is too old, and
    /// otherwise says whether the node may serve before the roster has accepted its release.
    pub(crate) async fn advertise_formats(&self, store: &dyn Store) -> Result<bool, Error> {
        if let Some(control) = Descriptor::read(&*store.view(), ShardId::CONTROL)?
            && let Some(roster) = Roster::read(&State::new(store.view(), control.slot))?
        {
            self.check(&roster)?;
        }
        let before = advertised(&*store.view())?;
        let mut formats = before.clone();
        for (format, version) in self.stored_reads() {
            format.at(version).raise(&mut formats);
        }
        advertise(store, &before, formats).await?;
        Ok(self.support.unreadable_of(&before).is_none())
    }

    fn stored_reads(&self) -> Versions {
        let mut reads = self.support.reads.clone();
        reads.retain(|format, _| !format.is_message());
        reads
    }
}

/// Lets the node serve once the roster has accepted its release, and ends it if that is too old.
///
/// It also declares the node fit to be given jobs. The record on disk is not enough for that, since
/// the cluster waits only for members' releases: not for a new node's, nor for that of one that was
/// removed while it was down.
pub(in crate::shard) async fn watch_acceptance(shards: &Shards) -> Result<Infallible, Error> {
    let releases = shards.releases();
    let me = shards.0.transport.identity();
    let mut rosters = releases.rosters();
    let mut checked = None;
    let mut turn = 0;
    let mut is_member = false;
    let mut is_accepted = false;
    let mut has_fetched = false;
    loop {
        let newest = rosters.borrow_and_update().clone();
        if let Some(roster) = newest.filter(|it| Some(it.version) != checked) {
            releases.own().check(&roster)?;
            checked = Some(roster.version);
            let member = roster.member_on(&me.name, me.store);
            let accepted_run = member.and_then(|it| it.release).map(|it| it.generation);
            let was_accepted =
                std::mem::replace(&mut is_accepted, accepted_run == Some(me.generation));
            is_member = member.is_some();
            if is_accepted && !was_accepted {
                shards.0.is_release_accepted.store(true, Relaxed);
                let view = shards.store().view();
                let before = shards.read(move || advertised(&*view)).await?;
                advertise(&**shards.store(), &before, releases.own().stored_reads()).await?;
            }
        }
        // The roster on its own disk may be from before its removal. A removed node gets no lease.
        let is_current = is_accepted || has_fetched || !shards.0.leases.is_empty();
        if is_member && is_current && shards.is_release_accepted() {
            releases.declare_fit();
        }
        // A node without a replica of the control shard hears of no change.
        let claim = shards.directory().claim(ShardId::CONTROL);
        if !is_accepted || claim.is_some_and(|it| it.replicas.iter().all(|it| it.node != me.name)) {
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
