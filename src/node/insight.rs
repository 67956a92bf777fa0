//! What a node shows of its insides when another's dashboard asks.

#[cfg(feature = "http")]
mod asking;

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

#[cfg(feature = "http")]
pub(crate) use self::asking::{Live, Unseen};
use super::{pulses::Pulse, runtime::Parts};
use crate::{
    actor::Tree,
    codec::cbor,
    pool,
    transport::{Lane, Request},
};

/// An application may make up pools as it runs. The tree has no more rows than this either.
const POOLS_MAX: usize = 500;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Look {
    /// [`Recent`], over these many milliseconds.
    Recent(u64),
    /// [`Supervision`].
    Supervision,
}

impl Request for Look {
    const NAME: &'static str = "node.look.1";
    const LANE: Lane = Lane::Calls;
    /// CBOR, so that an answer can gain fields.
    type Reply = Bytes;
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Recent {
    /// Another one means that the node has started again, and its times with it.
    generation: u64,
    uptime_ms: u64,
    /// Of actors, since the start.
    failures: u64,
    samples: Vec<Pulse>,
}

/// One node's supervision tree, and what is beside it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Supervision {
    /// With pools' workers and sharded actors, which have no rows.
    actors: usize,
    tree: Tree,
    pools: Vec<pool::Status>,
}

pub(super) fn serve(parts: &Arc<Parts>) {
    let shown = parts.clone();
    parts.transport.handle::<Look, _>(move |_, look| std::future::ready(show(&shown, look)));
}

fn show(parts: &Parts, look: Look) -> Bytes {
    let shown = match look {
        Look::Recent(span_ms) => {
            let uptime_ms = parts.started.elapsed().as_millis() as u64;
            cbor::encode(&Recent {
                generation: parts.transport.identity().generation.0,
                uptime_ms,
                failures: parts.actors.failure_count(),
                samples: parts.pulses.since(uptime_ms.saturating_sub(span_ms)),
            })
        }
        Look::Supervision => cbor::encode(&Supervision {
            actors: parts.actors.status().actors,
            tree: parts.actors.tree(),
            pools: parts.pools.status().into_iter().take(POOLS_MAX).collect(),
        }),
    };
    shown.expect("it holds only plain data")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::fixtures::Samples;

    #[test]
    fn answers_match_their_fixtures() {
        Samples::default()
            .cbor::<Recent>("recent")
            .cbor::<Supervision>("supervision")
            .check("wire", "looks");
    }
}
