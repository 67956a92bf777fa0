//! All queues of one node: it starts their service and their dispatchers, and carries their wakeups.

use std::{
    any::{TypeId, type_name},
    convert::Infallible,
    sync::{Arc, OnceLock, atomic::AtomicU64},
};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all},
    stream::FuturesUnordered,
};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::JoinSet,
    time::Instant,
};

use super::{
    Error, Partitions, PartitionsFactory, Queue, QueueSettings, RunTask,
    dispatcher::Dispatcher,
    events::DispatchEvent,
    leases::Leases,
    partitions::OutgoingWakeup,
    queue::UntypedQueue,
    service::JobService,
    wakeups::WakeupSender,
    wire::{PRODUCERS_ADDRESS, TASK_WORKERS_ADDRESS, WORKERS_ADDRESS},
    worker::Run,
    worker_nodes::WorkerNodes,
};
use crate::{
    collections::VecMap,
    membership::{self, Membership},
    pool::Pools,
    remote::Priority,
    runtime::{Runtime, Service, ServiceThread},
    shard::Shards,
    transport::Transport,
};

pub(crate) struct Queues {
    by_name: VecMap<Arc<str>, Arc<UntypedQueue>>,
    task_queues: PartitionsFactory,
    membership: Membership,
    runtime: Runtime,
    nodes: watch::Sender<Arc<WorkerNodes>>,
    /// Until [`Queues::run`] takes them. A node without queues has none.
    tasks: Mutex<Option<Tasks>>,
}

struct Tasks {
    dispatchers: Vec<BoxFuture<'static, Infallible>>,
    wakeups: mpsc::UnboundedReceiver<OutgoingWakeup>,
    wakeup_sender: Arc<WakeupSender>,
}

impl Queues {
    /// Call it before the shards run. Without queues it adds nothing to the node.
    pub(crate) fn new(
        all: Vec<QueueSettings>,
        capabilities: &[String],
        transport: &Transport,
        membership: &Membership,
        shards: &Shards,
        runtime: &Runtime,
        pools: &Pools,
    ) -> Result<Self, String> {
        QueueSettings::check(&all)?;
        let all: Vec<_> = all.into_iter().map(Arc::new).collect();
        let nodes = watch::Sender::new(Arc::new(WorkerNodes::of(&membership.view())));
        let identity = transport.identity();
        let leases = Leases::new(transport, shards, runtime);
        let mut by_name = VecMap::new();
        let mut dispatchers = Vec::new();
        for settings in &all {
            let (sender, events) = mpsc::unbounded_channel();
            let address =
                if settings.task_queue.is_some() { TASK_WORKERS_ADDRESS } else { WORKERS_ADDRESS };
            let dispatcher = Dispatcher::new(
                settings.clone(),
                runtime.client(address).with_priority(Priority::Begun),
                leases.clone(),
                nodes.subscribe(),
                sender.clone(),
            );
            dispatchers.push(dispatcher.run(events).boxed());
            let client = runtime.client(PRODUCERS_ADDRESS);
            let queue = UntypedQueue {
                settings: settings.clone(),
                next_shard: AtomicU64::new(client.remotes.actors().env().random() >> 32),
                client,
                pools: pools.clone(),
                nodes: nodes.subscribe(),
                is_capable: settings.capability.iter().all(|it| capabilities.contains(it)),
                is_on_client: membership::is_client(identity.generation),
                started: Instant::now(),
                dispatcher: sender,
                pacing: OnceLock::new(),
            };
            by_name.insert(settings.name.clone(), Arc::new(queue));
        }
        let (outgoing, wakeups) = mpsc::unbounded_channel();
        let tasks = (!all.is_empty()).then(|| {
            let senders = by_name.iter().map(|(name, it)| (name.clone(), it.dispatcher.clone()));
            let wakeup_sender = WakeupSender::serve(transport.clone(), senders.collect());
            leases.serve();
            Tasks { dispatchers, wakeups, wakeup_sender }
        });
        let factory = |of_tasks: bool| PartitionsFactory {
            queues: all.iter().filter(|it| it.task_queue.is_some() == of_tasks).cloned().collect(),
            nodes: nodes.subscribe(),
            leases: leases.clone(),
            wakeups: outgoing.clone(),
        };
        let job_queues = factory(false);
        if !job_queues.queues.is_empty() {
            if runtime.has_kind(JobService::KIND) {
                return Err(format!("the name {:?} is taken by the job queues", JobService::KIND));
            }
            let new_service = move || JobService(Partitions::new(&job_queues));
            runtime.serve(ServiceThread::Lease, new_service);
        }
        Ok(Self {
            by_name,
            task_queues: factory(true),
            membership: membership.clone(),
            runtime: runtime.clone(),
            nodes,
            tasks: Mutex::new(tasks),
        })
    }

