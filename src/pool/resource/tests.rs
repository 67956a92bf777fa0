use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::*;
use crate::actor::{
    Actors, Config,
    tests::{millis, secs, settle, simulate},
};
use crate::codec::BoxError;

/// Lends its own name.
#[derive(Clone)]
struct Server(&'static str, Arc<Mutex<(Mood, u32)>>);

#[derive(Clone, Copy)]
enum Mood {
    Well,
    Down,
    Silent,
    /// It takes no new connection, and passes checks.
    Full,
    Panicking,
}

impl Server {
    fn new(name: &'static str) -> Self {
        Self(name, Arc::new(Mutex::new((Mood::Well, 0))))
    }

    fn turn(&self, mood: Mood) {
        self.1.lock().0 = mood;
    }

    fn checks(&self) -> u32 {
        self.1.lock().1
    }

    fn spec(&self, sizes: RangeInclusive<usize>) -> ResourceSpec<Self> {
        ResourceSpec::new(self.0, self.clone()).size(*sizes.start(), *sizes.end())
    }

    async fn answer(&self, is_check: bool) -> Result<(), BoxError> {
        let mood = self.1.lock().0;
        match mood {
            Mood::Well => Ok(()),
            Mood::Full if is_check => Ok(()),
            Mood::Full => Err("too many clients".into()),
            Mood::Down => Err("refused".into()),
            Mood::Silent => std::future::pending().await,
            Mood::Panicking => panic!("as asked"),
        }
    }
}

impl Source for Server {
    type Item = &'static str;

    async fn get(&self) -> Result<&'static str, BoxError> {
        self.answer(false).await.map(|()| self.0)
    }

    async fn check(&self) -> Result<(), BoxError> {
        self.1.lock().1 += 1;
        self.answer(true).await
    }

    fn resize(&self, _: usize) {}
}

fn database(resources: &Resources) -> ([Server; 3], Replicated<Server>) {
    let servers = ["primary", "east", "west"].map(Server::new);
    let [primary, east, west] = servers.each_ref().map(|it| resources.add(it.spec(2..=2)).unwrap());
    (servers, Replicated::new(primary, [east, west]))
}

async fn reads(database: &Replicated<Server>, count: usize) -> Vec<&'static str> {
    let mut names = Vec::new();
    for _ in 0..count {
        names.push(*database.read().await.unwrap());
    }
    names.sort_unstable();
    names
}

