//! What a release has stored, every later one opens.
//!
//! `tests/fixtures/format-1` holds a data folder and an archive that [`write`] made. Never change
//! them. For a new format, add a folder: run this test with `KEEP_FIXTURE` set to its path.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use greenroom::{
    Config, Node,
    actix::Message,
    backup::Archive,
    entity::{ChangeKind, Cursor, Decide, Effects, EventSourced, Sourced, State},
};
use serde::{Deserialize, Serialize};

const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Git keeps no empty folder, so each has a file of this name in the fixture.
const PLACEHOLDER: &str = ".keep";

#[derive(Default, Serialize, Deserialize)]
struct Diary(Vec<String>);

impl State for Diary {}

impl EventSourced for Diary {
    type Event = String;

    fn apply(&mut self, line: &String) {
        self.0.push(line.clone());
    }
}

#[derive(Debug, Message, Serialize, Deserialize)]
#[rtype("Vec<String>")]
enum Entry {
    Write(String),
    Read,
    /// Leaves a reminder, and a message for the diary `other`.
    Plan,
    /// Fails while the fixture is written, so that it stays in the inbox.
    Letter,
}

thread_local! {
    /// Whether this scheduler is one of a node that writes a fixture.
    static WRITING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

impl Decide<Entry> for Diary {
    fn decide(&self, entry: Entry, effects: &mut Effects<Sourced<Self>>) -> Vec<String> {
        match entry {
            Entry::Write(line) => effects.emit(line),
            Entry::Read => {}
            Entry::Plan => {
                WRITING.set(true);
                effects.remind("later", CENTURY, Entry::Read);
                effects.send::<Sourced<Self>, _>("other", Entry::Letter);
            }
            Entry::Letter if WRITING.get() => panic!("not yet"),
            Entry::Letter => effects.emit("a letter".into()),
        }
        self.0.clone()
    }
}

fn config(folder: &Path) -> Config {
    let mut config = Config::default();
    (config.cluster.shards, config.actors.schedulers) = (2, 1);
    config.node.data_dir = folder.into();
    config.node.listen.set_port(0);
    config
}

async fn start(folder: &Path) -> Node {
    let diaries =
        Sourced::<Diary>::named("diary").command::<Entry>("entry").snapshot_every(3).feed(CENTURY);
    let node = Node::builder(config(folder)).entity(diaries).start().await.unwrap();
    node.ready(Duration::from_secs(120)).await.unwrap();
    node
}

async fn ask(node: &Node, key: &str, request: Option<&str>, entry: Entry) -> Vec<String> {
    let diary = node.sharded::<Sourced<Diary>>(key);
    let diary = request.map(|request| diary.keyed(request)).unwrap_or(diary);
    diary.ask_within(entry, Duration::from_secs(120)).await.unwrap()
}

const LINES: [&str; 5] = ["one", "two", "three", "four", "fünf"];

async fn write(fixture: &Path) {
    let node = start(&fixture.join("data")).await;
    ask(&node, "mine", None, Entry::Plan).await;
    for line in LINES {
        ask(&node, "mine", Some(line), Entry::Write(line.into())).await;
    }
    node.backup().await.unwrap().save(fixture.join("backup")).await.unwrap();
    node.shutdown().await.unwrap();
}

async fn check(folder: &Path) {
    let node = start(folder).await;
    assert_eq!(ask(&node, "mine", Some("two"), Entry::Write("two".into())).await, ["one"]);
    assert_eq!(ask(&node, "mine", None, Entry::Read).await, LINES);
    let (diaries, mut cursor, mut feed) =
        (node.entities::<Sourced<Diary>>(), Cursor::default(), Vec::new());
    let all_there = async {
        while feed.len() <= LINES.len() {
            feed.extend(diaries.feed(&mut cursor).await.unwrap());
        }
    };
    tokio::time::timeout(Duration::from_secs(120), all_there).await.expect("the letter arrives");
    feed.sort_by_key(|change| change.key.clone());
    assert!(
        feed.iter()
            .map(|change| change.kind.clone())
            .eq(LINES.into_iter().chain(["a letter"]).map(|line| ChangeKind::Event(line.into())))
    );
    node.shutdown().await.unwrap();
}

/// Leaves out most of the 64 MiB of zeros that a journal reserves after its end.
fn contents(file: &Path) -> Vec<u8> {
    const PAGE: usize = 4096;
    let mut bytes = fs::read(file).unwrap();
    let unused = bytes.rchunks_exact(PAGE).take_while(|page| **page == [0; PAGE]).count();
    bytes.truncate(bytes.len() - unused.saturating_sub(1) * PAGE);
    bytes
}

fn copy(from: &Path, to: &Path, is_fixture: bool) {
    fs::create_dir_all(to).unwrap();
    let entries: Vec<_> = fs::read_dir(from).unwrap().map(Result::unwrap).collect();
    if entries.is_empty() && is_fixture {
        fs::write(to.join(PLACEHOLDER), "").unwrap();
    }
    for entry in entries.iter().filter(|entry| entry.file_name() != PLACEHOLDER) {
        match entry.path().is_dir() {
            true => copy(&entry.path(), &to.join(entry.file_name()), is_fixture),
            false => fs::write(to.join(entry.file_name()), contents(&entry.path())).unwrap(),
        }
    }
}

async fn opens_whole(fixture: &Path) {
    let scratch = tempfile::tempdir().unwrap();
    let (opened, restored) = (scratch.path().join("opened"), scratch.path().join("restored"));
    copy(&fixture.join("data"), &opened, false);
    check(&opened).await;
    Archive::open(fixture.join("backup")).await.unwrap().restore(&config(&restored)).await.unwrap();
    check(&restored).await;
}

#[tokio::test]
async fn what_this_release_stores_opens_whole() {
    let fixture = tempfile::tempdir().unwrap();
    write(fixture.path()).await;
    if let Some(keep) = std::env::var_os("KEEP_FIXTURE") {
        copy(fixture.path(), &PathBuf::from(keep), true);
    }
    opens_whole(fixture.path()).await;
}

#[tokio::test]
async fn the_first_format_opens_whole() {
    opens_whole(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1")).await;
}
