//! Resource pools against real PostgreSQL servers: `cargo test --test postgres`.

mod server;

use std::{
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use deadpool_postgres::{
    Manager, Pool,
    tokio_postgres::{Client, NoTls},
};
use greenroom::{
    actor::{Actors, Config},
    pool::resource::{Deadpool, Health, Replicated, ResourcePool, ResourceSpec, Resources},
};
use tokio::task::JoinSet;

use self::server::Server;

type Postgres = ResourcePool<Deadpool<Manager>>;

/// Far beyond any wait that ends at all, even on a busy machine.
const PATIENCE: Duration = Duration::from_secs(120);

const CALLERS: usize = 32;

async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

fn resources() -> Resources {
    Resources::new(&Actors::start(Config::default()).unwrap())
}

fn add(
    resources: &Resources,
    name: &str,
    server: &Server,
    sizes: RangeInclusive<usize>,
) -> Postgres {
    let mut config = server.config();
    config.application_name("pool");
    let pool = Pool::builder(Manager::new(config, NoTls)).build().unwrap();
    let source = Deadpool::new(pool)
        .probe(|client| Box::pin(async move { Ok(client.batch_execute("select 1").await?) }));
    let spec = ResourceSpec::new(name, source)
        .size(*sizes.start(), *sizes.end())
        .timeout(PATIENCE)
        .check_timeout(PATIENCE);
    resources.add(spec).unwrap()
}

async fn count(client: &Client, rows: &str) -> i64 {
    client.query_one(&format!("select count(*) from {rows}"), &[]).await.unwrap().get(0)
}

/// Callers that run one statement again and again, until they are dropped.
struct Load {
    callers: JoinSet<()>,
    done: Arc<AtomicI64>,
    failed: Arc<AtomicI64>,
}

impl Load {
    fn start(pool: &Postgres, statement: &'static str) -> Self {
        let mut load =
            Self { callers: JoinSet::new(), done: Arc::default(), failed: Arc::default() };
        for _ in 0..CALLERS {
            let (pool, done, failed) = (pool.clone(), load.done.clone(), load.failed.clone());
            load.callers.spawn(async move {
                loop {
                    let is_done = match pool.get().await {
                        Ok(client) => client.batch_execute(statement).await.is_ok(),
                        Err(_) => false,
                    };
                    let tally = if is_done { &done } else { &failed };
                    tally.fetch_add(1, Relaxed);
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
            });
        }
        load
    }

    async fn does(&self, more: i64) {
        let goal = self.done.load(Relaxed) + more;
        until("statements succeed", async || self.done.load(Relaxed) >= goal).await;
    }
}

#[tokio::test]
async fn the_server_sees_just_as_many_connections_as_the_size_while_it_changes_under_load() {
    let (server, resources) = (Server::primary().await, resources());
    let (pool, observer) = (add(&resources, "db", &server, 2..=16), server.client().await);
    let load = Load::start(&pool, "select pg_advisory_xact_lock_shared(1), pg_sleep(0.005)");
    for size in [2, 12, 3, 16, 2] {
        pool.resize(size).unwrap();
        load.does(100).await;
        // With the lock taken, every statement that the pool lets through stands still.
        observer.batch_execute("select pg_advisory_lock(1)").await.unwrap();
        until("every caller stands still", async || {
            let blocked = count(&observer, "pg_locks where not granted").await;
            blocked as usize + pool.status().waiting == CALLERS
        })
        .await;
        assert_eq!(count(&observer, "pg_locks where not granted").await, size as i64);
        assert_eq!(pool.status().in_use, size);
        until("only those and the one for checks are open", async || {
            count(&observer, "pg_stat_activity where application_name = 'pool'").await
                == size as i64 + 1
        })
        .await;
        observer.batch_execute("select pg_advisory_unlock(1)").await.unwrap();
    }
    let status = pool.status();
    assert_eq!((load.failed.load(Relaxed), status.failures, status.refusals), (0, 0, 0));
    assert_eq!(status.health, Health::Healthy);
}

#[tokio::test]
async fn a_pool_under_load_recovers_from_a_restart_of_its_server_at_its_full_size() {
    let (mut server, resources) = (Server::primary().await, resources());
    server.client().await.batch_execute("create table orders (id serial)").await.unwrap();
    let pool = add(&resources, "db", &server, 8..=8);
    let mut load = Load::start(&pool, "insert into orders default values");
    load.does(200).await;

    server.crash();
    until("the pool is sick", async || {
        let status = pool.status();
        status.failures > 0 && matches!(status.health, Health::Sick(it) if it.contains("refused"))
    })
    .await;
    server.start().await;
    until("the pool is well", async || pool.status().health == Health::Healthy).await;
    load.does(200).await;
    let failed = load.failed.load(Relaxed);
    load.does(200).await;
    load.callers.shutdown().await;
    assert_eq!(load.failed.load(Relaxed), failed, "no broken connection is left");

    for client in futures_util::future::join_all((0..8).map(|_| pool.get())).await {
        assert!(count(&client.unwrap(), "orders").await >= load.done.load(Relaxed));
    }
}

#[tokio::test]
async fn reads_go_to_a_streaming_replica_and_to_the_primary_while_that_is_down() {
    let (primary, resources) = (Server::primary().await, resources());
    primary.client().await.batch_execute("create table orders (id serial)").await.unwrap();
    let mut replica = primary.replica().await;
    let pools = [("primary", &primary), ("replica", &replica)];
    let [writes, reads] = pools.map(|(name, server)| add(&resources, name, server, 2..=2));
    let database = Replicated::new(writes, [reads.clone()]);
    let write = async || {
        let client = database.write().await.unwrap();
        client.batch_execute("insert into orders default values").await.unwrap();
    };
    let read = async || -> (bool, i64) {
        let client = database.read().await.unwrap();
        let row = client.query_one("select pg_is_in_recovery(), count(*) from orders", &[]).await;
        row.map(|row| (row.get(0), row.get(1))).unwrap()
    };
    write().await;
    until("the replica has the write", async || read().await == (true, 1)).await;

    replica.crash();
    until("the replica is sick", async || reads.status().health != Health::Healthy).await;
    write().await;
    assert_eq!(read().await, (false, 2));

    replica.start().await;
    until("reads are back on the replica", async || read().await == (true, 2)).await;
}
