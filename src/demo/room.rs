//! The sharded actor `room`: a game in memory, which goes on when its shard is moved.

use actix::{Actor, Context, Handler, Message, MessageResponse};
use serde::{Deserialize, Serialize};

use super::effort::{self, Millis};
use crate::{
    NodeName,
    entity::{HandOver, ShardedSpec},
    remote::Protocol,
};

pub(super) fn sharded() -> ShardedSpec<Room> {
    let protocol = Protocol::new("room").message::<Play>("play").message::<Get>("get");
    ShardedSpec::new(protocol, |it| Room { moves: 0, node: it.node().clone() }).hand_over()
}

pub(super) struct Room {
    moves: u64,
    node: NodeName,
}

/// Makes a move, which may take some thought.
#[derive(Message, Serialize, Deserialize)]
#[rtype(Score)]
#[serde(deny_unknown_fields)]
pub(super) struct Play {
    pub(super) spin_ms: Option<Millis>,
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(Score)]
pub(super) struct Get;

#[derive(MessageResponse, Serialize, Deserialize)]
pub(super) struct Score {
    pub(super) moves: u64,
    pub(super) node: NodeName,
}

impl Room {
    fn score(&self) -> Score {
        Score { moves: self.moves, node: self.node.clone() }
    }
}

impl Actor for Room {
    type Context = Context<Self>;
}

impl Handler<Play> for Room {
    type Result = Score;

    fn handle(&mut self, play: Play, _: &mut Context<Self>) -> Score {
        effort::spin(play.spin_ms);
        self.moves += 1;
        self.score()
    }
}

impl Handler<Get> for Room {
    type Result = Score;

    fn handle(&mut self, _: Get, _: &mut Context<Self>) -> Score {
        self.score()
    }
}

impl HandOver for Room {
    type State = u64;

    fn hand_over(&mut self) -> Option<u64> {
        Some(self.moves)
    }

    fn take_over(&mut self, moves: u64) {
        self.moves = moves;
    }
}
