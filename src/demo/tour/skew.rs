//! All busy rooms are on one node: the architect moves a shard away, and its game goes on.

use futures_util::future::try_join_all;

use super::{Audience, Error, Progress, Tour, callers::Callers, leads};
use crate::{
    Node, ShardId,
    architect::{Action, Outcome},
    demo::{
        effort::Millis,
        room::{Get, Play, Room, Score},
    },
};

const ROOMS: usize = 4;

/// With several a room, work always waits, however slowly the players get their turns on a core.
const PLAYERS_A_ROOM: usize = 8;
const MOVE_COST: Millis = Millis(2);

/// Nearly every shard has a room among this many.
const CANDIDATES: usize = 1000;

async fn scores(node: &Node, rooms: &[(String, ShardId)]) -> Result<Vec<Score>, Error> {
    let each = rooms.iter().map(|(room, _)| node.sharded::<Room>(room).ask(Get));
    Ok(try_join_all(each).await?)
}

impl<A: Audience> Tour<A> {
    pub(super) async fn skew(&mut self) -> Result<String, Error> {
        let node = self.cluster.oldest();
        let cluster = self.settled().await?;
        let hot = *leads(&cluster).keys().next_back().ok_or("no node leads a shard")?;
        let room_in = |shard| {
            let mut names = (1..=CANDIDATES).map(|number| format!("room-{number}"));
            Some((names.find(|name| node.shard_of(name) == Some(shard))?, shard))
        };
        let shards = cluster.shards.iter().filter(|shard| shard.leader.as_ref() == Some(hot));
        let rooms: Vec<_> = shards.filter_map(|shard| room_in(shard.id)).take(ROOMS).collect();

        let mut players = Callers::default();
        for (room, _) in rooms.iter().cycle().take(rooms.len() * PLAYERS_A_ROOM) {
            let room = node.sharded::<Room>(room);
            players.add(move || room.ask(Play { spin_ms: Some(MOVE_COST) }));
        }
        let names: Vec<_> = rooms.iter().map(|(room, _)| room.as_str()).collect();
        self.audience.event(&format!("players crowd {}, all on node {hot}", names.join(", ")));

        let moved = self.until("the architect to move a shard", async |node| {
            let mut decisions = node.decisions().await.into_iter();
            let moved = decisions
                .find(|it| (it.action, it.outcome) == (Action::MoveLead, Outcome::Verified));
            let state = || format!("{} moves played", players.totals().calls);
            moved.map_or_else(|| Progress::Continue(state()), Progress::Break)
        });
        let moved = moved.await?;
        let played = players.finish().await?.calls;

        let scores = scores(&node, &rooms).await?;
        let kept: u64 = scores.iter().map(|score| score.moves).sum();
        if kept != u64::from(played) {
            return Err(format!("{played} moves were played, and the rooms know of {kept}").into());
        }
        let mut all = rooms.iter().zip(&scores);
        let found =
            all.find(|((_, shard), now)| shard.to_string() == moved.target && now.node != *hot);
        let ((room, shard), now) = found.ok_or(format!("no room went along with: {moved}"))?;
        Ok(format!(
            "shard {shard} and {room} went from {hot} to {}; {kept} of {played} moves kept",
            now.node
        ))
    }
}
