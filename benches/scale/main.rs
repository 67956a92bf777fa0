//! One whole application, how cost grows with size, and what a node costs at rest. Exits 1 if a
//! figure misses its goal. It needs Linux.
//!
//! `cargo bench --bench scale -- [rooms] [actors] [messages] [shards] [nodes] [idle] [sampling]`

mod game;
mod growth;
mod overhead;
#[path = "../rig/mod.rs"]
mod rig;
mod rooms;
#[path = "../shared/mod.rs"]
mod shared;

use std::process::ExitCode;

fn main() -> ExitCode {
    if shared::is_node() {
        return rig::node::run(game::APPLICATION);
    }
    shared::play(&[
        ("rooms", rooms::play),
        ("actors", growth::actors),
        ("messages", growth::messages),
        ("shards", growth::shards),
        ("nodes", growth::nodes),
        ("idle", overhead::idle),
        ("sampling", overhead::sampling),
    ])
}
