//! `node`: runs one node until it is told to stop.

use std::{path::PathBuf, pin::pin, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{App, Failure, Start, config, logs, signals::Signals};
use crate::{
    http::{self, BindError, Server},
    node::{HttpConfig, Node},
};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The node's settings. With none it is a cluster of one, on loopback
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub(super) async fn run(arguments: Arguments, app: App) -> Result<(), Failure> {
    let config = config::load(arguments.config.as_deref())?;
    logs::configure(&config.log);
    let mut signals = Signals::catch()?;
    // First, so that a node that could never answer is not admitted to a cluster.
    let server = listen(&config.http).await?;
    let builder = app.descriptions.into_iter().fold(Node::builder(config), |it, add| add(it));
    let node = builder.start().await?;

    let stopping = CancellationToken::new();
    let mut life = pin!(async {
        let served = serve(&node, app.starts, server, &stopping).await;
        node.shutdown().await?;
        served.inspect(|()| tracing::info!("the node has stopped"))
    });
    let insisted = async {
        signals.next().await;
        tracing::info!("stopping: answering open requests, then handing over");
        stopping.cancel();
        signals.next().await;
    };
    tokio::select! {
        biased;
        outcome = &mut life => outcome,
        () = insisted => Err(Failure::failed("a second signal cut the hand-over short")),
    }
}

async fn listen(config: &HttpConfig) -> Result<Server, Failure> {
    #[cfg(unix)]
    allow_files(config.connections_max as u64 * 2);
    Server::bind(config).await.map_err(|error| match error {
        BindError::Tls(cause) => Failure::Usage(cause),
        BindError::Listen(..) => Failure::failed(error),
    })
}

/// Many systems start a process with 1,024, and let it ask for more.
#[cfg(unix)]
fn allow_files(wanted: u64) {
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
    starts: Vec<Start>,
    server: Server,
    stopping: &CancellationToken,
) -> Result<(), Failure> {
    let stop = async || drop(stopping.run_until_cancelled(node.stopped()).await);
    for start in starts {
        tokio::select! {
            biased;
            () = stop() => return Ok(()),
            started = start(node.clone()) => started.map_err(|error| {
                Failure::failed(format!("the application did not start: {error}"))
            })?,
        }
    }
    let (name, cluster, peers) = (node.name(), &node.config().cluster.name, node.address());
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
        () = server.serve(http::router(node.clone()), stop()) => Ok(()),
        never = announce => never,
    }
}
