//! The Rust peers, and the drivers of etcd and Redis. The benchmark starts this program as one of
//! them, and gives it the orders that `work` lists.

mod actix_peer;
mod etcd;
mod kameo_peer;
#[path = "../../../rig/load.rs"]
mod load;
mod local;
mod ractor_cluster_peer;
mod ractor_peer;
mod redis;
#[path = "../../../rig/work.rs"]
mod work;

use std::time::Duration;

use tokio::runtime::{Builder, LocalOptions, Runtime};

/// How often a driver looks whether its server is up.
const POLL: Duration = Duration::from_millis(20);

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let ports: Vec<u16> = arguments.iter().skip(1).map(|it| it.parse().expect("a port")).collect();
    let orders = work::orders();
    match (arguments.first().map(String::as_str), &ports[..]) {
        (Some("actix"), []) => local::serve::<actix_peer::Actix>(orders),
        (Some("kameo"), []) => local::serve::<kameo_peer::Kameo>(orders),
        (Some("ractor"), []) => local::serve::<ractor_peer::Ractor>(orders),
        (Some("ractor_host"), &[port]) => in_task(ractor_cluster_peer::host(port)),
        (Some("ractor_caller"), &[port]) => {
            in_task(ractor_cluster_peer::call(port, orders));
        }
        (Some("etcd"), [_, ..]) => in_task(etcd::drive(ports, orders)),
        (Some("redis"), &[port]) => in_task(redis::drive(port, orders)),
        _ => panic!("there is no role {arguments:?}; run `cargo bench --bench peers`"),
    }
}

/// A task wakes faster than a future that is blocked on.
fn in_task(work: impl Future<Output = ()> + 'static) {
    let runtime = Builder::new_current_thread().enable_all().build_local(LocalOptions::default());
    runtime.unwrap().block_on(async { tokio::task::spawn_local(work).await.unwrap() });
}

fn one_thread() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}
