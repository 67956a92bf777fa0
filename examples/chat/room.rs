//! A room: a durable entity that numbers its lines, and keeps the latest.

use std::collections::VecDeque;

use greenroom::{
    actix::Message,
    entity::{Decide, Effects, EntitySpec, EventSourced, Sourced, State},
};
use serde::{Deserialize, Serialize};

/// With the next, this keeps a room far below an entity's 4 MiB. A client that is further behind
/// sees the numbers jump.
const LINES_MAX: usize = 1000;
pub const LINE_BYTES_MAX: usize = 2000;

#[derive(Default, Serialize, Deserialize)]
pub struct Room(VecDeque<Line>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Line {
    /// From 1, without gaps.
    pub number: u64,
    pub said: Say,
}

#[derive(Debug, Clone, PartialEq, Message, Serialize, Deserialize)]
#[rtype("Result<(), String>")]
pub struct Say {
    /// The client makes it up, and uses it again when it repeats itself.
    pub id: String,
    pub author: String,
    pub text: String,
}

/// Asks for the lines after the one with this number.
#[derive(Message, Serialize, Deserialize)]
#[rtype("Vec<Line>")]
pub struct After(pub u64);

pub fn entity() -> EntitySpec<Sourced<Room>> {
    Sourced::<Room>::named("room").command::<Say>("say").command::<After>("after")
}

impl State for Room {}

impl EventSourced for Room {
    type Event = Say;

    fn apply(&mut self, said: &Say) {
        let number = self.0.back().map_or(1, |last| last.number + 1);
        self.0.push_back(Line { number, said: said.clone() });
        if self.0.len() > LINES_MAX {
            self.0.pop_front();
        }
    }
}

impl Decide<Say> for Room {
    fn decide(&self, said: Say, effects: &mut Effects<Sourced<Self>>) -> Result<(), String> {
        if said.id.len() + said.author.len() + said.text.len() > LINE_BYTES_MAX {
            return Err(format!("a line has at most {LINE_BYTES_MAX} bytes"));
        }
        effects.emit(said);
        Ok(())
    }
}

impl Decide<After> for Room {
    fn decide(&self, After(seen): After, _: &mut Effects<Sourced<Self>>) -> Vec<Line> {
        self.0.iter().filter(|line| line.number > seen).cloned().collect()
    }
}
