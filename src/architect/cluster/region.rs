//! The rule that keeps the leads in the preferred region.

use tokio::time::Instant;

use super::{Amendment, FIRST_HOLD, PATIENCE, Snapshot};
use crate::{
    architect::{
        Action, Config,
        gate::{Benefit, Guard, Proposal},
        governor::{Finding, Plan, Rule, Trial},
        streak::Streak,
    },
    ids::NodeName,
};

#[derive(Default)]
pub(in crate::architect) struct Region {
    /// The roster does not have the configured region.
    differs: Streak,
}

fn leads_outside(region: &str, now: &Snapshot) -> f64 {
    let is_inside = |leader: &NodeName| now.is_in(leader, region);
    now.shards.iter().filter(|shard| !shard.leader.as_ref().is_some_and(is_inside)).count() as f64
}

impl Rule for Region {
    type Snapshot = Snapshot;
    type Change = Amendment;

    fn observe(&mut self, snapshot: &Snapshot, config: &Config, now: Instant) {
        self.differs.note_strictly(snapshot.lead_region != config.preferred_region, now);
    }

    fn propose(&self, now: &Snapshot, config: &Config) -> Vec<Plan<Amendment>> {
        let Some(signal) = self.differs.sustained(config.move_after) else { return Vec::new() };
        let proposal = match (&config.preferred_region, &now.lead_region) {
            (Some(region), _) => {
                let is_inside =
                    |node: &NodeName| now.is_in(node, region) && now.nodes.contains_key(node);
                let live = now.nodes.keys().filter(|node| is_inside(node)).count();
                let text = format!("keep the leads in region {region:?}: it is preferred");
                Proposal::new(Action::PreferRegion, region, signal, text)
                    .guarded([Guard::at_least("its live nodes", live, 1)])
                    .expecting(Benefit::less("leads_outside_it", leads_outside(region, now), 0.0))
            }
            (None, Some(region)) => {
                let text =
                    format!("let the leads leave region {region:?}: it is no longer preferred");
                Proposal::new(Action::PreferRegion, region, signal, text).expecting(Benefit::less(
                    "preferred_regions",
                    1.0,
                    0.0,
                ))
            }
            (None, None) => return Vec::new(),
        };
        vec![(proposal, Some(Amendment::Region(config.preferred_region.clone())))]
    }

    fn review(
        &mut self,
        trial: &mut Trial<Amendment>,
        now: &Snapshot,
        _: &Config,
    ) -> Option<Finding<Amendment>> {
        let Amendment::Region(Some(region)) = &trial.change else {
            return match now.lead_region {
                None => Some(trial.helped(0.0)),
                Some(_) => (trial.age >= PATIENCE)
                    .then(|| trial.failed(1.0, "a region is still preferred", None, FIRST_HOLD)),
            };
        };
        let outside = leads_outside(region, now);
        match trial.benefit.share_reached(outside) {
            1.0.. => Some(trial.helped(outside)),
            _ if trial.age < PATIENCE => None,
            0.5.. => Some(trial.helped(outside)),
            _ => Some(trial.failed(
                outside,
                "the leads did not move",
                Some(Amendment::Region(None)),
                FIRST_HOLD,
            )),
        }
    }
}
