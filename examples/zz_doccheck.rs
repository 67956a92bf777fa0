#![allow(warnings)]
fn main(){}
mod README_md_1 {
use greenroom::prelude::*;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
struct Seat {
    holder: Option<String>,
}

impl State for Seat {}

#[derive(Message, Serialize, Deserialize)]
#[rtype(bool)]
struct Reserve(String);

impl Command<Reserve> for Seat {
    fn handle(&mut self, Reserve(name): Reserve, _: &mut Effects<Durable<Self>>) -> bool {
        *self.holder.get_or_insert(name.clone()) == name
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let config = Config::standalone(&folder);
    let seats = Durable::<Seat>::named("seat").command::<Reserve>("reserve");
    let node = Node::builder(config).entity(seats).start().await?;
    node.ready(std::time::Duration::from_secs(30)).await?;

    let seat = node.sharded::<Durable<Seat>>("12A");
    assert!(seat.ask(Reserve("first".into())).await?);
    assert!(!seat.ask(Reserve("second".into())).await?);
    Ok(node.shutdown().await?)
}

}
mod docs_topics_md_2 {
fn main(){
async fn follow(node: &greenroom::Node) -> Result<(), greenroom::topic::Error> {
    let prices = node.topic::<u32>("prices/tea");
    let mut subscription = prices.subscribe().await?;
    prices.publish(&420).await?;

    while let Some(item) = subscription.recv().await {
        match item {
            Ok(price) => println!("tea costs {price}"),
            Err(gap) => println!("some prices were missed: {gap}"),
        }
    }
    Ok(())
}
}
}
mod docs_topics_md_3 {
fn main(){
use greenroom::{actix::prelude::*, topic::{Gap, Topic}};

struct Board {
    prices: Topic<u32>,
    shown: Option<u32>,
}

impl Actor for Board {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let subscribing = self.prices.subscribe().into_actor(self);
        ctx.wait(subscribing.map(|result, _, ctx| match result {
            Ok(subscription) => _ = ctx.add_stream(subscription),
            Err(_) => ctx.stop(),
        }));
    }
}

impl StreamHandler<Result<u32, Gap>> for Board {
    fn handle(&mut self, item: Result<u32, Gap>, _: &mut Context<Self>) {
        self.shown = item.ok();
    }
}
}
}
mod docs_entities_md_4 {
fn main(){
use std::time::Duration;

use greenroom::{
    Config, Node,
    actix::Message,
    entity::{Cursor, Decide, Effects, EventSourced, Sourced, State},
};
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
struct Account {
    balance: i64,
}

impl State for Account {}

impl EventSourced for Account {
    type Event = i64;

    fn apply(&mut self, amount: &i64) {
        self.balance += amount;
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype("()")]
struct Deposit(u32);

#[derive(Message, Serialize, Deserialize)]
#[rtype(bool)]
struct Pay(String, u32);

impl Decide<Deposit> for Account {
    fn decide(&self, Deposit(amount): Deposit, effects: &mut Effects<Sourced<Self>>) {
        effects.emit(amount.into());
    }
}

impl Decide<Pay> for Account {
    fn decide(&self, Pay(to, amount): Pay, effects: &mut Effects<Sourced<Self>>) -> bool {
        let is_covered = self.balance >= amount.into();
        if is_covered {
            effects.emit(-i64::from(amount));
            effects.send::<Sourced<Account>, _>(&to, Deposit(amount));
        }
        is_covered
    }
}

async fn run(config: Config) -> Result<(), Box<dyn std::error::Error>> {
    let accounts = Sourced::<Account>::named("account")
        .command::<Deposit>("deposit")
        .command::<Pay>("pay")
        .feed(Duration::from_secs(24 * 3600));
    let node = Node::builder(config).entity(accounts).start().await?;

    let shop = node.sharded::<Sourced<Account>>("shop");
    shop.keyed("invoice-17").ask(Deposit(100)).await?;
    shop.ask(Pay("supplier".into(), 40)).await?;

    let mut cursor = Cursor::default();
    for change in node.entities::<Sourced<Account>>().feed(&mut cursor).await? {
        println!("{} #{}: {:?}", change.key, change.sequence, change.kind);
    }
    Ok(())
}
}
}
mod docs_architect_md_5 {
fn main(){
use greenroom::actor::{self, AsyncActor, AsyncHandler, Ctx};

struct Recorder {
    frames: Vec<u8>,
}

#[derive(actix::Message)]
#[rtype("()")]
struct Frame(Vec<u8>);

impl AsyncActor for Recorder {}

impl AsyncHandler<Frame> for Recorder {
    async fn handle(&mut self, Frame(frame): Frame, _: &mut Ctx<Self>) {
        self.frames.extend(frame);
        actor::report_state(self.frames.capacity());
        actor::report_buffer("frames", self.frames.len());
    }
}
}
}
mod docs_architect_md_6 {
fn main(){
use greenroom::{
    BoxError, Config, Node, NodeName,
    architect::{Provision, Provisioner},
};

struct Cloud;

impl Provisioner for Cloud {
    async fn add(&self, order: &Provision) -> Result<(), BoxError> {
        println!("start {} with the seeds {:?}", order.node, order.seeds);
        Ok(())
    }

    async fn remove(&self, order: &Provision) -> Result<(), BoxError> {
        println!("release {}", order.node);
        Ok(())
    }

    fn may_remove(&self, node: &NodeName) -> bool {
        node.as_str().starts_with("auto-")
    }
}

let builder = Node::builder(Config::default()).provisioner(Cloud);
}
}
mod docs_jobs_md_7 {
use std::time::Duration;

use greenroom::{
    Config, Node,
    actor::Backoff,
    jobs::{Attempt, JobError, QueueSpec},
};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Email {
    to: String,
}

async fn send(email: Email, attempt: Attempt) -> Result<(), JobError> {
    if !email.to.contains('@') {
        return Err(JobError::fatal("that is no address"));
    }
    println!("sending to {} under the idempotency key {}", email.to, attempt.id);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let config = Config::standalone(&folder);
    let backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
    let spec = QueueSpec::<Email>::new("emails").workers(2, 32).attempts(5).backoff(backoff);
    let node = Node::builder(config).queue(spec).start().await?;
    node.ready(Duration::from_secs(30)).await?;

    let emails = node.queue::<Email>("emails")?;
    emails.work(send).await?;

    let welcome = Email { to: "user@example.com".into() };
    emails.enqueue(&welcome).keyed("welcome-17").await?;
    emails.enqueue(&welcome).after(Duration::from_secs(24 * 3600)).await?;
    let bad = emails.enqueue(&Email { to: "nobody".into() }).await?;

    while emails.status().await?.dead == 0 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let dead = emails.dead_letters(None, 100).await?;
    assert_eq!((dead[0].id, &*dead[0].error), (bad, "that is no address"));
    emails.send_again(bad).await?;
    Ok(node.shutdown().await?)
}

}
mod docs_routing_md_8 {
use greenroom::{
    Config, Node,
    actix::prelude::*,
    pool::PoolSpec,
    remote::Protocol,
    routing::{HealthSpec, Policy, RouteSpec},
};

struct Renderer;

#[derive(Message, serde::Serialize, serde::Deserialize)]
#[rtype(usize)]
struct Render(String);

impl Actor for Renderer {
    type Context = Context<Self>;
}

impl Handler<Render> for Renderer {
    type Result = usize;

