//! The nodes: the sample application, and a durable entity whose writes are heavy.
//!
//! Three nodes take small writes so fast that no sender beside them could offer ten times as many.
//! Each of these puts 64 KiB through the log, which also loads the thread of Raft and gossip most.

use std::process::ExitCode;

use bytes::Bytes;
use greenroom::{
    actix::Message,
    cli::App,
    demo,
    entity::{Command, Durable, Effects, State},
};
use serde::{Deserialize, Serialize};

const TEXT_BYTES: usize = 64 * 1024;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Document {
    edits: u64,
    text: Bytes,
}

impl State for Document {}

/// Replies with the number of edits, as [`Count`] does.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Edit {}

#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Count {}

impl Command<Edit> for Document {
    fn handle(&mut self, _: Edit, _: &mut Effects<Durable<Self>>) -> u64 {
        self.edits += 1;
        // Random, so that nothing compresses it.
        let mut text = vec![0; TEXT_BYTES];
        fastrand::Rng::with_seed(self.edits).fill(&mut text);
        self.text = text.into();
        self.edits
    }
}

impl Command<Count> for Document {
    fn handle(&mut self, _: Count, _: &mut Effects<Durable<Self>>) -> u64 {
        self.edits
    }
}

pub fn run() -> ExitCode {
    let documents =
        || Durable::<Document>::named("document").command::<Edit>("edit").command::<Count>("count");
    let app = App::new("overload", "0").hosts(move |node| demo::describe(node).entity(documents()));
    app.run()
}
