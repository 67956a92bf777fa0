//! Passes a [`Shape`] through every part of the product that holds users' values.

use super::*;
use crate::{
    entity::{Command, Decide, Effects, EventSourced, State},
    jobs::QueueSpec,
    workflow::{Activity, Context, Query, Signal, Workflow, WorkflowError},
};

/// Gives its input to an activity and an entity. It ends with those two results and the signal.
pub(super) const RELAY: Workflow<Shape, Vec<Shape>> = Workflow::new("relay");
pub(super) const GO: Signal<Shape> = Signal::new("go");
/// Answers with its argument.
pub(super) const MIRROR: Query<Shape, Shape> = Query::new("mirror");
const COPY: Activity<Shape, Shape> = Activity::new("copy");

/// Makes a value that cannot be read back, at the place that its input names.
pub(super) const SPOILER: Workflow<String, Shape> = Workflow::new("spoiler");
const SPOIL: Activity<(), Shape> = Activity::new("spoil");

pub(super) fn unreadable() -> Shape {
    Shape::List(vec![Shape::Empty, Shape::Sparse(Sparse { tags: Vec::new() })])
}

/// What an error says of [`unreadable`].
pub(super) const CAUSE: &str = "List[1].Sparse: missing field `tags`";

/// Both an entity that is saved whole, and an event-sourced one.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Kept(Vec<Shape>);

impl State for Kept {}

impl EventSourced for Kept {
    type Event = Shape;

    fn apply(&mut self, shape: &Shape) {
        self.0.push(shape.clone());
    }
}

/// The reply is what the entity held before.
#[derive(Debug, Message, Serialize, Deserialize)]
#[rtype("Vec<Shape>")]
pub(super) enum Order {
    Read,
    Keep(Shape),
    /// Keeps it, and has it sent by a reminder to the event-sourced entity of the same key.
    KeepAndPass(Shape),
    Pass(Shape),
    /// Keeps a good value, and makes one that cannot be read back at this place.
    Spoil(String),
}

impl Command<Order> for Kept {
    fn handle(&mut self, order: Order, effects: &mut Effects<Durable<Self>>) -> Vec<Shape> {
        let before = self.0.clone();
        let key = effects.key().to_owned();
        match order {
            Order::Read => {}
            Order::Keep(shape) => self.0.push(shape),
            Order::KeepAndPass(shape) => {
                self.0.push(shape.clone());
                effects.remind("pass", millis(1), Order::Pass(shape));
            }
            Order::Pass(shape) => effects.send::<Sourced<Self>, _>(&key, Order::Keep(shape)),
            Order::Spoil(place) => {
                self.0.push(Shape::Empty);
                match &*place {
                    "state" => self.0.push(unreadable()),
                    "message" => effects.send::<Sourced<Self>, _>(&key, Order::Keep(unreadable())),
                    "reminder" => effects.remind("spoilt", secs(1), Order::Keep(unreadable())),
                    "start" => effects.start_workflow(RELAY, &key, &unreadable()),
                    "signal" => effects.signal_workflow(RELAY, &key, GO, &unreadable()),
                    _ => return vec![unreadable()],
                }
            }
        }
        before
    }
}

impl Decide<Order> for Kept {
    fn decide(&self, order: Order, effects: &mut Effects<Sourced<Self>>) -> Vec<Shape> {
        match order {
            Order::Keep(shape) => effects.emit(shape),
            Order::Spoil(_) => effects.emit(unreadable()),
            _ => {}
        }
        self.0.clone()
    }
}

/// Keeps what it last heard, and hands that over.
pub(super) struct Echo(Option<Shape>);

#[derive(Debug, Message, Serialize, Deserialize)]
#[rtype("Shape")]
pub(super) struct Shout(pub(super) Shape);

impl AsyncActor for Echo {}

impl AsyncHandler<Shout> for Echo {
    async fn handle(&mut self, Shout(shape): Shout, _: &mut Ctx<Self>) -> Shape {
        self.0.insert(shape).clone()
    }
}

#[derive(Debug, Message, Serialize, Deserialize)]
#[rtype("Option<Shape>")]
pub(super) struct Recall;

impl AsyncHandler<Recall> for Echo {
    async fn handle(&mut self, _: Recall, _: &mut Ctx<Self>) -> Option<Shape> {
        self.0.clone()
    }
}

impl HandOver for Echo {
    type State = Shape;

    fn hand_over(&mut self) -> Option<Shape> {
        self.0.take()
    }

    fn take_over(&mut self, shape: Shape) {
        self.0 = Some(shape);
    }
}

pub(super) async fn relay(ctx: Context, input: Shape) -> Result<Vec<Shape>, WorkflowError> {
    ctx.on_query(MIRROR, |shape| shape);
    let key = format!("of workflow {}", ctx.id());
    let mut all = vec![ctx.activity(COPY, &input).await?];
    ctx.call::<Durable<Kept>, _>(&key, Order::Keep(input)).await?;
    all.extend(ctx.call::<Durable<Kept>, _>(&key, Order::Read).await?);
    all.push(ctx.signal(GO).await?);
    Ok(all)
}

async fn spoiler(ctx: Context, place: String) -> Result<Shape, WorkflowError> {
    match &*place {
        "activity's input" => _ = ctx.activity(COPY, &unreadable()).await?,
        "activity's result" => _ = ctx.activity(SPOIL, &()).await?,
        "compensation" => ctx.saga(async |saga| saga.compensate(COPY, &unreadable())).await?,
        "child" => _ = ctx.child(RELAY, "child", &unreadable()).await?,
        "signal" => ctx.send_signal(RELAY, "other", GO, &unreadable())?,
        "command" => _ = ctx.call::<Durable<Kept>, _>("key", Order::Keep(unreadable())).await?,
        _ => return Ok(unreadable()),
    }
    Ok(Shape::Empty)
}

pub(super) fn site() -> Cluster {
    Cluster::new(1, 3, |mut config| {
        config.cluster.shards = 3;
        let whole = Durable::<Kept>::named("whole").command::<Order>("order");
        let sourced = Sourced::<Kept>::named("sourced").command::<Order>("order").feed(secs(900));
        let echo = Protocol::new("echo").message::<Shout>("shout").message::<Recall>("recall");
        Node::builder(config)
            .entity(whole.passivate_after(secs(1)))
            .entity(sourced.passivate_after(secs(1)))
            .sharded(ShardedSpec::new(echo, |_| Async::new(Echo(None))).hand_over())
            .queue(QueueSpec::<Shape>::new("shapes"))
            .workflow(RELAY.runs(relay))
            .workflow(SPOILER.runs(spoiler))
            .activity(COPY, async |_, shape| Ok(shape))
            .activity(SPOIL, async |_, ()| Ok(unreadable()))
    })
}