    fn handle(&mut self, Render(scene): Render, _: &mut Context<Self>) -> usize {
        scene.len()
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let mut config = Config::standalone(&folder);
    config.node.capabilities = vec!["gpu".into()];
    let protocol = Protocol::<Renderer>::new("renderer").message::<Render>("render");
    let node = Node::builder(config).protocol(protocol).start().await?;

    // On each node that serves. The health check is optional.
    node.pools().spawn(PoolSpec::new("render", || Renderer).workers(2, 16)).await?;
    let check = HealthSpec::new().check(async || std::env::current_dir().map(drop));
    node.routing().set_health("render", check).await?;

    // On each node that calls.
    let spec = RouteSpec::<Renderer>::new("render").requires("gpu").repeatable::<Render>();
    let router = node.routing().router(spec).await?;
    router.set_policy(Policy::LeastLoad);
    assert_eq!(router.address().ask(Render("teapot".into())).await?, 6);
    Ok(node.shutdown().await?)
}

}
mod docs_http_md_9 {
fn main(){
fn routes(node: greenroom::Node) -> axum::Router {
    axum::Router::new()
        .route("/", axum::routing::get(async || "the shop"))
        .nest("/ops", greenroom::http::router(node))
}
}
}
mod docs_pools_md_10 {
fn main(){
use greenroom::{Node, actix::prelude::*, pool::PoolSpec};

struct Squarer;

#[derive(Message)]
#[rtype(u64)]
struct Square(u64);

impl Actor for Squarer {
    type Context = Context<Self>;
}

impl Handler<Square> for Squarer {
    type Result = u64;

    fn handle(&mut self, Square(n): Square, _: &mut Context<Self>) -> u64 {
        n * n
    }
}

async fn run(node: &Node) -> Result<u64, Box<dyn std::error::Error>> {
    let squares = node.pools().spawn(PoolSpec::new("squares", || Squarer).workers(2, 64)).await?;
    node.pools().resize("squares", 16)?;
    Ok(squares.ask(Square(7)).await?)
}
}
}
mod docs_actors_md_11 {
use greenroom::actor::{Actors, Async, AsyncActor, AsyncHandler, Config, Ctx, Spec};

struct Counter(u64);

#[derive(actix::Message)]
#[rtype(u64)]
struct Add(u64);

impl AsyncActor for Counter {}

impl AsyncHandler<Add> for Counter {
    async fn handle(&mut self, Add(n): Add, _: &mut Ctx<Self>) -> u64 {
        self.0 += n;
        self.0
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let actors = Actors::start(Config::default())?;
    let counter = actors.spawn(Spec::new("counter", || Async::new(Counter(0)))).await?;
    counter.tell(Add(2)).await?;
    assert_eq!(counter.ask(Add(3)).await?, 5);
    actors.shutdown().await;
    Ok(())
}

}
mod docs_actors_md_12 {
fn main(){
use greenroom::actor::{
    Actors, Address, Async, AsyncActor, SpawnError, Spec, Strategy, SupervisorSpec,
};

struct Store;
struct Parser(Address<Async<Store>>);

impl AsyncActor for Store {}
impl AsyncActor for Parser {}

async fn start(actors: &Actors) -> Result<(), SpawnError> {
    let ingest = actors.supervise(SupervisorSpec::new("ingest").strategy(Strategy::RestForOne))?;
    let store = ingest.spawn(Spec::new("store", || Async::new(Store))).await?;
    ingest.spawn(Spec::new("parser", move || Async::new(Parser(store.clone())))).await?;
    Ok(())
}
}
}
mod docs_releases_md_13 {
fn main(){
use greenroom::{BoxError, entity::{State, Stored}};
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
struct Account {
    funds: u64,
    credit: u64,
}

#[derive(Serialize, Deserialize)]
struct AccountV1 {
    balance: u64,
}

impl State for Account {
    const VERSION: u32 = 2;

    fn upgrade(old: Stored<'_>) -> Result<Self, BoxError> {
        Ok(Self { funds: old.decode::<AccountV1>()?.balance, credit: 0 })
    }

    fn downgrade(&self) -> Option<(u32, impl Serialize)> {
        (self.credit == 0).then_some((1, AccountV1 { balance: self.funds }))
    }
}
}
}
mod docs_releases_md_14 {
fn main(){
let config = greenroom::Config::default();
let builder = greenroom::Node::builder(config).dropped("entity:coupon").dropped("activity:fax");
}
}
mod docs_simulation_md_15 {
use greenroom::sim::Simulation;

greenroom::replayable!();

fn main() -> std::process::ExitCode {
    Simulation::new(|node| node /* with your actors and entities */)
        .workload("visits", async |node, operation| {
            node.cache().set(&operation.key.to_string(), "seen", None).await.map(drop)
        })
        .invariant("the_cache_answers", async |node| node.cache().get("0").await.map(drop))
        .main()
}

}
mod docs_pipelines_md_16 {
use futures_util::stream;
use greenroom::{
    actor::Actors,
    pipeline::{PipelineSpec, Pipelines, Producer, Stage},
};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let actors = Actors::start(Default::default())?;
    let lines = Producer::new(|from| stream::iter((from..1000).map(|n| n.to_string())));
    let spec = PipelineSpec::new("import", lines)
        .then(Stage::fallible("parse", async |line: String| line.parse::<u64>()).concurrency(2, 16))
        .then_flatten(Stage::new("even", async |n: u64| (n % 2 == 0).then_some(n)))
        .then(Stage::new("store", async |n: u64| println!("{n}")));
    let import = Pipelines::new(&actors).spawn(spec).await?;

