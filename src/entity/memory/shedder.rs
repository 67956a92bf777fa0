//! Stops the idlest activations of a node, of whatever type, as many as its ceiling asks for.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::MemoryBudget;
use crate::{
    collections::sort_by_key,
    entity::{Activations, activations::IdleActor},
};

/// A search looks at every activation, so it lists this part of them, to last for a while.
const LISTED_DIVISOR: usize = 8;
const LISTED_MIN: usize = 256;

/// Searches are at least this far apart…
const SEARCH_GAP: Duration = Duration::from_millis(50);

/// …and take at most a fifth of the time.
const REST_PER_SEARCH: u32 = 4;

/// An older list would pass over those that have become idler since.
const LIST_KEPT: Duration = Duration::from_secs(5);

/// One that has not stopped by then had work in hand.
const STOPS_WITHIN: Duration = Duration::from_secs(1);

pub(crate) struct Shedder {
    budget: Arc<MemoryBudget>,
    types: Vec<Arc<Activations>>,
    /// The idlest last, each with the index of its type.
    idlest: Vec<(usize, IdleActor)>,
    next_search: Instant,
    /// Those that were told to stop, and when.
    stopping: Vec<(usize, IdleActor, Instant)>,
}

impl Shedder {
    pub(in crate::entity) fn new(budget: Arc<MemoryBudget>, types: Vec<Arc<Activations>>) -> Self {
        Self {
            budget,
            types,
            idlest: Vec::new(),
            next_search: Instant::now(),
            stopping: Vec::new(),
        }
    }

    pub(crate) async fn step(&mut self) {
        let now = Instant::now();
        self.stopping.retain(|(kind, actor, since)| {
            !self.types[*kind].forget_if_ended(actor) && now - *since < STOPS_WITHIN
        });
        if now >= self.next_search + LIST_KEPT {
            self.idlest = Vec::new();
            self.stopping.shrink_to_fit();
        }
        let staying = self.budget.running().saturating_sub(self.stopping.len());
        let excess = self.budget.ceiling.lock().excess(staying);
        let mut shed = self.shed(excess);
        if shed < excess && now >= self.next_search {
            self.search((staying / LISTED_DIVISOR).max(excess).max(LISTED_MIN)).await;
            self.next_search = Instant::now() + SEARCH_GAP.max(now.elapsed() * REST_PER_SEARCH);
            shed += self.shed(excess - shed);
        }
        self.budget.ceiling.lock().note_shed(shed, excess);
    }

    /// Returns how many were told to stop.
    fn shed(&mut self, wanted: usize) -> usize {
        let now = Instant::now();
        let mut shed = 0;
        while shed < wanted
            && let Some((kind, actor)) = self.idlest.pop()
        {
            if self.types[kind].shed_if_still_idle(&actor, now) {
                self.stopping.push((kind, actor, now));
                shed += 1;
            }
        }
        shed
    }

    async fn search(&mut self, listed: usize) {
        let keep_idlest = |found: &mut Vec<(usize, IdleActor)>| {
            sort_by_key(found, |(_, actor)| Reverse(actor.since));
            found.drain(..found.len().saturating_sub(listed));
        };
        for (kind, actors) in self.types.iter().enumerate() {
            let mut parts = actors.search_idle();
            while let Some(part) = parts.next_part() {
                self.idlest.extend(part.into_iter().map(|actor| (kind, actor)));
                if self.idlest.len() >= 2 * listed {
                    keep_idlest(&mut self.idlest);
                }
                // Supervision shares this thread.
                tokio::task::yield_now().await;
            }
        }
        keep_idlest(&mut self.idlest);
    }
}
