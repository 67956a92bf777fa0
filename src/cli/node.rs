//! `node`: runs one node until it is told to stop.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    pin::pin,
    time::Duration,
};

use axum::{Extension, Router};
use tokio_util::sync::CancellationToken;

use super::{
    Failure, config, logs,
    signals::{self, Signals},
    stderr,
};
use crate::{
    actor::Exit,
    config::HttpConfig,
    http::{self, BindError, DroppedLogLines, Server},
    node::{Builder, Node, StartSteps},
};

type Routes = Box<dyn FnOnce(Node) -> Router>;

/// What an application adds to its nodes.
#[derive(Default)]
pub(super) struct NodeSetup {
    pub(super) descriptions: Vec<Box<dyn FnOnce(Builder) -> Builder>>,
    pub(super) routes: Vec<Routes>,
}

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The node's settings. With none it is a cluster of one, on loopback
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub(super) async fn run(arguments: Arguments, setup: NodeSetup) -> Result<(), Failure> {
    signals::survive_other_signals()?;
    let dropped = stderr::write_in_background(logs::gap_line)
        .map_err(|error| Failure::failed(format!("cannot start threads: {error}")))?;
    let config = config::load(arguments.config.as_deref())?;
    logs::configure(&config.log);
    // The store's tables panic without a working directory, and a deployment may have deleted that.
    if std::env::current_dir().is_err() && config.node.data_dir.is_absolute() {
        let _ = std::env::set_current_dir("/");
    }
    let mut signals = Signals::catch()?;
    // First, so that a node that could never answer is not admitted to a cluster.
    let server = listen(&config.http).await?;
    let mut builder = setup.descriptions.into_iter().fold(Node::builder(config), |it, add| add(it));
    // The `on_start` steps run in `serve`, where a signal can cut them short.
    let starts = std::mem::take(&mut builder.starts);
    let node = tokio::select! {
        biased;
        node = builder.start() => node?,
        // It leads nothing yet, and its folder survives an end at any point.
        signalled = signals.next_outcome() => {
            tracing::info!("stopping before the node has started");
            return signalled;
        }
    };

    let stopping = CancellationToken::new();
    let mut running = pin!(async {
        let served = serve(&node, starts, setup.routes, server, dropped, &stopping).await;
        node.shutdown().await?;
        served?;
        tracing::info!("the node has stopped");
        Ok::<(), Failure>(())
    });
    let mut signalled = Ok(());
    let second_signal = async {
        signalled = signals.next_outcome().await;
        tracing::info!("stopping: answering open requests, then handing over");
        stopping.cancel();
        signals.repeated().await;
    };
    tokio::select! {
        biased;
        outcome = &mut running => outcome?,
        () = second_signal => return Err(Failure::failed("a second signal cut the hand-over short")),
    }
    signalled
}

async fn listen(config: &HttpConfig) -> Result<Server, Failure> {
    #[cfg(unix)]
    raise_file_limit(config.connections_max.max(HttpConfig::default().connections_max) as u64 * 2);
    Server::bind(config).await.map_err(|error| match error {
        BindError::Tls(cause) => Failure::Usage(cause),
        BindError::Listen(..) => Failure::failed(error),
    })
}

/// Many systems start a process with 1,024 open files, and let it ask for more.
#[cfg(unix)]
fn raise_file_limit(wanted: u64) {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.map_or(wanted, |maximum| maximum.min(wanted));
    if current.is_some_and(|current| current < wanted) {
        // If it is refused, the server takes fewer connections and says so.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

/// Ends before the hand-over begins, so that no request that was accepted finds its actor gone.
async fn serve(
    node: &Node,
    starts: StartSteps,
    routes: Vec<Routes>,
    server: Server,
    dropped: DroppedLogLines,
    stopping: &CancellationToken,
) -> Result<(), Failure> {
    let stop = async || drop(stopping.run_until_cancelled(node.stopped()).await);
    tokio::select! {
        biased;
        () = stop() => return Ok(()),
        started = starts.run(node) => started?,
    }
    let own = routes.into_iter().map(|routes| routes(node.clone()));
    let router = merge(http::router(node.clone()).layer(Extension(dropped)), own.collect())?;
    let name = node.name();
    let cluster = &node.config().cluster.name;
    let peers = node.address();
    let http = server.address();
    tracing::info!(node = %name, ?cluster, %peers, %http, "listening");
    let scheme = if node.config().http.tls_certificate_file.is_some() { "https" } else { "http" };
    tracing::info!("the dashboard is at {scheme}://{http}/");
    let announce = async {
        if node.ready(Duration::MAX).await.is_ok() {
            tracing::info!("the node is ready");
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        () = server.serve(router, stop()) => Ok(()),
        never = announce => never,
    }
}

/// axum tells of a clash only by a panic.
fn merge(api: Router, own: Vec<Router>) -> Result<Router, Failure> {
    catch_unwind(AssertUnwindSafe(|| own.into_iter().fold(api, Router::merge))).map_err(|panic| {
        Failure::failed(format!(
            "the application's routes clash: axum {}\n  help: the API has `/` and the fallback; \
             nest yours under a prefix, or embed the node in a server of your own",
            Exit::from_panic(&*panic)
        ))
    })
}

#[cfg(test)]
mod tests {
    use axum::routing::get;

    use super::*;

    #[test]
    fn a_route_that_the_api_has_too_is_refused() {
        let route = |path| Router::new().route(path, get("text"));
        assert!(merge(route("/"), vec![route("/seats"), route("/{id}")]).is_ok());
        assert!(merge(route("/"), vec![route("/seats"), route("/")]).is_err());
    }
}
