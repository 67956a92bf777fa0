//! A node in a host application.

mod application;
#[cfg(target_os = "linux")]
mod leftovers;
#[cfg(target_os = "linux")]
mod manners;
#[cfg(target_os = "linux")]
mod process;

use greenroom::{Config, Node, entity::Durable};

use self::application::{Add, Counter, PATIENCE};

/// All that a host has to write.
async fn count_to_two() -> Result<u64, Box<dyn std::error::Error>> {
    let (mut config, folder) = (Config::default(), tempfile::tempdir()?);
    config.node.data_dir = folder.path().into();
    config.node.listen.set_port(0);
    let counters = Durable::<Counter>::named("counter").command::<Add>("add");
    let node = Node::builder(config).entity(counters).start().await?;
    node.ready(PATIENCE).await?;
    let count = node.sharded::<Durable<Counter>>("visits").ask_within(Add(2), PATIENCE).await?;
    node.shutdown().await?;
    Ok(count)
}

#[test]
fn a_node_runs_inside_tokios_main_on_many_threads() {
    #[tokio::main]
    async fn main() -> u64 {
        count_to_two().await.unwrap()
    }
    assert_eq!(main(), 2);
}

#[test]
fn a_node_runs_inside_tokios_main_on_one_thread() {
    #[tokio::main(flavor = "current_thread")]
    async fn main() -> u64 {
        count_to_two().await.unwrap()
    }
    assert_eq!(main(), 2);
}

#[test]
fn a_node_runs_inside_the_runtime_of_actix_web_and_leaves_its_system_running() {
    use actix_web::rt::System;

    let runner = System::new();
    let host = System::current();
    assert_eq!(runner.block_on(count_to_two()).unwrap(), 2);
    assert_eq!(System::current().id(), host.id());
    // The first stop decides the code.
    host.stop_with_code(7);
    assert_eq!(runner.run_with_code().unwrap(), 7);
}

#[test]
fn a_start_outside_any_runtime_is_an_error_that_says_so() {
    let folder = tempfile::tempdir().unwrap();
    let starting = Node::builder(application::config(folder.path())).start();
    let error = futures_util::FutureExt::now_or_never(starting).unwrap().unwrap_err();
    assert!(error.to_string().contains("inside a tokio runtime"), "{error}");
}
