//! Keeps the whole cluster's history on every node, and plans from it.
//!
//! Each node samples all nodes, and fills its gaps from another's journal. So the history outlives
//! any node, and needs no leader.

use std::{convert::Infallible, sync::Arc, time::Duration, time::SystemTime};

use bytes::Bytes;
use futures_util::{FutureExt, future::join_all};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Semaphore, oneshot},
    time::{Instant, sleep, timeout},
};

use super::{
    Assumptions, Error, Gauges, History, Plan,
    history::{DAY, DAYS_MAX},
    journal::{JournalPage, LoadJournal},
    reading::{self, ClusterReadings, LoadReading},
};
use crate::{
    codec::cbor,
    ids::NodeName,
    membership::{Liveness, Membership},
    shard::Shards,
    storage::{self, Store},
    transport::{Lane, PeerRequest, Transport},
};

/// Rates come from running totals, so a faster pace would see no more.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(60);

/// A sample across a longer pause would put its load in the wrong hour.
const SAMPLE_SPAN_MAX: Duration = Duration::from_secs(5 * 60);

const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a plan waits for those before it. It is within the command's default timeout.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
struct ReadLoad;

impl PeerRequest for ReadLoad {
    const NAME: &'static str = "capacity.read";
    const LANE: Lane = Lane::Calls;
    /// A [`LoadReading`] in CBOR, so that it can gain fields.
    type Reply = Bytes;
}

/// The journal from this day on.
#[derive(Serialize, Deserialize)]
struct ReadJournal(u32);

impl PeerRequest for ReadJournal {
    const NAME: &'static str = "capacity.days";
    const LANE: Lane = Lane::Calls;
    type Reply = Option<JournalPage>;
}

#[derive(Clone)]
pub(crate) struct Recorder {
    pub(crate) journal: LoadJournal,
    gauges: Gauges,
    transport: Transport,
    membership: Membership,
    shards: Shards,
    started: Instant,
    /// One plan is computed at a time, so that requests for them take one core at most.
    permit: Arc<Semaphore>,
}

impl Recorder {
    /// Answers other nodes from now on.
    pub(crate) fn serve(
        gauges: Gauges,
        store: Arc<dyn Store>,
        transport: Transport,
        membership: Membership,
        shards: Shards,
    ) -> Self {
        let journal = LoadJournal(store);
        let started = Instant::now();
        let permit = Semaphore::new(1).into();
        let recorder = Self { journal, gauges, transport, membership, shards, started, permit };
        let reader = recorder.clone();
        let journal = recorder.journal.clone();
        recorder.transport.handle::<ReadLoad, _>(move |_, ReadLoad| {
            let this = reader.clone();
            let encode =
                async move { cbor::encode(&this.read()).expect("it holds only plain data") };
            reader.shards.on_reader_thread(encode).map(Option::unwrap_or_default)
        });
        let shards = recorder.shards.clone();
        let days = move |_, ReadJournal(from)| {
            let journal = journal.clone();
            shards.on_reader_thread(async move { journal.page(from).ok() }).map(Option::flatten)
        };
        recorder.transport.handle::<ReadJournal, _>(days);
        recorder
    }

    /// Records on the reader thread, since the journal is read from the disk.
    pub(crate) async fn run(&self) -> Infallible {
        let this = self.clone();
        let ended = self.shards.on_reader_thread(async move { this.record().await }).await;
        match ended.expect("the recorder of the load has panicked") {}
    }

    /// Records a sample each minute. After a gap it also takes what another node has recorded.
    async fn record(&self) -> Infallible {
        let mut last = None::<(Instant, ClusterReadings)>;
        let mut has_gap = true;
        let mut trimmed_on_day = None;
        loop {
            sleep(SAMPLE_INTERVAL).await;
            let (round, is_whole) = self.gather().await;
            // A part of the cluster has a part of the load, and a gap is better than a false dip.
            if !is_whole || self.shards.unready().is_some() {
                last = None;
                has_gap = true;
                continue;
            }
            let sample = last.take().and_then(|(then, before)| {
                let since = Some(then.elapsed()).filter(|&since| since <= SAMPLE_SPAN_MAX)?;
                reading::sample(&before, &round, since)
            });
            let read_at = Instant::now();
            let now = self.now();
            has_gap |= sample.is_none();
            let writing = async {
                if let Some(sample) = &sample {
                    self.journal.add(now, sample).await?;
                }
                if has_gap {
                    has_gap = !self.catch_up(&round).await?;
                    trimmed_on_day = None;
                }
                if trimmed_on_day.replace(now / DAY) != Some(now / DAY) {
                    self.journal.trim().await?;
                }
                Ok::<(), storage::Error>(())
            };
            if let Err(error) = writing.await {
                tracing::warn!(%error, "the load history was not written");
            }
            last = Some((read_at, round));
        }
    }

