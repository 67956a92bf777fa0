//! All services of one node, and the work that a shard does for them by itself.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::FutureExt;
use parking_lot::RwLock;
use tokio::sync::oneshot;

use super::{
    LedShards, MessageBacklog, OwnerId, Service, ServiceClient, ServiceHost, ServiceThread,
    ShardRuntime, Timeline, backlog, delivery,
    driver::ServiceDriver,
    expiry,
    host::Instances,
    inbox::{self, InboxService},
    outbox, parked,
    parked_service::ParkedService,
    pressure,
};
use crate::{
    actor::Failure,
    collections::VecMap,
    ids::{NodeName, ShardId},
    remote::{Priority, REPEAT_WINDOW, Remotes},
    shard::{Lease, LeaseHooks, Shards, State, Table},
};

/// Owners of one shard that are woken at once, for their timers and messages. Those that are
/// being slowed can take only a part of these turns.
const WAKES_MAX: usize = 2 * pressure::SLOWED_MAX;

#[derive(Clone)]
pub(crate) struct Runtime(Arc<Shared>);

struct Shared {
    remotes: Remotes,
    shards: Shards,
    key_retention: Duration,
    led: Arc<LedShards<Arc<ShardRuntime>>>,
    /// By kind. They are all added before the shards run.
    hosts: RwLock<VecMap<Arc<str>, Arc<dyn ServiceHost>>>,
}

impl Runtime {
    /// `key_retention` is how long a caller's idempotency key is remembered, at least.
    pub(crate) fn new(remotes: Remotes, shards: Shards, key_retention: Duration) -> Self {
        let led = Arc::new(LedShards::new());
        let hosts = RwLock::default();
        let runtime = Self(Arc::new(Shared { remotes, shards, key_retention, led, hosts }));
        runtime.serve(ServiceThread::Lease, || InboxService);
        runtime.serve(ServiceThread::Lease, || ParkedService);
        runtime
    }

    /// Runs a service on every shard that this node leads.
    pub(crate) fn serve<S: Service>(
        &self,
        thread: ServiceThread,
        new_service: impl Fn() -> S + Send + Sync + 'static,
    ) {
        #[cfg(test)]
        crate::codec::fixtures::offer(|samples| samples.cbor::<S::Request>(S::ADDRESSES[0]));
        let instances = Arc::new(Instances {
            thread,
            serves_hand_over: S::SERVES_HAND_OVER,
            new_driver: Arc::new(move |shard| ServiceDriver::boxed(new_service(), shard)),
            shards: LedShards::new(),
        });
        for &address in S::ADDRESSES {
            self.0.remotes.host(address.into(), instances.clone());
        }
        self.add_host(S::KIND.into(), instances);
    }

    pub(crate) fn add_host(&self, kind: Arc<str>, host: Arc<dyn ServiceHost>) {
        assert!(self.0.hosts.write().insert(kind, host).is_none(), "a kind has one host");
    }

    pub(crate) fn has_kind(&self, kind: &str) -> bool {
        self.0.hosts.read().contains_key(kind)
    }

    pub(crate) fn client(&self, address: &str) -> ServiceClient {
        let directory = self.0.shards.directory().clone();
        let remotes = self.0.remotes.clone();
        ServiceClient { remotes, directory, address: address.into(), priority: Priority::New }
    }

    pub(crate) fn led_shards(&self) -> &Arc<LedShards<Arc<ShardRuntime>>> {
        &self.0.led
    }

    /// Of the shards that this node leads.
    pub(crate) fn backlog(&self) -> MessageBacklog {
        let mut sum = MessageBacklog::default();
        self.0.led.all().iter().for_each(|shard| shard.backlog.lock().add_to(&mut sum));
        sum
    }

    /// Has the shard's services [tick](Service::tick), because something outside them has changed.
    pub(crate) fn tick(&self, shard: ShardId) {
        self.0.hosts.read().values().for_each(|host| host.tick(shard));
    }

    fn hosts(&self) -> Vec<Arc<dyn ServiceHost>> {
        self.0.hosts.read().values().cloned().collect()
    }

    /// `None` means that it must be tried again.
    async fn wake(&self, shard: &Arc<ShardRuntime>, owner: OwnerId) -> Option<()> {
        backlog::until_counted(shard, &owner).await;
        shard.settle_messages().await.ok()?;
        let Some(host) = self.0.hosts.read().get(&owner.kind).cloned() else {
            // Its timers fire again under the lease of a release that has the kind.
            return delivery::park_all(shard, &owner).await.ok();
        };
        let (done, woken) = oneshot::channel();
        host.wake(shard.lease.shard(), owner.key, done);
        woken.await.ok()
    }

    /// A part that meets unreadable data logs that, and ends alone. `at_open` is the shard's data as
    /// the lease found it.
    async fn run_background_work(&self, shard: &Arc<ShardRuntime>, at_open: State) {
        // A repeat can wait one window each at its caller, a relay and its service, and two leases
        // on each connection between them.
        let lease = self.0.shards.roster().map_or(Duration::ZERO, |roster| roster.lease);
        let call_retention = REPEAT_WINDOW * 3 + lease * 6;
        let hosts = self.hosts();
        let inbox_client = self.client(inbox::ADDRESS).with_priority(Priority::Begun);
        backlog::count_stored(shard, &at_open, Table::Stalls).await;
        // Each drops its handle when it has counted, since a view keeps old data on disk.
        let count = |table| {
            let at_open = at_open.clone();
            async move { backlog::count_stored(shard, &at_open, table).await }
        };
        let [count_outbox, count_inbox] = [Table::Outbox, Table::Inbox].map(count);
        drop(at_open);
        let _ = tokio::join!(
            biased;
            count_inbox,
            count_outbox.then(|()| outbox::send(shard, &inbox_client)),
            pressure::renew_reports(shard, &inbox_client),
            parked::retry_when_due(shard),
            shard.to_wake.run(shard.env(), WAKES_MAX, |owner| self.wake(shard, owner)),
            shard.fire_timers(Timeline::Date),
            shard.fire_timers(Timeline::Elapsed),
            expiry::run(shard, self.0.key_retention, &hosts),
            expiry::expire_calls(shard, call_retention),
        );
    }
}

#[async_trait]
impl LeaseHooks for Runtime {
    async fn open(&self, lease: &Lease) -> Result<(), Failure> {
        let Shared { remotes, shards, led, .. } = &*self.0;
        remotes.actors().env().agreed_time().known().await;
        let at_open = lease.state();
        let shard = ShardRuntime::open(lease.clone(), remotes.clone(), shards)?;
        led.insert(lease, shard.clone());
        for host in self.hosts() {
            host.open(&shard).await?;
        }
        let this = self.clone();
        lease.spawn(Box::pin(async move { this.run_background_work(&shard, at_open).await }));
        Ok(())
    }

    /// All that a successor needs is in the log.
    async fn hand_over(&self, _: &Lease, _: Option<&NodeName>, _: Duration) -> Result<(), Failure> {
        Ok(())
    }

    fn close(&self, lease: &Lease) {
        self.0.led.remove(lease.shard());
        self.hosts().iter().for_each(|host| host.close(lease.shard()));
    }
}