#[tokio::test(start_paused = true)]
async fn the_status_counts_what_is_held_and_awaited_up_to_the_moment() {
    simulate(async |actors| {
        let resources = Resources::new(&actors);
        let pool = resources.add(Server::new("db").spec(2..=8)).unwrap();
        let hold = async |_| {
            let _held = pool.get().await.unwrap();
            sleep(secs(1)).await;
        };
        let grow = async {
            sleep(millis(500)).await;
            let Status { in_use, waiting, held_time, waiting_time, .. } = pool.status();
            assert_eq!((in_use, waiting, held_time, waiting_time), (2, 4, secs(1), secs(2)));
            resources.resize("db", 6).unwrap();
        };
        let began = Instant::now();
        tokio::join!(join_all((0..6).map(hold)), grow);
        assert_eq!(began.elapsed(), millis(1500));
        let name = "db".into();
        let held_time = secs(6);
        let waiting_time = secs(2);
        let expected = Status { name, min: 2, max: 8, size: 6, checkouts: 6, ..Status::default() };
        assert_eq!(resources.status(), [Status { held_time, waiting_time, ..expected }]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn no_place_is_lost_or_gained_however_resizes_and_cancellations_interleave() {
    simulate(async |actors| {
        let resources = Resources::new(&actors);
        let pool = resources.add(Server::new("db").spec(1..=6)).unwrap();
        let get = || Box::pin(tokio::task::unconstrained(pool.get()));
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut held = vec![];
            let mut waiting = vec![];
            for _ in 0..100 {
                let at = rng.usize(..waiting.len().max(1));
                match rng.u8(..7) {
                    0 => pool.resize(rng.usize(1..=6)).unwrap(),
                    1 => drop(held.pop()),
                    2 | 3 => waiting.push(get()),
                    _ if waiting.is_empty() => {}
                    4 => drop(waiting.remove(at)),
                    _ => {
                        if let Some(checkout) = (&mut waiting[at]).now_or_never() {
                            drop(waiting.remove(at));
                            held.push(checkout.unwrap());
                            assert!(held.len() <= pool.status().size, "seed {seed}");
                        }
                    }
                }
            }
            drop((held, waiting));
            let all: Vec<_> = (0..10).map_while(|_| get().now_or_never()).collect();
            let Status { size, in_use, waiting, .. } = pool.status();
            assert_eq!((all.len(), in_use, waiting), (size, size, 0), "seed {seed}");
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_busy_pool_refuses_and_a_broken_one_fails_each_by_its_deadline() {
    simulate(async |actors| {
        let resources = Resources::new(&actors);
        let server = Server::new("db");
        let pool = resources.add(server.spec(1..=1).queue(1).timeout(secs(2))).unwrap();
        let held = pool.get().await;
        let began = Instant::now();
        let (first, second) = tokio::join!(pool.get(), pool.get());
        assert!(matches!(first, Err(CheckoutError::Busy(_))), "{first:?}");
        assert!(matches!(second, Err(CheckoutError::QueueFull(_))), "{second:?}");
        drop(held);

        server.turn(Mood::Silent);
        let error = pool.get().await.unwrap_err().to_string();
        assert_eq!(error, "resource pool \"db\" failed: no answer within 2s");
        let Status { checkouts, refusals, failures, in_use, waiting, .. } = pool.status();
        assert_eq!((checkouts, refusals, failures, in_use, waiting), (1, 2, 1, 0, 0));
        assert_eq!(began.elapsed(), secs(4));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_check_that_fails_hangs_or_panics_makes_the_pool_sick_until_one_passes() {
    simulate(async |actors| {
        let resources = Resources::new(&actors);
        let server = Server::new("db");
        let pool = resources.add(server.spec(1..=1)).unwrap();
        for (mood, cause) in [
            (Mood::Down, "refused"),
            (Mood::Silent, "no answer to a check in 2s"),
            (Mood::Panicking, "the check panicked: \"as asked\""),
        ] {
            server.turn(mood);
            sleep(millis(3001)).await;
            assert_eq!(pool.status().health, Health::Sick(cause.into()));
            server.turn(Mood::Well);
            sleep(millis(3001)).await;
            assert_eq!(pool.status().health, Health::Healthy);
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn failed_checkouts_bring_checks_forward_to_ten_a_second_at_most() {
    simulate(async |actors| {
        let resources = Resources::new(&actors);
        let server = Server::new("db");
        let pool = resources.add(server.spec(1..=1).check_every(secs(60))).unwrap();
        server.turn(Mood::Full);
        for _ in 0..950 {
            pool.get().await.unwrap_err();
            settle().await;
        }
        assert_eq!((server.checks(), pool.status().health), (10, Health::Healthy));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn checks_end_with_a_pools_removal_and_with_the_node() {
    simulate(async |actors| {
        let resources = Resources::new(&actors);
        let servers = ["a", "b"].map(Server::new);
        let pools = servers.each_ref().map(|it| resources.add(it.spec(1..=1)).unwrap());
        sleep(millis(1500)).await;
        resources.remove("a").unwrap();
        sleep(secs(1)).await;
        actors.shutdown().await;
        sleep(secs(60)).await;
        assert_eq!(servers.each_ref().map(Server::checks), [2, 3]);
        assert_eq!(*pools[0].get().await.unwrap(), "a");
        assert!(
            resources.lookup::<Server>("a").is_none() && resources.lookup::<Server>("b").is_some()
        );
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn misuse_is_refused_with_its_cause() {
    simulate(async |actors| {
        let resources = Resources::new(&actors);
        let server = Server::new("db");
        resources.add(server.spec(2..=4)).unwrap();
        let add = |spec: ResourceSpec<Server>| resources.add(spec).map(drop);
        for (outcome, cause) in [
            (add(server.spec(0..=4)), "its sizes are 0 to 4"),
            (add(server.spec(RangeInclusive::new(4, 2))), "1 <= min <= max"),
            (add(server.spec(1..=usize::MAX)), "<= 65536"),
            (add(server.spec(1..=1).check_every(secs(0))), "`check_every` must be more than zero"),
            (add(server.spec(1..=1).timeout(Duration::MAX)), "at most a day"),
            (add(Server::new("").spec(1..=1)), "a name has 1 to 255 bytes"),
            (add(server.spec(1..=1)), "is already on this node"),
            (resources.resize("db", 0), "has a size of 2 to 4, so it cannot have 0"),
            (resources.resize("bd", 3), "no resource pool named \"bd\""),
            (resources.remove("bd"), "no resource pool named \"bd\""),
        ] {
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        assert_eq!(resources.status().iter().map(|it| it.size).collect::<Vec<_>>(), [2]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn reads_go_round_the_working_replicas_and_to_the_primary_only_when_there_is_none() {
    simulate(async |actors| {
        let resources = Resources::new(&actors);
        let ([_, east, west], database) = database(&resources);
        assert_eq!(*database.write().await.unwrap(), "primary");
        assert_eq!(reads(&database, 4).await, ["east", "east", "west", "west"]);

        east.turn(Mood::Down);
        assert_eq!(reads(&database, 2).await, ["west"; 2], "before any check has seen it");
        sleep(millis(101)).await;
        assert_eq!(reads(&database, 4).await, ["west"; 4]);
        assert_eq!(resources.status()[0].failures, 1, "a sick replica is not tried");

        west.turn(Mood::Full);
        assert_eq!(reads(&database, 2).await, ["primary"; 2]);
        let error = database.clone().spare_primary().read().await.unwrap_err().to_string();
        assert!(error.ends_with("refused") || error.ends_with("too many clients"), "{error}");

        east.turn(Mood::Well);
        sleep(secs(1)).await;
        assert_eq!(reads(&database, 2).await, ["east"; 2]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_read_leaves_a_silent_replica_as_soon_as_a_check_has_failed() {
    simulate(async |actors| {
        let resources = Resources::new(&actors);
        let ([_, east, _], database) = database(&resources);
        east.turn(Mood::Silent);
        let began = Instant::now();
        assert_eq!((*database.read().await.unwrap(), began.elapsed()), ("west", secs(2)));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn reads_that_are_too_many_for_the_replicas_leave_the_primary_to_the_writes() {
    simulate(async |actors| {
        let resources = Resources::new(&actors);
        let (_, database) = database(&resources);
        let outcomes = join_all((0..5).map(|_| database.read())).await;
        assert!(outcomes[..4].iter().all(Result::is_ok), "{outcomes:?}");
        assert!(matches!(outcomes[4], Err(CheckoutError::Busy(_))), "{outcomes:?}");
        assert_eq!(resources.status()[1].checkouts, 0);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn reads_that_have_lost_their_replicas_do_not_crowd_out_the_writes() {
    simulate(async |actors| {
        let resources = Resources::new(&actors);
        let ([_, east, west], database) = database(&resources);
        east.turn(Mood::Down);
        west.turn(Mood::Down);
        sleep(secs(2)).await;
        let read = async |_| {
            let held = database.read().await;
            sleep(millis(100)).await;
            held.is_ok()
        };
        let write = async {
            sleep(millis(50)).await;
            let began = Instant::now();
            database.write().await.map(|_| began.elapsed())
        };
        let (reads, waited) = tokio::join!(join_all((0..2000).map(read)), write);
        assert!(waited.unwrap() <= millis(200));
        assert!(reads.into_iter().filter(|is_ok| *is_ok).count() >= 100);
    })
    .await;
}

#[tokio::test]
async fn a_task_that_a_source_spawns_outlives_the_callers_runtime() {
    struct Spawner;

    impl Source for Spawner {
        type Item = Option<tokio::task::JoinHandle<()>>;

        async fn get(&self) -> Result<Self::Item, BoxError> {
            Ok(Some(tokio::spawn(sleep(millis(1)))))
        }

        async fn check(&self) -> Result<(), BoxError> {
            Ok(())
        }

        fn resize(&self, _: usize) {}
    }

    let actors = Actors::start(Config::default()).unwrap();
    let pool = Resources::new(&actors).add(ResourceSpec::new("db", Spawner).size(1, 1)).unwrap();
    let caller = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(pool.get()).unwrap().take().unwrap()
    });
    caller.join().unwrap().await.expect("the task was not dropped with the caller's runtime");
    actors.shutdown().await;
}
