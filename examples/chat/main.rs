//! A WebSocket chat on three nodes, which loses and repeats no line when one of them dies.
//!
//! ```sh
//! cargo run --example chat -- 1    # then 2 and 3, each in a terminal of its own
//! ```
//!
//! Open <http://127.0.0.1:8101/> in two windows, and end any node. It authenticates nobody.

mod room;
mod session;
#[cfg(test)]
mod tests;

use axum::{BoxError, Router, response::Html, routing::get};
use greenroom::{Config, Node};
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let number = std::env::args().nth(1).and_then(|it| it.parse::<u16>().ok());
    let number = number.filter(|it| (1..=3).contains(it)).ok_or("say which node: 1, 2 or 3")?;
    let mut config = Config::default();
    config.cluster.seeds = (7101..=7103).map(|port| format!("127.0.0.1:{port}")).collect();
    config.cluster.bootstrap_expect = 3;
    config.node.name = format!("chat-{number}").parse()?;
    config.node.data_dir.push(format!("chat-{number}"));
    config.node.listen.set_port(7100 + number);

    let listener = TcpListener::bind(("127.0.0.1", 8100 + number)).await?;
    let node = Node::builder(config).entity(room::entity()).start().await?;
    tokio::select! {
        served = axum::serve(listener, app(node.clone())) => Ok(served?),
        stopped = node.stopped() => Ok(stopped?),
    }
}

fn app(node: Node) -> Router {
    Router::new()
        .route("/", get(Html(include_str!("page.html"))))
        .route("/rooms/{room}", get(session::open))
        .with_state(node)
}
