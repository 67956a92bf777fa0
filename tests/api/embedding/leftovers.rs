//! However a node ends, the process gets back its threads, its descriptors and the host's values.

use std::{
    fs,
    net::{TcpListener, UdpSocket},
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use greenroom::{
    Builder, Config, Error, Node,
    actor::{self, Actors, Spec},
    jobs::QueueSpec,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempDir;
use tokio::{runtime::Runtime, time::timeout};

use super::{
    application::{self, Add, Lent, PATIENCE, Run, exercise, holders},
    process::{Holdings, alone, until_empty},
};

/// Each starts on the folder of the one before.
const ROUNDS: u64 = 3;

struct Host {
    at_first: Holdings,
    folder: TempDir,
    lent: Lent,
}

impl Host {
    fn new() -> Self {
        Self { at_first: Holdings::now(), folder: TempDir::new().unwrap(), lent: Lent::default() }
    }

    fn config(&self) -> Config {
        application::config(&self.folder.path().join("data"))
    }

    fn node(&self) -> Builder {
        application::describe(self.config(), &self.lent)
    }

    async fn busy_node(&self, round: u64) -> Node {
        let node = self.node().start().await.unwrap();
        assert_eq!(exercise(&node, &self.lent).await, round);
        node
    }

    /// What `story` returns is held, and its runtime runs, while the process is first examined.
    #[track_caller]
    fn leaves_nothing<T>(&self, story: impl Future<Output = T>) {
        let runtime = Runtime::new().unwrap();
        let with_runtime = Holdings::now();
        let held = runtime.block_on(async { timeout(2 * PATIENCE, story).await.unwrap() });
        with_runtime.assert_regained();
        drop((held, runtime));
        self.assert_as_at_first();
    }

    #[track_caller]
    fn assert_as_at_first(&self) {
        until_empty(|| {
            let values = vec!["a value of the host's".into(); Arc::strong_count(&self.lent) - 1];
            [self.at_first.gained(), values].concat()
        });
    }
}

#[test]
fn after_a_shutdown_even_while_the_handle_is_held() {
    alone(|| {
        let host = Host::new();
        for round in 1..=ROUNDS {
            host.leaves_nothing(async {
                let node = host.busy_node(round).await;
                node.shutdown().await.unwrap();
                // These are free by the time that it returns.
                TcpListener::bind(node.address()).unwrap();
                UdpSocket::bind(node.address()).unwrap();
                let lock = host.config().node.data_dir.join("greenroom.lock");
                fs::File::open(lock).unwrap().try_lock().unwrap();
                node
            });
        }
    });
}

#[test]
fn after_the_nodes_of_a_cluster_are_shut_down_or_aborted() {
    alone(|| {
        let host = Host::new();
        host.leaves_nothing(async {
            let mut nodes = Vec::<Node>::new();
            for name in ["a", "b", "c"] {
                let mut config = application::config(&host.folder.path().join(name));
                config.node.name = name.parse().unwrap();
                config.cluster.bootstrap_expect = 3;
                // A crowded machine would keep costing the leaders a shorter one.
                config.cluster.lease = Duration::from_secs(3);
                config.cluster.seeds = nodes.iter().map(|it| it.address().to_string()).collect();
                nodes.push(application::describe(config, &host.lent).start().await.unwrap());
            }
            exercise(&nodes[0], &host.lent).await;
            nodes[0].shutdown().await.unwrap();
            nodes[1].abort().await.unwrap();
            nodes[2].abort().await.unwrap();
            nodes
        });
    });
}

#[test]
fn after_the_last_handle_is_dropped() {
    alone(|| {
        let host = Host::new();
        for round in 1..=ROUNDS {
            host.leaves_nothing(host.busy_node(round).map(drop));
        }
    });
}

#[test]
fn after_a_shutdown_that_is_given_up() {
    alone(|| {
        let host = Host::new();
        host.leaves_nothing(async {
            let node = host.busy_node(1).await;
            let _ = node.shutdown().now_or_never();
            node
        });
    });
}

#[test]
fn after_the_hosts_runtime_is_dropped_even_if_an_actor_holds_the_node() {
    alone(|| {
        let host = Host::new();
        for round in 1..=ROUNDS {
            Runtime::new().unwrap().block_on(async {
                let node = host.busy_node(round).await;
                node.actors().spawn(Spec::unnamed(holders(&node))).await.unwrap();
            });
            host.assert_as_at_first();
        }
    });
}

#[test]
fn after_a_start_that_fails_at_any_stage() {
    alone(|| {
        let host = Host::new();
        let fails = |builder: Builder, is_expected: fn(&Error) -> bool| {
            host.leaves_nothing(async {
                let error = builder.start().await.unwrap_err();
                assert!(is_expected(&error), "{error:?}");
            });
        };
        let with = |change: &dyn Fn(&mut Config)| {
            let mut config = host.config();
            change(&mut config);
            application::describe(config, &host.lent)
        };
        let file = host.folder.path().join("file");
        fs::write(&file, "").unwrap();
        for _ in 0..ROUNDS {
            fails(with(&|it| it.cluster.shards = 0), |it| matches!(it, Error::Config(_)));
            fails(with(&|it| it.node.data_dir = file.clone()), |it| {
                matches!(it, Error::Storage(_))
            });
            let twice = host.node().queue(QueueSpec::<u64>::new("chores"));
            fails(twice, |it| it.to_string().contains("chores"));
            let refusing = host.node().on_start(async |_| Err::<(), _>("no licence"));
            fails(refusing, |it| matches!(it, Error::Application(why) if why == "no licence"));

            host.leaves_nothing(async {
                let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
                let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
                for taken in [tcp.local_addr().unwrap(), udp.local_addr().unwrap()] {
                    let error = with(&|it| it.node.listen = taken).start().await.unwrap_err();
                    assert!(matches!(error, Error::Listen(_)), "{error:?}");
                }
            });
        }
    });
}

#[test]
fn after_a_start_that_runs_out_of_descriptors_at_any_point() {
    alone(|| {
        let (host, usual) = (Host::new(), getrlimit(Resource::Nofile));
        host.leaves_nothing(async { host.busy_node(1).await.shutdown().await.unwrap() });
        let mut failures = 0;
        for limit in 0..200 {
            let mut has_started = false;
            host.leaves_nothing(async {
                setrlimit(Resource::Nofile, Rlimit { current: Some(limit), ..usual }).unwrap();
                let started = host.node().start().await;
                setrlimit(Resource::Nofile, usual).unwrap();
                match started {
                    Ok(node) => has_started = node.abort().await.is_ok(),
                    Err(error) => assert!(error.to_string().contains("open files"), "{error}"),
                }
            });
            if has_started {
                break;
            }
            failures += 1;
        }
        assert!((10..200).contains(&failures), "{failures} starts failed");
        // None of them took the data for damaged.
        host.leaves_nothing(async { host.busy_node(2).await.shutdown().await.unwrap() });
    });
}

#[test]
fn after_a_start_that_is_given_up_whether_or_not_it_would_have_failed() {
    alone(|| {
        let host = Host::new();
        for patience in [0, 1, 4, 16, 64].map(Duration::from_millis) {
            host.leaves_nothing(async {
                drop(timeout(patience, host.node().start()).await);
            });
        }
        host.leaves_nothing(async {
            let holder = host.busy_node(1).await;
            // It waits a while for the folder, and then fails with nobody to tell.
            assert!(host.node().start().now_or_never().is_none());
            assert!(matches!(host.node().start().await, Err(Error::Storage(_))));
            holder.shutdown().await.unwrap();
        });
    });
}

#[test]
fn after_local_actors_end_with_the_hosts_runtime() {
    alone(|| {
        let host = Host::new();
        for _ in 0..ROUNDS {
            Runtime::new().unwrap().block_on(async {
                let actors = Actors::start(actor::Config::default()).unwrap();
                let actor = actors.spawn(Spec::new("local", holders(&host.lent))).await.unwrap();
                actor.tell(Add(1)).await.unwrap();
            });
            host.assert_as_at_first();
        }
    });
}

#[test]
fn after_an_actor_has_started_an_arbiter_of_its_own() {
    alone(|| {
        let host = Host::new();
        host.leaves_nothing(async {
            let actors = Actors::start(host.config().actors).unwrap();
            let actor = actors.spawn(Spec::unnamed(holders(&host.lent))).await.unwrap();
            actor.ask(Run(|| drop(actix::Arbiter::new()))).await.unwrap();
            actors.shutdown().await;
            (actors, actor)
        });
    });
}
