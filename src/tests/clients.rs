//! Nodes that call a cluster and host none of it.

use super::*;
use crate::{
    Error,
    actor::{CallError, Reason},
    cluster::NodeState,
    entity::{Command, Durable, Effects, State},
    jobs::QueueSpec,
    pool::PoolSpec,
    routing::RouteSpec,
    sim::Probe,
    workflow::{Activity, Workflow},
};

#[derive(Default, Serialize, Deserialize)]
struct Total<const ONLY_ON_CLIENTS: bool>(u64);

impl<const ONLY_ON_CLIENTS: bool> State for Total<ONLY_ON_CLIENTS> {}

impl<const ONLY_ON_CLIENTS: bool> Command<Add> for Total<ONLY_ON_CLIENTS> {
    fn handle(&mut self, Add(number): Add, _: &mut Effects<Durable<Self>>) -> u64 {
        self.0 += number;
        self.0
    }
}

const WHERE: Workflow<(), NodeName> = Workflow::new("where");
const NAME: Activity<(), NodeName> = Activity::new("name");

/// The nodes for which `is_client` holds are clients.
fn shop(is_client: fn(usize) -> bool) -> impl Fn(Config) -> Builder {
    let witness = Witness::default();
    move |mut config| {
        let me = config.node.name.clone();
        (config.cluster.shards, config.node.client) = (6, is_client(number(&me)));
        let is_client = config.node.client;
        let queue = QueueSpec::<u64>::new("mail");
        let node = Node::builder(config)
            .sharded(tallies(&witness))
            .entity(Durable::<Total<false>>::named("total").command::<Add>("add"))
            .queue(queue)
            .workflow(WHERE.runs(async |ctx, ()| ctx.activity(NAME, &()).await))
            .activity(NAME, async move |_, ()| Ok(me.clone()));
        match is_client {
            true => node.entity(Durable::<Total<true>>::named("newer").command::<Add>("add")),
            false => node,
        }
    }
}

fn with_client(seed: u64) -> (Cluster, usize) {
    let mut cluster = Cluster::new(seed, 3, shop(|node| node >= 3));
    let client = cluster.add();
    cluster.on(client, async |node| node.ready(secs(30)).await.unwrap());
    (cluster, client)
}

fn add(cluster: &mut Cluster, via: usize, key: &'static str) -> u64 {
    let total = move |node: Node| node.sharded::<Durable<Total<false>>>(key);
    cluster.on(via, async move |node| total(node).ask(Add(1)).await.unwrap())
}

#[test]
fn a_client_that_is_ready_calls_everything_and_hosts_nothing() {
    let (mut cluster, client) = with_client(1);
    assert_eq!((add(&mut cluster, client, "sum"), add(&mut cluster, 0, "sum")), (1, 2));
    let jobs = Probe::<u64>::default();
    let witness = Witness::default();
    let done = jobs.clone();
    cluster.on(1, async move |node| {
        let work = async move |job, _| {
            done.record(job);
            Ok(())
        };
        node.queue::<u64>("mail").unwrap().work(work).await.unwrap();
        let pool = PoolSpec::new("counters", move || Tally::new("pool", &name(1), &witness));
        node.pools().spawn(pool).await.unwrap();
    });
    let mut news = cluster.on(client, async move |node| {
        assert_ne!(tally(&node, "room").ask(Read).await.unwrap().0, name(client));
        node.cache().set("greeting", "hello", None).await.unwrap();
        assert_eq!(node.cache().get("greeting").await.unwrap().unwrap().value, "hello");
        let mail = node.queue::<u64>("mail").unwrap();
        mail.enqueue(&17).await.unwrap();
        let refused = mail.work(async |_, _| Ok(())).await.unwrap_err();
        assert!(refused.to_string().contains("a client runs no jobs"), "{refused}");
        for id in 0..12 {
            assert_ne!(node.workflow(WHERE, &id.to_string()).run(&()).await.unwrap(), name(client));
        }
        let router = node.routing().router(RouteSpec::<Async<Tally>>::new("counters")).await;
        assert_eq!(router.unwrap().address().ask(Read).await.unwrap().0, name(1));
        node.topic::<u64>("news").subscribe().await.unwrap()
    });
    assert_eq!(cluster.expect(&jobs), 17);
    cluster.on(2, async |node| node.topic::<u64>("news").publish(&5).await.unwrap());
    assert_eq!(cluster.on(client, async move |_| news.recv().await.unwrap().unwrap()), 5);

    cluster.settle();
    for via in [0, client] {
        let status = cluster.status(via);
        let clients: Vec<_> = status.clients.iter().map(|it| (it.name.clone(), it.state)).collect();
        assert_eq!((status.node_count, clients), (3, vec![(name(client), NodeState::Up)]));
        assert!(status.shards.iter().all(|it| !it.replicas.contains(&name(client))));
    }
}

