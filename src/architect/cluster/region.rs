//! The rule that keeps the leads in the preferred region.

use tokio::time::Instant;

use super::{
    roster_change::{EFFECT_TIMEOUT, RosterChange},
    sample::ClusterSample,
};
use crate::{
    architect::{
        Action, Config,
        condition::ConditionTracker,
        proposal::{Benefit, Candidate, Proposal, SafetyCheck},
        rule::{Review, Rule, Trial},
    },
    ids::NodeName,
};

#[derive(Default)]
pub(crate) struct RegionRule {
    /// The roster does not have the configured region.
    differs: ConditionTracker,
}

fn leads_outside(region: &str, cluster: &ClusterSample) -> f64 {
    let is_inside = |leader: &NodeName| cluster.is_in(leader, region);
    cluster.shards.iter().filter(|shard| !shard.leader.as_ref().is_some_and(is_inside)).count()
        as f64
}

impl Rule for RegionRule {
    type Sample = ClusterSample;
    type Change = RosterChange;

    fn observe(&mut self, cluster: &ClusterSample, config: &Config, now: Instant) {
        self.differs.record_strictly(cluster.lead_region != config.preferred_region, now);
    }

    fn propose(&self, cluster: &ClusterSample, config: &Config) -> Vec<Candidate<RosterChange>> {
        let Some(signal) = self.differs.sustained(config.move_after) else { return Vec::new() };
        let proposal = match (&config.preferred_region, &cluster.lead_region) {
            (Some(region), _) => {
                let live = cluster.nodes.keys().filter(|node| cluster.is_in(node, region)).count();
                let text = format!("keep the leads in region {region:?}: it is preferred");
                Proposal::new(Action::PreferRegion, region, signal, text)
                    .requiring(SafetyCheck::count_at_least("its live nodes", live, 1))
                    .expecting(Benefit::less(
                        "leads_outside_it",
                        leads_outside(region, cluster),
                        0.0,
                    ))
            }
            (None, Some(region)) => {
                let text =
                    format!("let the leads leave region {region:?}: it is no longer preferred");
                let benefit = Benefit::less("preferred_regions", 1.0, 0.0);
                Proposal::new(Action::PreferRegion, region, signal, text).expecting(benefit)
            }
            (None, None) => return Vec::new(),
        };
        vec![proposal.by(RosterChange::Region(config.preferred_region.clone()))]
    }

    fn review(
        &mut self,
        trial: &mut Trial<RosterChange>,
        cluster: &ClusterSample,
        _: &Config,
    ) -> Review<RosterChange> {
        let RosterChange::Region(Some(region)) = &trial.change else {
            let regions = f64::from(cluster.lead_region.is_some());
            return trial.helps_if(regions == 0.0, regions, "a region is still preferred", None);
        };
        let outside = leads_outside(region, cluster);
        // If not all leads have moved in time, half will do.
        let share_wanted = if trial.age < EFFECT_TIMEOUT { 1.0 } else { 0.5 };
        let have_moved = trial.benefit.share_reached(outside) >= share_wanted;
        trial.helps_if(
            have_moved,
            outside,
            "the leads did not move",
            Some(RosterChange::Region(None)),
        )
    }
}
