//! Durable entities: sharded actors whose state is in their shard's log.
//!
//! A command's change, the record of its request's key, its reminders and its outgoing messages
//! commit in one entry, and its reply leaves after that.

mod agenda;
mod alarms;
mod annex;
mod catalog;
mod clerk;
mod definition;
mod effects;
mod engine;
mod expiry;
mod feed;
mod feed_pages;
mod instance;
mod ledger;
mod model;
mod nearby;
mod post;
mod records;
mod requests;
mod sheet;
mod species;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use dashmap::DashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub(super) use self::model::encode_old;
use self::{
    alarms::Timeline,
    clerk::Clerk,
    expiry::Retentions,
    ledger::Ledger,
    records::EntityId,
    species::{Build, DurableSpecies},
};
pub(crate) use self::{
    annex::{Annex, Lodger, Receipt},
    nearby::Reader,
    records::{Mail, Replied, ReplyTo, millis},
    species::{DurableDefinition, Unaccompanied},
};
pub use self::{
    catalog::Catalog,
    definition::EntitySpec,
    effects::Effects,
    feed::{Change, ChangeKind, Cursor, FeedError, Update},
    model::{Command, Decide, Durable, Entity, EventSourced, Sourced, State, Stored},
};
use super::{Activation, Definition, Species, Vestibule};
use crate::{
    actor::Failure,
    ids::{NodeName, ShardId},
    remote::{Endpoint, Kind, REPEAT_WINDOW, Remotes},
    shard::{Format, Lease, LeaseHooks, Releases, Shards},
};

/// Entities of one shard that are woken at once, for their reminders and messages.
const WAKES_MAX: usize = 256;

/// The `[entities]` section.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// How long a caller's idempotency key is remembered, at least: one hour. Give every node the
    /// same value.
    #[serde(with = "crate::codec::units::duration")]
    pub key_retention: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self { key_retention: Duration::from_secs(3600) }
    }
}

/// The ledgers of the shards that this node leads.
#[derive(Clone)]
pub(crate) struct Ledgers(Arc<DashMap<ShardId, Arc<Ledger>>>);

impl Ledgers {
    fn of(&self, activation: &Activation) -> Option<Arc<Ledger>> {
        let ledger = self.0.get(&activation.shard)?.clone();
        (ledger.lease.term() == activation.term).then_some(ledger)
    }
}

/// A node's durable types, before it runs.
pub(crate) struct DurablePlan {
    ledgers: Ledgers,
    types: Vec<Build>,
}

impl DurablePlan {
    /// Adds the protocols and the sharded actors that `types` need.
    pub(crate) fn new(
        types: Vec<DurableDefinition>,
        kinds: &mut Vec<Kind>,
        sharded: &mut Vec<Box<dyn Definition>>,
    ) -> Self {
        let ledgers = Ledgers(Arc::new(DashMap::with_shard_amount(16)));
        let clerks = Clerk::sharded(ledgers.clone());
        kinds.extend([clerks.kind(), Kind::of(&Arc::new(Reader::protocol()))]);
        sharded.push(Box::new(clerks));
        let (their_kinds, types): (Vec<_>, _) =
            types.into_iter().map(|it| (it.kind, it.build)).unzip();
        kinds.extend(their_kinds);
        Self { ledgers, types }
    }

    pub(crate) fn start(self, config: Config, remotes: &Remotes, shards: Shards) -> Durables {
        let all = self
            .types
            .into_iter()
            .map(|build| build(remotes, shards.releases(), self.ledgers.clone()));
        let species: BTreeMap<_, _> = all.map(|it| (it.population().name().clone(), it)).collect();
        for (name, species) in &species {
            // Its versions are put to use when they are first written.
            let releases = shards.releases().clone();
            let need = Format::entity(name).at(0);
            remotes.host(name.clone(), Vestibule::before(species.clone(), releases, need));
        }
        Durables(Arc::new(Shared {
            config,
            remotes: remotes.clone(),
            shards,
            ledgers: self.ledgers,
            species,
            lodgers: Mutex::default(),
        }))
    }
}

/// All durable entities of a node.
#[derive(Clone)]
pub(crate) struct Durables(Arc<Shared>);

