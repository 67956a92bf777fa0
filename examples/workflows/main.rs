//! Six workflows, one in each module, with the commands of a node that hosts them.
//!
//! ```sh
//! cargo run --example workflows -- node
//! cargo run --example workflows -- workflow start order 17 '{"fail_at": "fulfil"}' --wait
//! cargo run --example workflows -- workflow history order 17
//! cargo test --example workflows
//! ```

mod approval;
mod escalation;
mod fan_out;
mod order;
mod subscription;
mod webhook;

use std::{process::ExitCode, time::Duration};

use greenroom::cli::App;

const DAY: Duration = Duration::from_secs(24 * 3600);

fn main() -> ExitCode {
    let parts = [
        approval::describe,
        escalation::describe,
        fan_out::describe,
        order::describe,
        subscription::describe,
    ];
    let tell = |request: webhook::Request| {
        eprintln!("when {} has signed: POST {}", request.signer, request.callback)
    };
    App::new("workflows", "0")
        .hosts(move |node| {
            parts.iter().fold(webhook::describe(node, tell), |node, part| part(node))
        })
        .run()
}

/// Three simulated nodes.
#[cfg(test)]
fn cluster(
    describe: impl Fn(greenroom::Builder) -> greenroom::Builder + 'static,
) -> greenroom::sim::Cluster {
    greenroom::sim::Cluster::new(7, 3, move |mut config| {
        config.cluster.shards = 4;
        describe(greenroom::Node::builder(config))
    })
}
