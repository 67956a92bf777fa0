//! Calls between two nodes on real threads and sockets, where schedulers hold back what they send.

use std::{sync::mpsc, time::Duration};

use actix::prelude::*;
use futures_util::future::join_all;
use greenroom::{
    Config, Node,
    actor::{Address, Spec},
    remote::Protocol,
};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// Longer than any loaded machine stalls.
const PATIENCE: Duration = Duration::from_secs(60);

/// Passes on the notes that it gets, and runs what it is sent.
struct Scribe(UnboundedSender<Note>);

impl Actor for Scribe {
    type Context = Context<Self>;
}

#[derive(Debug, Message, Serialize, Deserialize)]
#[rtype("()")]
struct Note {
    sender: usize,
    number: u64,
    padding: String,
}

impl Note {
    /// Some are too long to share a message, and a few too long for one frame.
    fn new(sender: usize, number: u64) -> Self {
        let bytes = match number % 1000 {
            500 => 3000,
            999 => 100_000,
            _ => 0,
        };
        Self { sender, number, padding: "x".repeat(bytes) }
    }
}

impl Handler<Note> for Scribe {
    type Result = ();

    fn handle(&mut self, note: Note, _: &mut Context<Self>) {
        self.0.send(note).unwrap();
    }
}

type Script = Box<dyn FnOnce(&mut Context<Scribe>) + Send>;

#[derive(Message)]
#[rtype("()")]
struct Run(Script);

impl Handler<Run> for Scribe {
    type Result = ();

    fn handle(&mut self, Run(script): Run, ctx: &mut Context<Self>) {
        script(ctx);
    }
}

/// Two nodes, each with a scribe on each of its two schedulers.
struct Pair {
    nodes: Vec<Node>,
    notes: UnboundedReceiver<Note>,
    _folder: TempDir,
}

impl Pair {
    async fn start() -> Self {
        let (folder, (noted, notes)) = (TempDir::new().unwrap(), unbounded_channel());
        let mut nodes = Vec::<Node>::new();
        for name in ["a", "b"] {
            let mut config = Config::standalone(folder.path().join(name));
            config.node.name = name.parse().unwrap();
            config.cluster.shards = 1;
            config.cluster.lease = Duration::from_secs(5);
            config.cluster.seeds = nodes.iter().map(|it| it.address().to_string()).collect();
            config.cluster.bootstrap_expect = if nodes.is_empty() { 1 } else { 2 };
            (config.actors.schedulers, config.actors.ask_timeout) = (2, PATIENCE);
            let protocol = Protocol::<Scribe>::new("scribe").message::<Note>("note");
            let node = Node::builder(config).protocol(protocol).start().await.unwrap();
            for index in 0..2 {
                let noted = noted.clone();
                let spec = Spec::new(index.to_string(), move || Scribe(noted.clone()));
                node.actors().spawn(spec.scheduler(index)).await.unwrap();
            }
            nodes.push(node);
        }
        let mut pair = Self { nodes, notes, _folder: folder };
        pair.far().ask(Note::new(0, 0)).await.unwrap();
        pair.next().await;
        pair
    }

    fn local(&self, node: usize, scheduler: usize) -> Address<Scribe> {
        self.nodes[node].actors().lookup(&scheduler.to_string()).unwrap()
    }

    /// The second node's first scribe, from the first node.
    fn far(&self) -> Address<Scribe> {
        self.nodes[0].remote(self.nodes[1].name(), "0")
    }

    async fn next(&mut self) -> Note {
        tokio::time::timeout(PATIENCE, self.notes.recv()).await.expect("no note came").unwrap()
    }

    async fn end(self) {
        join_all(self.nodes.iter().map(Node::abort)).await.into_iter().for_each(Result::unwrap);
    }
}

#[tokio::test]
async fn tells_from_two_schedulers_and_a_task_all_arrive_once_and_in_order() {
    const EACH: u64 = 10_000;
    let mut pair = Pair::start().await;
    let write = |sender, far: Address<Scribe>| async move {
        for number in 0..EACH {
            far.tell(Note::new(sender, number)).await.unwrap();
        }
    };
    for sender in 0..2 {
        let writing = write(sender, pair.far());
        let run = Run(Box::new(|ctx| _ = ctx.spawn(fut::wrap_future(writing))));
        assert!(pair.local(0, sender).try_tell(run).is_ok());
    }
    tokio::spawn(write(2, pair.far()));

    let mut expected = [0; 3];
    while expected != [EACH; 3] {
        let Note { sender, number, .. } = pair.next().await;
        assert_eq!(number, expected[sender], "from sender {sender}");
        expected[sender] += 1;
    }
    pair.end().await;
}

#[tokio::test]
async fn a_tell_leaves_though_its_handler_then_blocks() {
    let mut pair = Pair::start().await;
    let ((release, released), far) = (mpsc::channel::<()>(), pair.far());
    let tell_and_block = Run(Box::new(move |_| {
        far.try_tell(Note::new(0, 1)).unwrap();
        let _ = released.recv();
    }));
    assert!(pair.local(0, 0).try_tell(tell_and_block).is_ok());
    assert_eq!(pair.next().await.number, 1);
    drop(release);
    pair.end().await;
}

#[tokio::test]
async fn a_reply_leaves_though_the_next_handler_blocks() {
    let pair = Pair::start().await;
    let (scribe, far) = (pair.local(1, 0), pair.far());
    let block = || {
        let (release, released) = mpsc::channel::<()>();
        assert!(scribe.try_tell(Run(Box::new(move |_| _ = released.recv()))).is_ok());
        release
    };
    let until_depth = async |depth| {
        while scribe.mailbox_depth() != Some(depth) {
            tokio::task::yield_now().await;
        }
    };
    // The first reply after a pause is not held back, so there are two.
    let mut blocked = block();
    for number in 1..=2 {
        tokio::time::timeout(PATIENCE, until_depth(0)).await.unwrap();
        let asked = tokio::spawn(far.ask(Note::new(0, number)));
        tokio::time::timeout(PATIENCE, until_depth(1)).await.unwrap();
        drop(std::mem::replace(&mut blocked, block()));
        asked.await.unwrap().unwrap();
    }
    drop(blocked);
    pair.end().await;
}