#[test]
fn a_client_follows_a_failover_and_is_no_part_of_a_majority() {
    let (mut cluster, client) = with_client(2);
    assert_eq!(add(&mut cluster, client, "sum"), 1);
    let leader = cluster.leader_of("sum");
    cluster.crash(leader);
    assert_eq!(add(&mut cluster, client, "sum"), 2);

    cluster.crash((leader + 1) % 3);
    cluster.run_for(secs(5));
    for node in [client, (leader + 2) % 3] {
        let why = cluster.on(node, async |node| node.ready(Duration::ZERO).await.unwrap_err());
        assert!(why.to_string().contains("in touch with 1 of 3 nodes"), "{why}");
    }
    cluster.restart(leader);
    cluster.on(client, async |node| node.ready(secs(30)).await.unwrap());
    assert_eq!(add(&mut cluster, client, "sum"), 3);
}

#[test]
fn a_client_neither_founds_nor_counts_towards_a_founding() {
    // It has the lowest name, and is a seed.
    let application = shop(|node| node == 0);
    let mut cluster = Cluster::empty(3, 2, application);
    (0..2).for_each(|_| _ = cluster.add());
    let [client, host] =
        [0, 1].map(|at| cluster.on(at, async |node| node.ready(secs(5)).await.unwrap_err()));
    assert!(client.to_string().contains("no host of a cluster has answered"), "{client}");
    assert!(host.to_string().contains("1 of the 2 nodes"), "{host}");
    cluster.add();
    cluster.on(0, async |node| node.ready(secs(30)).await.unwrap());
    assert_eq!((add(&mut cluster, 0, "sum"), cluster.status(0).node_count), (1, 2));
}

#[test]
fn clients_come_and_go_and_leave_no_trace() {
    let mut cluster = Cluster::new(4, 3, shop(|node| node >= 3));
    cluster.run_for(secs(1));
    let roster = |cluster: &mut Cluster| cluster.on(0, async |node| node.shards().roster());
    let before = roster(&mut cluster);
    for visit in 0..8 {
        // Every other one has the name and the address of the last.
        let client = 3 + visit / 2;
        if visit % 2 == 0 {
            _ = cluster.add()
        } else {
            cluster.restart(client)
        }
        cluster.on(client, async |node| node.ready(secs(30)).await.unwrap());
        assert_eq!(add(&mut cluster, client, "sum"), visit as u64 + 1);
        if visit % 3 == 0 { cluster.shutdown(client) } else { cluster.crash(client) }
    }
    cluster.run_for(secs(40));
    let status = cluster.status(0);
    assert!(status.clients.is_empty() && status.all_connected && status.node_count == 3);
    assert_eq!(cluster.on(0, async |node| node.view().members.len()), 3);
    assert_eq!(roster(&mut cluster), before);
}

#[test]
fn a_client_with_a_newer_release_is_told_who_lacks_its_type() {
    let (mut cluster, client) = with_client(5);
    let asked = cluster
        .on(client, async |node| node.sharded::<Durable<Total<true>>>("sum").ask(Add(1)).await);
    let Err(CallError::NotDelivered(_, Reason::AwaitsUpgrade(why))) = asked else {
        panic!("{asked:?}")
    };
    assert_eq!(why, "entity:newer is not in use, as these nodes lack it: a, b, c");
    assert!(cluster.status(0).formats.iter().all(|it| it.lacking.is_empty()));
}

#[test]
fn a_client_may_not_take_the_name_of_a_member() {
    thread_local!(static IS_CLIENT: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    let mut cluster = Cluster::new(6, 3, shop(|node| node == 2 && IS_CLIENT.get()));
    for is_client in [true, false] {
        IS_CLIENT.set(is_client);
        cluster.restart(2);
        if is_client {
            let Error::Refused(why) = cluster.failure(2) else { panic!("it was not refused") };
            assert!(why.contains("belongs to a member"), "{why}");
        }
    }
    cluster.wait("all run", |cluster| cluster.running().len() == 3);
    cluster.settle();
}
