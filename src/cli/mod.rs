//! The commands, for any application: to run a node, and to operate a cluster.
//!
//! Data goes to standard output, and all else to standard error. The exit code is 0 for success,
//! 1 for a failure, and 2 for bad usage or configuration.

mod backup;
mod cache;
mod call;
#[cfg(all(unix, feature = "sim"))]
mod chaos;
mod client;
mod config;
mod demo;
mod drain;
mod failure;
mod input;
mod logs;
mod node;
mod output;
mod parked;
mod plan;
mod ready;
mod recover;
mod scaling;
mod signals;
mod status;
mod stderr;
mod workflow;

use std::{fmt, process::ExitCode};

use axum::Router;
use clap::{CommandFactory, FromArgMatches, Parser};

use self::{failure::Failure, node::NodeSetup};
use crate::node::{Builder, Node};

/// An application's command line.
///
/// ```no_run
/// use greenroom::{
///     actor::{Async, AsyncActor, AsyncHandler, Ctx},
///     cli::App,
///     entity::ShardedSpec,
///     remote::Protocol,
/// };
///
/// struct Cart(Vec<String>);
///
/// #[derive(actix::Message, serde::Serialize, serde::Deserialize)]
/// #[rtype(usize)]
/// struct Add {
///     item: String,
/// }
///
/// impl AsyncActor for Cart {}
///
/// impl AsyncHandler<Add> for Cart {
///     async fn handle(&mut self, add: Add, _: &mut Ctx<Self>) -> usize {
///         self.0.push(add.item);
///         self.0.len()
///     }
/// }
///
/// // `shop node` runs a node; `shop call cart/7 add '{"item": "tea"}'` calls it.
/// fn main() -> std::process::ExitCode {
///     let protocol = Protocol::new("cart").message::<Add>("add");
///     let carts = ShardedSpec::new(protocol, |_| Async::new(Cart(Vec::new())));
///     App::new("shop", "1.0.0").hosts(|node| node.sharded(carts)).run()
/// }
/// ```
#[must_use]
pub struct App {
    name: &'static str,
    version: &'static str,
    setup: NodeSetup,
}

impl App {
    /// An application whose nodes host only the cache. Help and messages use its `name`.
    pub fn new(name: &'static str, version: &'static str) -> Self {
        Self { name, version, setup: NodeSetup::default() }
    }

    /// Describes the node that the `node` command starts. Its [`on_start`](Builder::on_start) steps
    /// end before it answers HTTP.
    pub fn hosts(mut self, describe: impl FnOnce(Builder) -> Builder + 'static) -> Self {
        self.setup.descriptions.push(Box::new(describe));
        self
    }

    /// Serves the application's own routes at `http.listen`, beside the API and the dashboard.
    ///
    /// They get the server's TLS, its limits on connections and its graceful stop, and may stream
    /// or upgrade to WebSockets. They get neither the token nor the limits on requests. A route
    /// that the API has too, such as `GET /`, or a fallback keeps the node from starting.
    ///
    /// ```no_run
    /// use axum::{Router, routing::get};
    /// use greenroom::cli::App;
    ///
    /// App::new("shop", "1.0.0")
    ///     .routes(|node| Router::new().route("/name", get(node.name().to_string())))
    ///     .run();
    /// ```
    pub fn routes(mut self, routes: impl FnOnce(Node) -> Router + 'static) -> Self {
        self.setup.routes.push(Box::new(routes));
        self
    }

    /// Runs the command that the process's arguments name. It makes its own tokio runtime, so
    /// call it from a plain `main`. `node` and `demo` log through `tracing` to standard error,
    /// unless the application has installed a subscriber.
    pub fn run(self) -> ExitCode {
        let _flush = stderr::FlushOnDrop;
        let parser = Command::command().name(self.name).version(self.version);
        let parsed = parser.try_get_matches().and_then(|it| Command::from_arg_matches(&it));
        match parsed {
            Ok(command) => self.execute(command).map_or_else(Failure::report, |()| 0.into()),
            Err(help_or_error) => {
                let _ = help_or_error.print();
                ExitCode::from(if help_or_error.use_stderr() { 2 } else { 0 })
            }
        }
    }

    fn execute(self, command: Command) -> Result<(), Failure> {
        if tokio::runtime::Handle::try_current().is_ok() {
            return Err(Failure::failed("App::run makes its own runtime: remove #[tokio::main]"));
        }
        let runtime = tokio::runtime::Runtime::new()
            .map_err(|error| Failure::failed(format!("cannot start threads: {error}")))?;
        let outcome = runtime.block_on(async {
            match command {
                Command::Node(arguments) => node::run(arguments, self.setup).await,
                Command::Status(arguments) => status::run(arguments).await,
                Command::Ready(options) => ready::run(options).await,
                Command::Cache(arguments) => cache::run(arguments).await,
                Command::Call(arguments) => call::run(arguments).await,
                Command::Scaling(arguments) => scaling::run(arguments).await,
                Command::Plan(arguments) => plan::run(arguments).await,
                Command::Drain(arguments) => drain::run(arguments).await,
                Command::Workflow(arguments) => workflow::run(arguments).await,
                Command::Parked(arguments) => parked::run(arguments).await,
                Command::Backup(arguments) => backup::backup(arguments).await,
                Command::Restore(arguments) => backup::restore(arguments).await,
                Command::Recover(command) => recover::run(command).await,
                Command::Config(command) => config::run(command),
                Command::Demo(arguments) => demo::run(arguments).await,
                #[cfg(all(unix, feature = "sim"))]
                Command::Chaos(arguments) => chaos::run(arguments).await,
            }
        });
        // A name lookup that hangs must not keep the process.
        runtime.shutdown_background();
        outcome
    }
}

impl fmt::Debug for App {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("App").field("name", &self.name).finish_non_exhaustive()
    }
}

/// Run and operate a cluster of supervised actors
#[derive(Parser)]
enum Command {
    /// Run one node, until SIGTERM or Ctrl-C
    Node(node::Arguments),
    /// Show the cluster's health, nodes and pools, or check it against limits
    Status(status::Arguments),
    /// Exit 0 if the node is ready for traffic, and otherwise say why not
    Ready(client::Options),
    /// Read and write the cluster's cache
    Cache(cache::Arguments),
    /// Send a message to a pool or a sharded actor, and print the reply
    Call(call::Arguments),
    /// Explain the architect's decisions, and approve its recommendations
    Scaling(scaling::Arguments),
    /// Forecast load, memory and nodes
    Plan(plan::Arguments),
    /// Move everything off a node, and remove it from the cluster
    Drain(drain::Arguments),
    /// Start, signal, inspect and repair workflows
    Workflow(workflow::Arguments),
    /// List, retry and discard the messages whose handlers keep failing
    Parked(parked::Arguments),
    /// Write everything durable in a running cluster to a file
    Backup(backup::Backup),
    /// Prepare an empty data folder from a backup, to found a new cluster
    Restore(backup::Restore),
    /// Found a new cluster on what is left after a majority was lost for good
    #[command(subcommand)]
    Recover(recover::Command),
    /// Work with configuration files
    #[command(subcommand)]
    Config(config::Command),
    /// Play a tour on three nodes in this process
    Demo(demo::Arguments),
    /// Run a scenario's faults and load against real processes, and check the outcome
    #[cfg(all(unix, feature = "sim"))]
    Chaos(chaos::Arguments),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_arguments_of_any_command_clash() {
        Command::command().debug_assert();
    }
}
