//! The process is the host's: a node changes nothing that is global, and never ends it.

use std::{
    fs, panic,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use actix::prelude::*;
use greenroom::{
    Error,
    actor::{self, Actors, Exit, Spec},
};
use tokio::runtime::{Builder, Runtime};

use super::{
    application::{self, Add, Holder, Lent, PATIENCE, Run, exercise, holders},
    process::{Holdings, alone},
};

/// The signals that the process catches, and those that it ignores.
fn signals() -> Vec<String> {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let masks = status.lines().filter(|it| it.starts_with("SigCgt") || it.starts_with("SigIgn"));
    masks.map(String::from).collect()
}

#[test]
fn a_node_installs_no_signal_handler_subscriber_or_panic_hook() {
    alone(|| {
        let (panics, print) = (Arc::new(AtomicUsize::new(0)), panic::take_hook());
        let counted = panics.clone();
        let hook = Box::new(move |info: &panic::PanicHookInfo<'_>| {
            counted.fetch_add(1, SeqCst);
            print(info);
        });
        let (hooks_address, at_first) = ((&raw const *hook).addr(), signals());
        panic::set_hook(hook);
        assert_eq!(at_first.len(), 2);

        Runtime::new().unwrap().block_on(async {
            let (config, lent) = (application::config("data".as_ref()), Lent::default());
            let node = application::describe(config, &lent).start().await.unwrap();
            exercise(&node, &lent).await;
            let actor = node.actors().lookup::<Holder<Lent>>("local").unwrap();
            actor.ask(Run(|| panic!("on purpose"))).await.unwrap_err();

            assert_eq!(signals(), at_first);
            assert_eq!(panics.load(SeqCst), 1);
            let hook = panic::take_hook();
            assert_eq!((&raw const *hook).addr(), hooks_address);
            let subscriber = tracing::subscriber::NoSubscriber::default();
            tracing::subscriber::set_global_default(subscriber).expect("none was set before");
            node.shutdown().await.unwrap();
        });
    });
}

#[test]
fn a_node_that_fails_for_good_tells_its_host_and_lets_it_go_on() {
    alone(|| {
        let runtime = Runtime::new().unwrap();
        let at_first = Holdings::now();
        runtime.block_on(async {
            let mut config = application::config("data".as_ref());
            config.actors.max_restarts = 0;
            let node = application::describe(config, &Lent::default()).start().await.unwrap();
            let vital = node.actors().spawn(Spec::new("vital", holders(&())).critical()).await;
            vital.unwrap().tell(Run(|| panic!("on purpose"))).await.unwrap();
            let error = node.stopped().await.unwrap_err();
            assert!(matches!(&error, Error::Broken(why) if why.contains("vital")), "{error:?}");
        });
        at_first.assert_regained();
    });
}

#[actix::test]
async fn an_actor_that_stops_its_actix_system_stops_neither_the_host_nor_its_neighbours() {
    let mut config = actor::Config::default();
    (config.schedulers, config.ask_timeout) = (1, PATIENCE);
    let actors = Actors::start(config).unwrap();
    let actor = actors.spawn(Spec::unnamed(holders(&()))).await.unwrap();
    actor.ask(Run(|| System::current().stop_with_code(1))).await.unwrap();
    let neighbour = actors.spawn(Spec::unnamed(holders(&()))).await.unwrap();
    assert_eq!(neighbour.ask(Add(1)).await.unwrap(), 1);
    actors.shutdown().await;

    let (ran, has_run) = tokio::sync::oneshot::channel();
    System::current().arbiter().spawn_fn(|| ran.send(()).unwrap());
    has_run.await.expect("the host's arbiter still runs");
}

/// A second panic during the unwinding of a first would abort the process.
#[test]
fn destructors_that_panic_as_a_scheduler_ends_do_not_abort_the_process() {
    struct Bomb;

    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("on purpose");
        }
    }

    struct Stubborn;

    impl Actor for Stubborn {
        type Context = Context<Self>;

        fn stopping(&mut self, _: &mut Context<Self>) -> Running {
            Running::Continue
        }
    }

    alone(|| {
        Runtime::new().unwrap().block_on(async {
            let mut config = actor::Config::default();
            (config.schedulers, config.stop_timeout) = (1, PATIENCE);
            config.shutdown_timeout = Duration::from_millis(10);
            let (actors, mut armed) = (Actors::start(config).unwrap(), Vec::new());
            for _ in 0..2 {
                let spec = Spec::unnamed(holders(&Arc::new(Bomb)));
                armed.push(actors.spawn(spec).await.unwrap());
            }
            // It is asked to stop first, so the others still run when the time is up.
            actors.spawn(Spec::unnamed(|| Stubborn)).await.unwrap();
            actors.shutdown().await;
            for actor in armed {
                assert_eq!(actor.watch().await, Exit::Killed);
            }
        });
    });
}

#[test]
fn local_actors_need_no_port_and_no_disk() {
    alone(|| {
        let at_first = Holdings::now();
        Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
            let actors = Actors::start(actor::Config::default()).unwrap();
            let actor = actors.spawn(Spec::new("local", holders(&()))).await.unwrap();
            assert_eq!(actor.ask_within(Add(1), PATIENCE).await.unwrap(), 1);

            let internet = ["tcp", "tcp6", "udp", "udp6"]
                .map(|table| fs::read_to_string(format!("/proc/self/net/{table}")))
                .map(Result::unwrap_or_default)
                .concat();
            let ports: Vec<_> = (internet.lines())
                .filter_map(|line| Some(format!("socket:[{}]", line.split_whitespace().nth(9)?)))
                .collect();
            let gained = at_first.gained();
            assert!(gained.iter().any(|it| it.contains("greenroom-0")), "{gained:#?}");
            for entry in &gained {
                let is_port = ports.iter().any(|port| entry.contains(port));
                assert!(!is_port && !entry.contains("-> /"), "{entry}");
            }
            actors.shutdown().await;
        });
        assert_eq!(fs::read_dir(".").unwrap().count(), 0);
    });
}
