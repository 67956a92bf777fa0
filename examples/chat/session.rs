//! One client's socket. It holds nothing that the client could not bring to another node: the
//! number of the last line that it saw, and what it has said without hearing it back.

use std::time::Duration;

use axum::{
    BoxError,
    extract::{
        Path, Query, State, WebSocketUpgrade,
        ws::{Message, WebSocket},
    },
    http::StatusCode,
    response::Response,
};
use greenroom::{
    Node,
    actor::{Address, Reason},
    entity::Sourced,
};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::room::{After, Line, Room, Say};

/// Many failovers long. When a call or a client takes longer, the socket closes.
const PATIENCE: Duration = Duration::from_secs(30);

/// A topic may lose a message, so a session also looks for news unasked.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Far above a line's limit, so that one that is merely too long gets its refusal.
const FRAME_BYTES_MAX: usize = 64 * 1024;

/// The room's name is part of its topic's.
const NAME_BYTES_MAX: usize = 100;

#[derive(Deserialize)]
pub struct Resume {
    #[serde(default)]
    after: u64,
}

/// What a client is sent.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Frame {
    Line(Line),
    Refused { id: Option<String>, why: String },
}

pub async fn open(
    State(node): State<Node>,
    Path(room): Path<String>,
    Query(Resume { after }): Query<Resume>,
    upgrade: WebSocketUpgrade,
) -> Result<Response, (StatusCode, String)> {
    if room.len() > NAME_BYTES_MAX {
        let why = format!("a room's name has at most {NAME_BYTES_MAX} bytes");
        return Err((StatusCode::BAD_REQUEST, why));
    }
    let upgrade = upgrade.max_frame_size(FRAME_BYTES_MAX).max_message_size(FRAME_BYTES_MAX);
    Ok(upgrade.on_upgrade(move |socket| async move {
        if let Err(error) = run(&node, &room, after, socket).await {
            eprintln!("a session in {room:?} has ended: {error}");
        }
    }))
}

async fn run(node: &Node, name: &str, mut seen: u64, mut ws: WebSocket) -> Result<(), BoxError> {
    let room = node.sharded::<Sourced<Room>>(name);
    // The bell only says that there is news. The lines and their order come from the room.
    let bell = node.topic::<()>(&format!("chat/{name}"));
    let mut rings = bell.subscribe_with_capacity(1).await?;
    loop {
        for line in room.ask_within(After(seen), PATIENCE).await? {
            seen = line.number;
            send(&mut ws, Frame::Line(line)).await?;
        }
        tokio::select! {
            frame = ws.recv() => match frame.transpose()? {
                Some(Message::Text(json)) => match say(&room, &json).await? {
                    Some(refusal) => send(&mut ws, refusal).await?,
                    None => bell.publish(&()).await?,
                },
                Some(_) => {}
                None => return Ok(()),
            },
            _ = timeout(LOOK_EVERY, rings.recv()) => {}
        }
    }
}

/// Returns the refusal of what must not be said again. After an error, the client should.
async fn say(room: &Address<Sourced<Room>>, json: &str) -> Result<Option<Frame>, BoxError> {
    let said: Say = match serde_json::from_str(json) {
        Ok(said) => said,
        Err(error) => return Ok(Some(Frame::Refused { id: None, why: error.to_string() })),
    };
    let id = said.id.clone();
    // Under its key a line is added once, however many nodes are told it.
    let why = match room.keyed(&id).ask_within(said, PATIENCE).await {
        Ok(verdict) => verdict.err(),
        Err(error) => match error.reason() {
            reason @ (Reason::KeyReused | Reason::TooLarge) => Some(reason.to_string()),
            _ => return Err(error.into()),
        },
    };
    Ok(why.map(|why| Frame::Refused { id: Some(id), why }))
}

async fn send(ws: &mut WebSocket, frame: Frame) -> Result<(), BoxError> {
    let json = serde_json::to_string(&frame)?;
    Ok(timeout(PATIENCE, ws.send(Message::text(json))).await??)
}