    pub(crate) async fn history(&self) -> Result<History, Error> {
        self.compute(Ok).await
    }

    /// Against the limits of the nodes that answer. `replicas` nodes stay, however low the load.
    pub(crate) async fn plan(&self, growth: f64, replicas: usize) -> Result<Plan, Error> {
        let mut given = Assumptions { growth, is_scheduled: true, ..Assumptions::default() };
        given.check()?;
        let (round, is_whole) = self.gather().await;
        for measure in round.values().flat_map(|reading| reading.limits.keys()) {
            let total: f64 = round.values().filter_map(|it| it.limits.get(measure)).sum();
            given.limits.insert(measure.clone(), total / round.len() as f64);
        }
        given.nodes = round.len();
        given.nodes_min = replicas.min(round.len());
        let mut plan = self.compute(move |history| history.plan(&given)).await?;
        if !is_whole {
            plan.notes.push("nodes that did not answer are not counted".into());
        }
        Ok(plan)
    }

    /// On a thread of its own, which keeps the permit even if the caller gives up.
    async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce(History) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let unavailable = |cause: &dyn std::fmt::Display| Error::Unavailable(cause.to_string());
        let permit = timeout(PERMIT_TIMEOUT, self.permit.clone().acquire_owned()).await;
        let permit = permit.map_err(|_| unavailable(&"the node is busy with other plans"))?;
        let journal = self.journal.clone();
        let now = self.now();
        let (done, outcome) = oneshot::channel();
        let main = async move {
            let _permit = permit;
            let _ = done.send(journal.history(now).map_err(|it| unavailable(&it)).and_then(work));
        };
        let name = "greenroom-plan".into();
        let main = Box::new(move || main.boxed_local());
        let thread = self.gauges.actors.env().spawn_thread(name, main);
        thread.map_err(|it| unavailable(&format!("cannot start a thread: {it}")))?.join().await;
        outcome.await.map_err(|_| unavailable(&"the forecast panicked"))?
    }

    /// In seconds since 1970.
    fn now(&self) -> i64 {
        let since = self.gauges.actors.env().cluster_time().duration_since(SystemTime::UNIX_EPOCH);
        since.unwrap_or_default().as_secs() as i64
    }

    fn name(&self) -> &NodeName {
        &self.transport.identity().name
    }

    fn read(&self) -> LoadReading {
        let mut reading = self.gauges.read();
        reading.generation = self.transport.identity().generation.0;
        reading.uptime = self.started.elapsed();
        reading.first_day = self.journal.first_day();
        reading
    }

    /// The readings of this node and of the others that answer, and whether all live ones did.
    async fn gather(&self) -> (ClusterReadings, bool) {
        let view = self.membership.view();
        let others = view.members.values().filter(|it| it.name != *self.name() && !it.is_client());
        let readings = others.filter(|it| it.liveness == Liveness::Live).map(|member| async {
            let bytes = self.transport.call(&member.name, &ReadLoad, CALL_TIMEOUT).await.ok()?;
            Some((member.name.clone(), cbor::decode::<LoadReading>(&bytes).ok()?))
        });
        let readings = join_all(readings).await;
        let is_whole = readings.iter().all(Option::is_some);
        let own = (self.name().clone(), self.read());
        (readings.into_iter().flatten().chain([own]).collect(), is_whole)
    }

    /// Fills gaps from the node whose history is the longest, and of those the one that has been
    /// up longest. Returns whether all of its journal was read.
    async fn catch_up(&self, round: &ClusterReadings) -> Result<bool, storage::Error> {
        let others = round.iter().filter(|(node, _)| *node != self.name());
        let ranked = others
            .filter_map(|(node, it)| Some((it.first_day?, std::cmp::Reverse(it.uptime), node)));
        let Some((mut from, _, peer)) = ranked.min() else { return Ok(true) };
        for _ in 0..=DAYS_MAX {
            let Ok(Some(page)) = self.transport.call(peer, &ReadJournal(from), CALL_TIMEOUT).await
            else {
                return Ok(false);
            };
            let Some(&(last, _)) = page.last() else { break };
            self.journal.merge(&page).await?;
            from = last.saturating_add(1);
        }
        Ok(true)
    }
}
