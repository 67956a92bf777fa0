//! Singletons, and actors that are started again without a message.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use actix::{Actor, ActorContext, AsyncContext, Context, Handler};

use super::*;

#[derive(Default)]
struct Board {
    started: AtomicU64,
    running: AtomicU64,
    /// Beats of an instance after a later one had started.
    overlaps: AtomicU64,
}

/// Works by a timer alone.
struct Drummer(Arc<Board>, u64);

impl Actor for Drummer {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(millis(10), |Self(board, number), _| {
            board.overlaps.fetch_add((*number != board.started.load(SeqCst)).into(), SeqCst);
        });
    }
}

impl Drop for Drummer {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, SeqCst);
    }
}

#[derive(Debug, Message, Serialize, Deserialize)]
#[rtype("()")]
struct Poke {
    stop: bool,
}

impl Handler<Poke> for Drummer {
    type Result = ();

    fn handle(&mut self, poke: Poke, ctx: &mut Context<Self>) {
        if poke.stop {
            ctx.stop();
        }
    }
}

fn band(
    seed: u64,
    adjust: fn(ShardedSpec<Drummer>) -> ShardedSpec<Drummer>,
) -> (Cluster, Arc<Board>) {
    let board = Arc::new(Board::default());
    let shared = board.clone();
    let cluster = Cluster::new(seed, 3, move |mut config| {
        (config.cluster.shards, config.cluster.lease) = (1, millis(500));
        let board = shared.clone();
        let drummers =
            ShardedSpec::new(Protocol::new("drummer").message::<Poke>("poke"), move |_| {
                board.running.fetch_add(1, SeqCst);
                Drummer(board.clone(), board.started.fetch_add(1, SeqCst) + 1)
            });
        Node::builder(config).sharded(adjust(drummers.passivate_after(secs(1))))
    });
    (cluster, board)
}

fn poke(cluster: &mut Cluster, stop: bool) {
    cluster.on(cluster.running()[0], async move |node| {
        node.sharded::<Drummer>("k").ask(Poke { stop }).await.unwrap()
    });
}

#[test]
fn a_singleton_runs_without_any_message_and_comes_back_whatever_ends_it() {
    let (mut cluster, board) = band(1, |drummers| drummers.always_on("k"));
    // It may have moved once already, if another node won the first election.
    let earlier = board.started.load(SeqCst) - 1;
    let counts = || (board.started.load(SeqCst) - earlier, board.running.load(SeqCst));
    cluster.run_for(secs(5));
    assert_eq!(counts(), (1, 1));
    poke(&mut cluster, true);
    cluster.run_for(secs(2));
    assert_eq!(counts(), (2, 1));
    let leader = cluster.leader_of("k");
    cluster.crash(leader);
    cluster.run_for(secs(2));
    assert_eq!(counts(), (3, 1));
}

/// "Lost on heal".
#[test]
fn after_each_of_fifty_splits_there_is_exactly_one_singleton() {
    let (mut cluster, board) = band(2, |drummers| drummers.always_on("k"));
    for round in 0..50 {
        cluster.isolate(round % 3);
        for side in [round % 3, (round + 1) % 3] {
            cluster.spawn(side, async |node| {
                node.sharded::<Drummer>("k").ask_within(Poke { stop: false }, secs(1)).await
            });
        }
        let span = cluster.rng().u64(200..1200);
        cluster.run_for(millis(span));
        cluster.heal();
        cluster.settle();
        assert_eq!(board.running.load(SeqCst), 1, "round {round}");
    }
    assert!(board.started.load(SeqCst) > 10);
    assert_eq!(board.overlaps.load(SeqCst), 0);
}

#[test]
fn a_remembered_actor_is_started_after_a_failover_until_it_stops_itself() {
    // With this seed the preferred replica wins the election, so no move starts the actor once more.
    let (mut cluster, board) = band(4, ShardedSpec::remembered);
    let counts = || (board.started.load(SeqCst), board.running.load(SeqCst));
    poke(&mut cluster, false);
    cluster.run_for(secs(5));
    let leader = cluster.leader_of("k");
    cluster.crash(leader);
    cluster.run_for(secs(2));
    assert_eq!(counts(), (2, 1));
    poke(&mut cluster, true);
    cluster.run_for(secs(2));
    cluster.restart(leader);
    cluster.wait("all run", |cluster| cluster.running().len() == 3);
    cluster.settle();
    assert_eq!(counts(), (2, 0));
}

/// Saves to the cache, under its own key and so in its own shard, as it stops.
struct Saver(Arc<std::sync::OnceLock<crate::cache::Cache>>);

impl AsyncActor for Saver {
    async fn stopped(&mut self, _: &mut Ctx<Self>) {
        // The lead may move while the cluster forms, before the test has the cache.
        if let Some(cache) = self.0.get() {
            cache.set("k", "saved", None).await.unwrap();
        }
    }
}

#[test]
fn an_actor_can_use_its_own_shards_cache_while_that_is_handed_over() {
    let caches: [Arc<std::sync::OnceLock<_>>; 3] = Default::default();
    let shared = caches.clone();
    let mut cluster = Cluster::new(4, 3, move |mut config| {
        config.cluster.shards = 1;
        let cache = shared[number(&config.node.name)].clone();
        let savers =
            ShardedSpec::new(Protocol::new("saver"), move |_| Async::new(Saver(cache.clone())));
        Node::builder(config).sharded(savers.always_on("k"))
    });
    for (node, cache) in caches.iter().enumerate() {
        cache.set(cluster.on(node, async |node| node.cache().clone())).unwrap();
    }
    let next = (cluster.leader_of("k") + 1) % 3;
    cluster.pin("k", next);
    cluster.settle();
    assert_eq!(
        cluster.on(next, async |node| node.cache().get("k").await.unwrap()).unwrap().value,
        "saved"
    );
}
