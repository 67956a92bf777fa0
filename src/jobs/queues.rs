//! All queues of one node: it joins their depots and feeders to the layers below.

use std::{
    any::{TypeId, type_name},
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, atomic::AtomicU64},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinSet,
    time::Instant,
};

use super::{
    Error, HostedRun, Hosting, Queue, Terms,
    bell::Ringer,
    crew::Crew,
    depot::{Common, Depots},
    feeder::{Event, Feeder},
    queue::Line,
    wire::{self, Taker},
    worker::Run,
};
use crate::{
    entity::Durables,
    membership::{self, Membership},
    pool::Pools,
    remote::{Kind, Remotes},
    shard::{Releases, Shards},
    transport::Transport,
};

/// The layers that queues stand on.
pub(crate) struct Ground<'a> {
    pub(crate) transport: &'a Transport,
    pub(crate) membership: &'a Membership,
    pub(crate) remotes: &'a Remotes,
    pub(crate) shards: &'a Shards,
    pub(crate) durables: &'a Durables,
    pub(crate) pools: &'a Pools,
}

pub(crate) struct Queues {
    lines: BTreeMap<Arc<str>, Arc<Line>>,
    hosting: Option<Hosting>,
    membership: Membership,
    releases: Releases,
    crew: watch::Sender<Arc<Crew>>,
    /// Until they run.
    feeders: Mutex<Vec<(Feeder, mpsc::UnboundedReceiver<Event>)>>,
}

impl Queues {
    /// The protocols of a node that has any queue.
    pub(crate) fn kinds() -> [Kind; 2] {
        wire::kinds()
    }

    /// Call it before the shards run. Without queues it adds nothing to the node.
    pub(crate) fn new(
        all: Vec<Terms>,
        capabilities: &[String],
        Ground { transport, membership, remotes, shards, durables, pools }: Ground<'_>,
    ) -> Result<Self, String> {
        Terms::check(&all)?;
        let all: Vec<_> = all.into_iter().map(Arc::new).collect();
        let crew = watch::Sender::new(Arc::new(Crew::of(&membership.view())));
        let identity = transport.identity();
        let me = Taker { node: identity.name.clone(), generation: identity.generation };
        let mut lines = BTreeMap::new();
        let mut feeders = Vec::new();
        for terms in &all {
            let (sender, events) = mpsc::unbounded_channel();
            let terms = terms.clone();
            let remotes = remotes.clone();
            let feeder = Feeder::new(
                terms.clone(),
                remotes.clone(),
                me.clone(),
                crew.subscribe(),
                sender.clone(),
            );
            feeders.push((feeder, events));
            let line = Line {
                next_shard: AtomicU64::new(remotes.actors().env().random() >> 32),
                directory: shards.directory().clone(),
                pools: pools.clone(),
                crew: crew.subscribe(),
                is_capable: terms.capability.iter().all(|it| capabilities.contains(it)),
                is_on_client: membership::is_client(identity.generation),
                started: Instant::now(),
                feeder: sender,
                terms,
                remotes,
            };
            lines.insert(line.terms.name.clone(), Arc::new(line));
        }
        let mut hosting = None;
        if !all.is_empty() {
            let senders = lines.iter().map(|(name, line)| (name.clone(), line.feeder.clone()));
            let ringer = Ringer::serve(transport.clone(), senders.collect());
            let common = |queues| Common {
                remotes: remotes.clone(),
                queues,
                crew: crew.subscribe(),
                ringer: ringer.clone(),
            };
            let (hosted, own): (Vec<_>, Vec<_>) =
                all.into_iter().partition(|it| it.hosted_as.is_some());
            hosting = (!hosted.is_empty()).then(|| Hosting(Arc::new(common(hosted))));
            if !own.is_empty() {
                let depots = Arc::new(Depots::new(common(own)));
                remotes.host(wire::FRONT.into(), depots.clone());
                remotes.host(wire::BACK.into(), depots.clone());
                durables.lodge(depots);
            }
        }
        Ok(Self {
            lines,
            hosting,
            membership: membership.clone(),
            releases: shards.releases().clone(),
            crew,
            feeders: Mutex::new(feeders),
        })
    }

    /// `None` if no queue is hosted.
    pub(crate) fn hosting(&self) -> Option<Hosting> {
        self.hosting.clone()
    }

    /// Starts the pool of every hosted queue that this node is able to run.
    pub(crate) async fn work_hosted(&self, run: HostedRun) -> Result<(), Error> {
        let run: Run = Arc::new(move |body, _, pulse| run(body, pulse.expect("it is hosted")));
        let hosted = self.lines.values().filter(|it| it.terms.hosted_as.is_some());
        for line in hosted.filter(|it| it.is_capable && !it.is_on_client) {
            line.work(run.clone()).await?;
        }
        Ok(())
    }

    /// Of the application's own queues.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.lines.iter().filter(|(_, it)| it.terms.hosted_as.is_none()).map(|(name, _)| &**name)
    }

    pub(crate) fn get<J: 'static>(&self, name: &str) -> Result<Queue<J>, Error> {
        let queue = self.get_as(name)?;
        match queue.line.terms.job {
            (job, _) if job == TypeId::of::<J>() => Ok(queue),
            (_, declared) => {
                Err(Error::WrongType { queue: name.into(), declared, wanted: type_name::<J>() })
            }
        }
    }

    /// Reads the queue's jobs as `J`, whatever their type is.
    pub(crate) fn get_as<J>(&self, name: &str) -> Result<Queue<J>, Error> {
        let line = self.lines.get(name).filter(|line| line.terms.hosted_as.is_none());
        let line = line.ok_or_else(|| Error::Unknown {
            name: name.into(),
            known: self.names().map(String::from).collect(),
        })?;
        Ok(Queue::new(line.clone()))
    }

    pub(crate) async fn run(&self) -> Infallible {
        if self.lines.is_empty() {
            return std::future::pending().await;
        }
        let feeders = std::mem::take(&mut *self.feeders.lock()).into_iter();
        let mut feeders: JoinSet<_> =
            feeders.map(|(feeder, events)| feeder.run(events, self.releases.clone())).collect();
        let mut views = self.membership.changes();
        loop {
            let now = Crew::of(&views.borrow_and_update());
            if **self.crew.borrow() != now {
                self.crew.send_replace(Arc::new(now));
            }
            tokio::select! {
                biased;
                Some(Err(failure)) = feeders.join_next() => panic!("a queue's feeder: {failure}"),
                _ = views.changed() => {}
            }
        }
    }

    /// Takes no more jobs, gives the running ones their time, and hands back the rest.
    pub(crate) async fn leave(&self) {
        let left = self.lines.values().map(|line| {
            let (done, left) = oneshot::channel();
            let _ = line.feeder.send(Event::Leave(done));
            left
        });
        join_all(left).await;
    }
}
