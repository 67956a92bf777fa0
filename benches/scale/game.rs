//! A game server: sharded rooms that tick every second and go on through a move, behind axum.

use std::{
    net::Ipv4Addr,
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use actix::Message;
use axum::{
    Router,
    extract::{Path, State},
    http::StatusCode,
    routing::post,
};
use greenroom::{
    Builder, Node,
    actor::{Address, Async, AsyncActor, AsyncHandler, Ctx},
    entity::{HandOver, ShardedSpec},
    remote::Protocol,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use crate::rig::{
    load::{Times, visit},
    node::Application,
    work::WorkOrder,
};

pub const APPLICATION: Application =
    Application { describe, obey: |node, order| Box::pin(obey(node, order)) };

const PERIOD: Duration = Duration::from_secs(1);

/// Longer than any loaded machine stalls.
const STOPPED_AFTER: Duration = Duration::from_secs(60);

/// How late this process's ticks were, since the last order `ticks`.
static LATENESS: LazyLock<Mutex<Times>> = LazyLock::new(Mutex::default);

#[derive(Clone, Serialize, Deserialize)]
struct Room {
    moves: u64,
    /// By the clock that all nodes share here, so a tick that a move delays counts as late.
    due: SystemTime,
}

impl Room {
    fn new() -> Self {
        Self { moves: 0, due: SystemTime::now() + PERIOD.mul_f64(fastrand::f64()) }
    }

    /// `every` would skip the ticks that are latest, and leave them out of the figures.
    fn set_timer(&self, ctx: &mut Ctx<Self>) {
        ctx.after(self.due.duration_since(SystemTime::now()).unwrap_or_default(), Tick);
    }
}

impl AsyncActor for Room {
    async fn started(&mut self, ctx: &mut Ctx<Self>) {
        self.set_timer(ctx);
    }
}

impl HandOver for Room {
    type State = Self;

    fn hand_over(&mut self) -> Option<Self> {
        Some(self.clone())
    }

    fn take_over(&mut self, room: Self) {
        *self = room;
    }
}

#[derive(Message)]
#[rtype("()")]
struct Tick;

impl AsyncHandler<Tick> for Room {
    async fn handle(&mut self, _: Tick, ctx: &mut Ctx<Self>) {
        let lateness = self.due.elapsed().unwrap_or_default();
        LATENESS.lock().record(lateness);
        self.due += PERIOD;
        self.set_timer(ctx);
    }
}

/// Makes so many moves. The reply is the moves so far.
#[derive(Message, Serialize, Deserialize)]
#[rtype(u64)]
struct Play(u64);

impl AsyncHandler<Play> for Room {
    async fn handle(&mut self, Play(moves): Play, _: &mut Ctx<Self>) -> u64 {
        self.moves += moves;
        self.moves
    }
}

/// The reply is the time of the room's next tick.
#[derive(Message, Serialize, Deserialize)]
#[rtype(SystemTime)]
struct Due;

impl AsyncHandler<Due> for Room {
    async fn handle(&mut self, _: Due, _: &mut Ctx<Self>) -> SystemTime {
        self.due
    }
}

fn describe(node: Builder) -> Builder {
    let protocol = Protocol::new("room").message::<Play>("play").message::<Due>("due");
    node.sharded(
        ShardedSpec::new(protocol, |_| Async::new(Room::new())).hand_over().passivate_after(None),
    )
}

fn room(node: &Node, number: u64) -> Address<Async<Room>> {
    node.sharded(&format!("room-{number}"))
}

async fn play(State(node): State<Node>, Path(number): Path<u64>) -> StatusCode {
    match room(&node, number).ask(Play(1)).await {
        Ok(_) => StatusCode::NO_CONTENT,
        Err(_) => StatusCode::SERVICE_UNAVAILABLE,
    }
}

/// Serves on the application's own runtime, and returns the port.
async fn listen(node: Node) -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let router = Router::new().route("/rooms/{number}/play", post(play)).with_state(node);
    tokio::spawn(async { axum::serve(listener, router).await.unwrap() });
    port
}

async fn obey(node: &Node, order: &WorkOrder) -> Vec<f64> {
    match order.parts() {
        ("listen", []) => {
            vec![node.actors().host_runtime().spawn(listen(node.clone())).await.unwrap().into()]
        }
        // Makes so many moves in each room, and adds up all their moves.
        ("play rooms", &[rooms, moves]) => {
            vec![visit(rooms, async |it| room(node, it).ask(Play(moves)).await.unwrap()).await]
        }
        // Counts those whose timers do not get past this moment.
        ("stopped rooms", &[rooms]) => {
            let now = SystemTime::now();
            let has_stopped = async |it| {
                while room(node, it).ask(Due).await.unwrap() < now {
                    if now.elapsed().unwrap_or_default() > STOPPED_AFTER {
                        return 1;
                    }
                    tokio::time::sleep(PERIOD / 100).await;
                }
                0
            };
            vec![visit(rooms, has_stopped).await]
        }
        ("ticks", []) => std::mem::take(&mut *LATENESS.lock()).figures(),
        _ => order.refuse(),
    }
}
