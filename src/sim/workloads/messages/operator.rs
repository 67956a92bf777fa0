//! Lists parked messages and repairs them, through the public API.

use futures_util::future::try_join_all;

use super::{
    SharedObservations,
    party::{self, Numbered, PartyCommand, Remedy},
};
use crate::node::Node;

/// Small, so that lists have several pages.
const PAGE: usize = 40;

pub(super) struct Listed {
    id: String,
    pub(super) to: String,
    pub(super) message: Numbered,
}

/// The parties' parked messages. An application may have its own beside them.
pub(super) async fn list(node: &Node) -> Result<Vec<Listed>, String> {
    let mut all = Vec::new();
    let mut after = None;
    loop {
        let page = node.parked().list(after.as_deref(), PAGE).await;
        let page = page.map_err(|error| format!("the list of parked messages: {error}"))?;
        for parked in page.messages.into_iter().filter(|it| it.to.kind == party::KIND) {
            let Ok(PartyCommand::Take(message)) = serde_json::from_str(&parked.body) else {
                panic!("nobody has sent {parked:?}");
            };
            all.push(Listed { id: parked.id, to: parked.to.key, message });
        }
        after = page.next;
        if after.is_none() {
            return Ok(all);
        }
    }
}

/// Gives its remedy to each poison that is parked and `is_chosen`, even behind another.
pub(super) async fn repair(
    node: &Node,
    observed: &SharedObservations,
    mut is_chosen: impl FnMut() -> bool,
) -> Result<(), String> {
    let repair = async |Listed { id, to, message }: Listed| {
        let Some(poison) = message.poison else { return Ok(()) };
        if poison.remedy == Remedy::Discard {
            observed.lock().discarded.insert(poison.id);
            if !node.parked().discard(&id).await.map_err(|error| error.to_string())? {
                return Ok(());
            }
        }
        party::ask(node, &to, PartyCommand::Cure(poison.id)).await?;
        if poison.remedy == Remedy::CureAndRetry {
            node.parked().retry(&id).await.map_err(|error| error.to_string())?;
        }
        Ok::<_, String>(())
    };
    let chosen = list(node).await?.into_iter().filter(|_| is_chosen());
    try_join_all(chosen.map(repair)).await.map(drop)
}