struct Shared {
    config: Config,
    remotes: Remotes,
    shards: Shards,
    ledgers: Ledgers,
    species: BTreeMap<Arc<str>, Arc<dyn DurableSpecies>>,
    lodgers: Mutex<Vec<Arc<dyn Lodger>>>,
}

impl Durables {
    /// Call it before the shards run.
    pub(crate) fn lodge(&self, lodger: Arc<dyn Lodger>) {
        self.0.lodgers.lock().push(lodger);
    }

    pub(super) fn releases(&self) -> &Releases {
        self.0.shards.releases()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.species.keys().map(|name| &**name)
    }

    pub(crate) fn endpoint(
        &self,
        kind: &str,
        key: &str,
        request: Option<&str>,
    ) -> Option<Arc<dyn Endpoint>> {
        Some(self.0.species.get(kind)?.endpoint(key, request))
    }

    pub(super) fn populations(&self) -> impl Iterator<Item = Arc<dyn Species>> {
        self.0.species.values().map(|species| species.population())
    }

    fn retentions(&self) -> Retentions {
        // A repeat can wait one window each at its caller, a relay and its entity, and two leases
        // on each connection between them.
        let lease = self.0.shards.roster().map_or(Duration::ZERO, |roster| roster.lease);
        let feeds = self
            .0
            .species
            .iter()
            .filter_map(|(name, it)| Some((name.clone(), it.feed_retention()?)));
        Retentions {
            requests: [REPEAT_WINDOW * 3 + lease * 6, self.0.config.key_retention],
            feeds: feeds.collect(),
        }
    }

    /// What a shard does by itself. A part that meets unreadable data logs that, and ends alone.
    async fn work(self, ledger: &Ledger, found: crate::shard::State) {
        let this = &self;
        let wake = |id: EntityId| async move {
            let is_its = |it: &&Arc<dyn Lodger>| it.kind() == Some(&*id.kind);
            let lodger = this.0.lodgers.lock().iter().find(is_its).cloned();
            if let Some(lodger) = lodger {
                // It serves a whole shard, so it must not wait for its mail to show.
                ledger.lease.settled().await.ok()?;
                let (done, woken) = tokio::sync::oneshot::channel();
                lodger.wake(ledger.lease.shard(), id.key, done);
                return woken.await.ok();
            }
            // A type that this node lacks keeps its messages until a release that has it runs.
            this.0.species.get(&id.kind)?.wake(ledger.lease.shard(), &id.key).await.ok()
        };
        let retentions = self.retentions();
        let _ = tokio::join!(
            biased;
            post::resume(ledger, found),
            post::send(ledger),
            ledger.to_wake.run(ledger.env(), WAKES_MAX, wake),
            alarms::ring(ledger, Timeline::Date),
            alarms::ring(ledger, Timeline::Elapsed),
            expiry::run(ledger, &retentions),
            ledger.follow_visibility(),
        );
    }
}

#[async_trait]
impl LeaseHooks for Durables {
    async fn open(&self, lease: &Lease) -> Result<(), Failure> {
        self.0.remotes.actors().env().agreed_time().known().await;
        for (kind, species) in &self.0.species {
            feed_pages::note_change(lease, kind, species.feed_retention().is_some()).await?;
        }
        let ledger =
            Arc::new(Ledger::open(lease.clone(), self.0.remotes.clone(), self.releases().clone())?);
        self.0.ledgers.0.insert(lease.shard(), ledger.clone());
        for lodger in &*self.0.lodgers.lock() {
            let work = lodger.open(Annex::new(ledger.clone(), lodger.table()));
            let lease = lease.clone();
            tokio::spawn(async move { lease.during(work).await });
        }
        let this = self.clone();
        let found = lease.state();
        tokio::spawn(async move { ledger.lease.during(this.work(&ledger, found)).await });
        Ok(())
    }

    /// All that a successor needs is in the log.
    async fn hand_over(&self, _: &Lease, _: Option<&NodeName>, _: Duration) -> Result<(), Failure> {
        Ok(())
    }

    fn close(&self, lease: &Lease) {
        self.0.ledgers.0.remove(&lease.shard());
    }
}