    /// For the workflows' service, which keeps their partitions.
    pub(crate) fn task_queues(&self) -> PartitionsFactory {
        self.task_queues.clone()
    }

    /// Starts the pool of every task queue that this node is able to run. `types_on` counts the types of
    /// activity that a queue has.
    pub(crate) async fn start_task_workers(
        &self,
        run: RunTask,
        types_on: impl Fn(&str) -> usize,
    ) -> Result<(), Error> {
        let run: Run =
            Arc::new(move |body, _, heartbeat| run(body, heartbeat.expect("it is a task")));
        let task_queues = self.by_name.values().filter(|it| it.settings.task_queue.is_some());
        for untyped in task_queues.filter(|it| it.is_capable && !it.is_on_client) {
            untyped.work(run.clone(), types_on(untyped.settings.partition_name()) > 1).await?;
        }
        Ok(())
    }

    /// Of the application's own queues.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name
            .iter()
            .filter(|(_, it)| it.settings.task_queue.is_none())
            .map(|(name, _)| &**name)
    }

    pub(crate) fn get<J: 'static>(&self, name: &str) -> Result<Queue<J>, Error> {
        let queue = self.get_as(name)?;
        match queue.untyped.settings.job {
            (job, _) if job == TypeId::of::<J>() => Ok(queue),
            (_, declared) => {
                Err(Error::WrongType { queue: name.into(), declared, wanted: type_name::<J>() })
            }
        }
    }

    /// Reads the queue's jobs as `J`, whatever their type is.
    pub(crate) fn get_as<J>(&self, name: &str) -> Result<Queue<J>, Error> {
        let untyped =
            self.by_name.get(name).filter(|untyped| untyped.settings.task_queue.is_none());
        let untyped = untyped.ok_or_else(|| Error::Unknown {
            name: name.into(),
            known: self.names().map(String::from).collect(),
        })?;
        Ok(Queue::new(untyped.clone()))
    }

    pub(crate) async fn run(&self) -> Infallible {
        let tasks = self.tasks.lock().take();
        let Some(mut tasks) = tasks else { return std::future::pending().await };
        let mut dispatchers: JoinSet<_> = tasks.dispatchers.into_iter().collect();
        let mut sending = FuturesUnordered::new();
        let mut views = self.membership.changes();
        views.mark_changed();
        let mut renewing = std::pin::pin!(self.task_queues.leases.run());
        loop {
            tokio::select! {
                biased;
                never = &mut renewing => match never {},
                Some(Err(failure)) = dispatchers.join_next() => panic!("a queue's dispatcher: {failure}"),
                Ok(()) = views.changed() => self.set_nodes(WorkerNodes::of(&views.borrow_and_update())),
                Some(()) = sending.next() => {}
                Some(wakeup) = tasks.wakeups.recv() => {
                    sending.push(self.send_wakeup(&tasks.wakeup_sender, wakeup).boxed());
                }
            }
        }
    }

    fn set_nodes(&self, nodes: WorkerNodes) {
        if **self.nodes.borrow() != nodes {
            self.nodes.send_replace(Arc::new(nodes));
            self.runtime
                .led_shards()
                .all()
                .iter()
                .for_each(|it| self.runtime.tick(it.lease.shard()));
        }
    }

    async fn send_wakeup(&self, sender: &WakeupSender, outgoing: OutgoingWakeup) {
        let remotes = &self.by_name[&outgoing.wakeup.queue].client.remotes;
        let random = remotes.actors().env().random();
        let mut relays: Vec<_> = self.nodes.borrow().able_to_work(None).map(|it| it.name).collect();
        relays.retain(|node| *node != outgoing.wakeup.to && node != remotes.node());
        let relay = relays.get((random % relays.len().max(1) as u64) as usize);
        if !sender.send(&outgoing.wakeup, relay, random).await {
            let shard = outgoing.wakeup.shard;
            outgoing.report_failure();
            self.runtime.tick(shard);
        }
    }

    /// Takes no more jobs, gives the running ones their time, and hands back the rest.
    pub(crate) async fn leave(&self) {
        let left = self.by_name.values().map(|untyped| {
            let (done, left) = oneshot::channel();
            let _ = untyped.dispatcher.send(DispatchEvent::Leave(done));
            left
        });
        join_all(left).await;
    }
}