    let status = import.finished().await?;
    assert_eq!((status.settled, status.stages[2].done), (1000, 500));
    actors.shutdown().await;
    Ok(())
}

}
mod docs_pipelines_md_17 {
fn main(){
use futures_util::SinkExt;
use greenroom::{
    Node,
    actix::prelude::*,
    pipeline::{PipelineSpec, Producer, Stage},
    routing::{Policy, RouteSpec},
};

#[derive(Clone, Message, serde::Serialize, serde::Deserialize)]
#[rtype(usize)]
struct Index(String);

async fn index<A>(node: &Node, pages: Vec<String>) -> Result<(), Box<dyn std::error::Error>>
where
    A: Actor<Context = Context<A>> + Handler<Index>,
{
    let indexers = node.routing().router(RouteSpec::<A>::new("indexers").policy(Policy::LeastLoad)).await?;
    let (mut inlet, producer) = Producer::inlet();
    let spec = PipelineSpec::new("index", producer)
        .then(Stage::at("index", indexers.address()).concurrency(16, 256).unordered())
        .then(Stage::new("report", async |words: usize| println!("{words} words")));
    let pipeline = node.pipelines().spawn(spec).await?;
    for page in pages {
        inlet.send(Index(page)).await?;
    }
    inlet.close().await?;
    pipeline.finished().await?;
    Ok(())
}
}
}
mod docs_pipelines_md_18 {
fn main(){
async fn commit(pipeline: greenroom::pipeline::Pipeline, mut stored: u64, store: impl AsyncFn(u64)) {
    while let Some(settled) = pipeline.settled_past(stored).await {
        store(settled).await; // At the next start: `producer.starting_at(settled)`.
        stored = settled;
    }
}
}
}
mod docs_sharding_md_19 {
fn main(){
use greenroom::{
    Config, Node,
    actix::Message,
    actor::{Async, AsyncActor, AsyncHandler, Ctx},
    entity::{HandOver, ShardedSpec},
    remote::Protocol,
};

#[derive(Default)]
struct Room {
    players: Vec<String>,
}

#[derive(Message, serde::Serialize, serde::Deserialize)]
#[rtype(usize)]
struct Join(String);

impl AsyncActor for Room {}

impl AsyncHandler<Join> for Room {
    async fn handle(&mut self, Join(player): Join, _: &mut Ctx<Self>) -> usize {
        self.players.push(player);
        self.players.len()
    }
}

impl HandOver for Room {
    type State = Vec<String>;

    fn hand_over(&mut self) -> Option<Vec<String>> {
        Some(std::mem::take(&mut self.players))
    }

    fn take_over(&mut self, players: Vec<String>) {
        self.players = players;
    }
}

async fn run(config: Config) -> Result<usize, Box<dyn std::error::Error>> {
    let protocol = Protocol::new("room").message::<Join>("join");
    let rooms = ShardedSpec::new(protocol, |_| Async::new(Room::default())).hand_over();
    let node = Node::builder(config).sharded(rooms).start().await?;
    Ok(node.sharded::<Async<Room>>("lobby").ask(Join("guest".into())).await?)
}
}
}
mod docs_sharding_md_20 {
fn main(){
async fn connect(name: greenroom::NodeName) -> Result<greenroom::Node, Box<dyn std::error::Error>> {
    let mut config = greenroom::Config::default();
    config.cluster.seeds = vec!["127.0.0.1:7101".into()];
    (config.node.name, config.node.client) = (name, true);
    config.node.listen.set_port(0);
    let node = greenroom::Node::builder(config).start().await?;
    node.ready(std::time::Duration::from_secs(30)).await?;
    Ok(node)
}
}
}
mod docs_tracing_md_21 {
use greenroom::{actix::Message, actor::*, trace::TraceContext};

struct Clerk;

#[derive(Message)]
#[rtype("Option<u128>")]
struct WhichTrace;

impl AsyncActor for Clerk {}

impl AsyncHandler<WhichTrace> for Clerk {
    async fn handle(&mut self, _: WhichTrace, _: &mut Ctx<Self>) -> Option<u128> {
        tracing::info!("this line has the trace's ids");
        TraceContext::current().map(|context| context.trace_id())
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let actors = Actors::start(Config::default())?;
    let clerk = actors.spawn(Spec::new("clerk", || Async::new(Clerk))).await?;

    let context = TraceContext::root();
    let trace = context.trace_id();
    assert_eq!(context.scope(clerk.ask(WhichTrace)).await?, Some(trace));
    assert_eq!(clerk.ask(WhichTrace).await?, None);
    actors.shutdown().await;
    Ok(())
}

}
mod docs_cache_md_22 {
fn main(){
async fn count_visit(node: &greenroom::Node) -> Result<(), greenroom::cache::Error> {
    let cache = node.cache();
    cache.set("greeting", "hello", Some(std::time::Duration::from_secs(30))).await?;

    let seen = cache.get("visits").await?;
    let visits = seen.as_ref().map_or(0, |entry| entry.value[0]).saturating_add(1);
    cache.compare_and_set("visits", seen.map(|entry| entry.version), vec![visits], None).await?;
    cache.delete("greeting").await.map(drop)
}
}
}
mod docs_cache_md_23 {
fn main(){
use std::time::Duration;

use greenroom::cache::{Cache, LoadError};

async fn profile(cache: &Cache, user: u64) -> Result<Option<Vec<u8>>, LoadError> {
    let (key, ttl) = (format!("profile:{user}"), Some(Duration::from_secs(600)));
    let found = cache.get_or_load(&key, ttl, || read_database(user)).await?;
    Ok(found.map(Vec::from))
}

async fn read_database(user: u64) -> std::io::Result<Option<String>> {
    Ok((user == 7).then(|| r#"{"plan":"free"}"#.to_owned()))
}
}
}
mod docs_cache_md_24 {
fn main(){
use greenroom::cache::{Cache, SettingError};

fn split_the_most_crowded(cache: &Cache) -> Result<(), SettingError> {
    match cache.shard_loads().iter().max_by_key(|load| load.mailbox_depth) {
        Some(load) if load.mailbox_depth > 100 => cache.set_parts(load.shard, 4),
        _ => Ok(()),
    }
}
}
}
mod docs_workflows_md_25 {
use std::time::Duration;

use greenroom::{
    Config, Node,
    workflow::{Activity, ActivityError, Context, Signal, Workflow, WorkflowError},
};

const TRIP: Workflow<String, String> = Workflow::new("trip");
const BOOK: Activity<String, u32> = Activity::new("book").attempts(5);
const UNBOOK: Activity<String, ()> = Activity::new("unbook");
const PAID: Signal<()> = Signal::new("paid");

async fn trip(ctx: Context, city: String) -> Result<String, WorkflowError> {
    ctx.saga(async |saga| {
        let room = saga.step(BOOK, UNBOOK, &city).await?;
        match ctx.timeout(Duration::from_secs(3 * 24 * 3600), ctx.signal(PAID)).await? {
            Some(()) => Ok(format!("room {room} in {city}")),
            None => Err(WorkflowError::new("not paid within three days")),
        }
    })
    .await
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let config = Config::standalone(&folder);
    let node = Node::builder(config)
        .workflow(TRIP.runs(trip).accepts(PAID))
        .activity(BOOK, async |_, city| match city.as_str() {
            "Atlantis" => Err(ActivityError::fatal("no hotel there")),
            _ => Ok(12),
        })
        .activity(UNBOOK, async |_, _| Ok(()))
        .start()
        .await?;
    node.ready(Duration::from_secs(30)).await?;

    let trip = node.workflow(TRIP, "trip-17");
    trip.start(&"Lisbon".into()).await?;
    trip.signal(PAID, &()).await?;
    assert_eq!(trip.result().await?, "room 12 in Lisbon");
    Ok(node.shutdown().await?)
}

}
mod docs_workflows_md_26 {
fn main(){ fn inner() -> Result<(), impl std::fmt::Debug> {
use std::time::Duration;

use greenroom::workflow::{Activity, Context, History, Rehearsal, Workflow, WorkflowError};

const TRIAL: Workflow<String, ()> = Workflow::new("trial");
const MAIL: Activity<String, ()> = Activity::new("mail");
const MONTH: Duration = Duration::from_secs(30 * 24 * 3600);

async fn trial(ctx: Context, user: String) -> Result<(), WorkflowError> {
    ctx.sleep(MONTH).await?;
    ctx.activity(MAIL, &format!("{user}: the trial has ended")).await
}

let mut rehearsal = Rehearsal::new(TRIAL, trial).activity(MAIL, |_| Ok(())).start(&"user-7".into());
assert_eq!((rehearsal.finish(), rehearsal.elapsed()), (Ok(()), MONTH));

let exported = History::from_json(&rehearsal.history().to_json())?;
let careless = TRIAL.runs(async |ctx, user| {
    ctx.activity(MAIL, &format!("{user}: welcome")).await?;
    trial(ctx, user).await
});
assert_eq!(careless.replay(&exported).unwrap_err().step, 1);
let careful = TRIAL.runs(async |ctx, user| {
    if ctx.patched("welcome") {
        ctx.activity(MAIL, &format!("{user}: welcome")).await?;
    }
    trial(ctx, user).await
});
assert_eq!(careful.replay(&exported), Ok(()));
Ok::<(), greenroom::workflow::Error>(())
} }
}
mod docs_observability_md_27 {
fn main(){
use greenroom::{Node, cluster::Event};

async fn follow(node: Node) {
    let mut events = node.events();
    while let Some(event) = events.recv().await {
        match event {
            Event::Ready => println!("open for traffic"),
            Event::NotReady { reason, .. } => println!("closed: {reason}"),
            Event::NodeSuspected { node, .. } => println!("no news of {node}"),
            Event::Decided { decision, .. } => println!("{decision}"),
            Event::Missed { count, .. } => println!("{count} events were dropped"),
            _ => {}
        }
    }
}
}
}
mod docs_capacity_md_28 {
fn main(){
async fn warn(node: &greenroom::Node) -> Result<(), greenroom::capacity::Error> {
    let plan = node.plan(1.0).await?;
    if let Some(first) = plan.shortages.first() {
        println!("{} may run out from {} ms since 1970", first.measure, first.earliest_ms);
    }
    Ok(())
}
}
}
mod docs_embedding_md_29 {
use greenroom::{Config, Node};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config = Config::load(None)?; // the defaults, then GREENROOM_* variables
    let node = Node::builder(config).start().await?;
    node.ready(std::time::Duration::from_secs(30)).await?;

    node.cache().set("greeting", "hello", None).await?;
    Ok(node.shutdown().await?)
}

}
mod docs_embedding_md_30 {
fn main(){
use greenroom::{actix::prelude::*, actor::{Actors, SpawnError, Spec}};

struct Mailer;

impl Actor for Mailer {
    type Context = Context<Self>;
}

async fn start(actors: &Actors) -> Result<Addr<Mailer>, SpawnError> {
    actors.adopt(Spec::new("mailer", || Mailer)).await
}
}
}
mod docs_resources_md_31 {
fn main(){
use deadpool_postgres::{Manager, Pool, tokio_postgres::NoTls};
use greenroom::{BoxError, Node, pool::resource::{Deadpool, Replicated, ResourceSpec}};

async fn run(node: &Node) -> Result<i64, BoxError> {
    let add = |name: &str, url: &str| -> Result<_, BoxError> {
        let pool = Pool::builder(Manager::new(url.parse()?, NoTls)).build()?;
        let source = Deadpool::new(pool)
            .probe(|client| Box::pin(async move { Ok(client.batch_execute("select 1").await?) }));
        Ok(node.resources().add(ResourceSpec::new(name, source).size(2, 32))?)
    };
    let primary = add("orders", "postgres://shop@localhost:5432/shop")?;
    let replica = add("orders-replica", "postgres://shop@localhost:5433/shop")?;
    primary.resize(8)?;

    let orders = Replicated::new(primary, [replica]);
    orders.write().await?.batch_execute("insert into orders default values").await?;
    Ok(orders.read().await?.query_one("select count(*) from orders", &[]).await?.get(0))
}
}
}
mod docs_partitioned_supervisors_md_32 {
use std::time::Duration;

use greenroom::{
    actix::prelude::*,
    actor::{Actors, PartitionedSpec, Spec},
};

struct Connection;

impl Actor for Connection {
    type Context = Context<Self>;
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let actors = Actors::start(Default::default())?;
    let spec = PartitionedSpec::new("connections").partitions(8, 64).intensity(5, Duration::from_secs(10));
    let connections = actors.supervise_partitioned(spec)?;
    connections.spawn("tenant-7", Spec::unnamed(|| Connection)).await?;

    connections.resize(32)?;
    let status = connections.status();
    assert_eq!(status.partitions[connections.partition_of("tenant-7")].children, 1);
    actors.shutdown().await;
    Ok(())
}

}
mod docs_commands_md_33 {
use greenroom::{cli::App, pool::PoolSpec, prelude::*};

#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Cart(Vec<String>);

impl State for Cart {}

struct Mailer;

impl AsyncActor for Mailer {}

fn main() -> std::process::ExitCode {
    let mailers = PoolSpec::new("mailers", || Async::new(Mailer)).workers(1, 32);
    App::new("shop", env!("CARGO_PKG_VERSION"))
        .hosts(|node| node.entity(Durable::<Cart>::named("cart")))
        .on_start(async |node| node.pools().spawn(mailers).await.map(drop))
        .run()
}

}
mod src_lib_rs_34 {
use greenroom::prelude::*;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
struct Counter(u64);

impl State for Counter {}

#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Add(u64);

impl Command<Add> for Counter {
    fn handle(&mut self, Add(n): Add, _: &mut Effects<Durable<Self>>) -> u64 {
        self.0 += n;
        self.0
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let folder = tempfile::tempdir()?;
    let counters = Durable::<Counter>::named("counter").command::<Add>("add");
    let node = Node::builder(Config::standalone(&folder)).entity(counters).start().await?;
    node.ready(std::time::Duration::from_secs(30)).await?;

    assert_eq!(node.sharded::<Durable<Counter>>("visits").ask(Add(2)).await?, 2);
    Ok(node.shutdown().await?)
}

}
mod src_node_backup_rs_35 {
fn main(){
async fn nightly(node: greenroom::Node) -> Result<(), greenroom::backup::ArchiveError> {
node.backup().await?.save("shop.backup").await?;
Ok(())
}
}
}
mod src_node_mod_rs_36 {
#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
let folder = tempfile::tempdir()?;
use greenroom::{Config, Node};

let node = Node::builder(Config::standalone(&folder)).start().await?;
node.ready(std::time::Duration::from_secs(30)).await?;

node.cache().set("greeting", "hello", None).await?;
assert_eq!(node.cache().get("greeting").await?.unwrap().value, "hello");
node.shutdown().await?;
Ok(())
}

}
mod src_node_recovery_rs_37 {
fn main(){
async fn recover(config: greenroom::Config) -> Result<(), greenroom::backup::ArchiveError> {
use greenroom::backup::{Archive, Recovery};

let survivor = Archive::dump("data/c", "c.dump").await?;
let recovery = Recovery::plan(vec![survivor])?;
assert!(recovery.lost_shards().is_empty());
recovery.run(&config).await?;
Ok(())
}
}
}
mod src_http_mod_rs_38 {
#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
let folder = tempfile::tempdir()?;
let config = greenroom::Config::standalone(&folder);
let stop = async {};
use greenroom::{Node, http};

let server = http::Server::bind(&config.http).await?;
let node = Node::builder(config).start().await?;
server.serve(http::router(node.clone()), stop).await;
node.shutdown().await?;
Ok(())
}

}
mod src_actor_mod_rs_39 {
use greenroom::actor::{Actors, Async, AsyncActor, AsyncHandler, Config, Ctx, Spec};

struct Counter(u64);

#[derive(actix::Message)]
#[rtype(u64)]
struct Add(u64);

impl AsyncActor for Counter {}

impl AsyncHandler<Add> for Counter {
    async fn handle(&mut self, Add(n): Add, _: &mut Ctx<Self>) -> u64 {
        self.0 += n;
        self.0
    }
}
#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
let actors = Actors::start(Config::default())?;
let counter = actors.spawn(Spec::new("counter", || Async::new(Counter(0)))).await?;
counter.tell(Add(2)).await?;
assert_eq!(counter.ask(Add(3)).await?, 5);
actors.shutdown().await;
Ok(())
}

}
mod src_pipeline_mod_rs_40 {
use futures_util::{TryStreamExt, stream};
use greenroom::{
    actor::Actors,
    pipeline::{PipelineSpec, Pipelines, Producer, Stage},
};
#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
let actors = Actors::start(Default::default())?;
let spec = PipelineSpec::new("squares", Producer::new(|from| stream::iter(from..4)))
    .then(Stage::new("square", async |n: u64| n * n).concurrency(2, 8));
let (_pipeline, squares) = Pipelines::new(&actors).stream(spec).await?;
assert_eq!(squares.try_collect::<Vec<_>>().await?, [0, 1, 4, 9]);
actors.shutdown().await;
Ok(())
}

}
mod src_sim_simulation_rs_41 {
fn main(){ fn inner() -> Result<(), impl std::fmt::Debug> {
use greenroom::sim::Simulation;

let simulation = Simulation::default()
    .workload("seats", async |node, operation| {
        node.cache().set(&operation.key.to_string(), "taken", None).await.map(drop)
    })
    .invariant("seat_0_is_taken", async |node| match node.cache().get("0").await {
        Ok(Some(_)) => Ok(()),
        other => Err(format!("it is {other:?}")),
    });
let text = "duration = '1s'\n[[workload]]\nkind = 'seats'\nrate = 20\nkeys = 1";
let report = simulation.scenario("seats", text).play("seats", 7)?;
assert!(report.passed, "{report}");
Ok::<(), greenroom::config::ConfigError>(())
} }
}
mod src_sim_mod_rs_42 {
fn main(){
use greenroom::{Node, sim::Cluster};

let mut cluster = Cluster::new(7, 3, Node::builder);
cluster.on(0, async |node| node.cache().set("seat", "taken", None).await.unwrap());
cluster.run_for(std::time::Duration::from_secs(1));
cluster.crash(0);
let seat = cluster.on(1, async |node| node.cache().get("seat").await.unwrap());
assert_eq!(seat.unwrap().value, "taken");
}
}
mod src_sim_command_mod_rs_43 {


fn main() -> std::process::ExitCode {
    greenroom::sim::Simulation::default().main()
}

}
mod src_cli_mod_rs_44 {
use greenroom::{
    actor::{Async, AsyncActor, AsyncHandler, Ctx},
    cli::App,
    entity::ShardedSpec,
    remote::Protocol,
};

struct Cart(Vec<String>);

#[derive(actix::Message, serde::Serialize, serde::Deserialize)]
#[rtype(usize)]
struct Add {
    item: String,
}

impl AsyncActor for Cart {}

impl AsyncHandler<Add> for Cart {
    async fn handle(&mut self, add: Add, _: &mut Ctx<Self>) -> usize {
        self.0.push(add.item);
        self.0.len()
    }
}

// `shop node` runs a node; `shop call cart/7 add '{"item": "tea"}'` calls it.
fn main() -> std::process::ExitCode {
    let protocol = Protocol::new("cart").message::<Add>("add");
    let carts = ShardedSpec::new(protocol, |_| Async::new(Cart(Vec::new())));
    App::new("shop", "1.0.0").hosts(|node| node.sharded(carts)).run()
}

}
mod src_cli_mod_rs_45 {
fn main(){
use greenroom::{actix::prelude::*, cli::App, pool::PoolSpec};

struct Mailer;

impl Actor for Mailer {
    type Context = Context<Self>;
}

let mailers = PoolSpec::new("mailers", || Mailer).workers(1, 32);
App::new("shop", "1.0.0")
    .on_start(async |node| node.pools().spawn(mailers).await.map(drop))
    .run();
}
}
mod src_remote_protocol_rs_46 {
fn main(){
use greenroom::{actix::prelude::*, remote::Protocol};

struct Room;
impl Actor for Room {
    type Context = Context<Self>;
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Join(String);
impl Message for Join {
    type Result = ();
}
impl Handler<Join> for Room {
    type Result = ();
    fn handle(&mut self, _: Join, _: &mut Context<Self>) {}
}

let protocol = Protocol::<Room>::new("room").message::<Join>("join");
}
}
mod src_pool_mod_rs_47 {
use greenroom::{
    actor::{Actors, Async, AsyncActor, AsyncHandler, Config, Ctx},
    pool::{PoolSpec, Pools},
};

struct Squarer;

#[derive(actix::Message)]
#[rtype(u64)]
struct Square(u64);

impl AsyncActor for Squarer {}

impl AsyncHandler<Square> for Squarer {
    async fn handle(&mut self, Square(n): Square, _: &mut Ctx<Self>) -> u64 {
        n * n
    }
}
#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
let actors = Actors::start(Config::default())?;
let pools = Pools::new(&actors);
let spec = PoolSpec::new("squares", || Async::new(Squarer)).workers(2, 16);
let squares = pools.spawn(spec).await?;
assert_eq!(squares.ask(Square(7)).await?, 49);
pools.resize("squares", 8)?;
actors.shutdown().await;
Ok(())
}

}
mod src_topic_mod_rs_48 {
#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
let folder = tempfile::tempdir()?;
let config = greenroom::Config::standalone(&folder);
let node = greenroom::Node::builder(config).start().await?;
let prices = node.topic::<u32>("prices/tea");
let mut subscription = prices.subscribe().await?;
prices.publish(&420).await?;
assert_eq!(subscription.recv().await, Some(Ok(420)));
node.shutdown().await?;
Ok(())
}

}
