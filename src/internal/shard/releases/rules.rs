//! When a release is accepted as a member's, and when a format is put to use. Pure.

use serde::{Deserialize, Serialize};

use super::{Format, MemberRelease, Need, Release, ReleaseTable, Versions, release::FormatSupport};
use crate::{collections::VecSet, ids::NodeName, membership, shard::Roster};

/// A type, message, activity or patch of the application, across the releases that are running.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FormatStatus {
    /// Such as `entity:account`.
    pub name: String,
    /// The highest version that has been put to use; 0 if only the name has. A release that does
    /// not read it is refused.
    pub in_use: Option<u32>,
    /// The highest version that any member reads. What has no versions has 1.
    pub newest: Option<u32>,
    /// The members that do not read `newest`, which is not used until there are none.
    pub lacking: Vec<NodeName>,
}

impl Roster {
    /// If all founders run `release`, what that writes is in use from the start. So a cluster that
    /// is never upgraded never needs the control shard for a first use.
    pub(in crate::shard) fn found_on(&mut self, release: &Release) {
        let digest = release.support.digest();
        self.releases.supports.insert(digest, release.support.clone());
        for member in self.members.values_mut() {
            member.release.take_if(|it| it.digest != digest);
        }
        if self.members.values().all(|member| member.release.is_some()) {
            self.releases.in_use = release.writes.clone();
        }
    }

    /// Notes the release of `seen`, and says whether it may be a member on that.
    pub(in crate::shard) fn accepts_release_of(&mut self, seen: &membership::Member) -> bool {
        let Some(offered) = MemberRelease::of(seen) else { return false };
        let known = self.member_on(&seen.name, seen.store);
        match known.and_then(|known| known.release) {
            Some(known) if known == offered => return true,
            // Old news of an earlier run must not undo what a later one relies on.
            Some(known) if known.generation > offered.generation => return false,
            _ => {}
        }
        let ReleaseTable { supports, in_use } = &mut self.releases;
        let support = supports.get(&offered.digest).cloned();
        let support = support.or_else(|| FormatSupport::from_gossip(&seen.values));
        let Some(support) = support.filter(|it| it.unreadable_of(in_use).is_none()) else {
            return false;
        };
        supports.insert(offered.digest, support);
        true
    }

    /// Forgets the releases that no member runs, and the formats that all have dropped.
    pub(in crate::shard) fn tidy_releases(&mut self) {
        let run: VecSet<_> =
            self.members.values().map(|it| it.release.map(|it| it.digest)).collect();
        let ReleaseTable { supports, in_use } = &mut self.releases;
        supports.retain(|digest, _| run.contains(&Some(*digest)));
        if !run.is_empty() && !run.contains(&None) {
            in_use.retain(|format, _| !supports.values().all(|it| it.drops(format)));
        }
    }

    /// `None` for a member whose release is not known yet.
    fn supports(&self) -> impl Iterator<Item = (&NodeName, Option<&FormatSupport>)> {
        self.members.iter().map(|(name, member)| {
            (name, member.release.and_then(|it| self.releases.supports.get(&it.digest)))
        })
    }

    /// The members that are known not to read what is needed.
    pub(super) fn lacking(&self, need: &Need) -> Vec<NodeName> {
        let lacking =
            self.supports().filter(|(_, it)| it.is_some_and(|it| !need.is_met_by(&it.reads)));
        lacking.map(|(name, _)| name.clone()).collect()
    }

    /// The nodes that could come to lead a shard, and of which the roster knows no release: members
    /// whose release is not accepted yet, and retired nodes that are still among the shards' `voters`.
    pub(super) fn of_unknown_release(&self, voters: &VecSet<NodeName>) -> VecSet<NodeName> {
        let unknown = self.supports().filter(|(_, it)| it.is_none()).map(|(name, _)| name);
        unknown.chain(voters.iter().filter(|it| !self.members.contains_key(*it))).cloned().collect()
    }

    pub(super) fn is_read_by_any(&self, format: &Format) -> bool {
        self.releases.supports.values().any(|it| it.reads.contains_key(format))
    }

    pub(super) fn put_to_use(&mut self, need: &Need, voters: &VecSet<NodeName>) {
        if !need.is_met_by(&self.releases.in_use)
            && self.lacking(need).is_empty()
            && self.of_unknown_release(voters).is_empty()
        {
            tracing::info!("putting {need} to use; releases that cannot read it will be refused");
            need.clone().raise(&mut self.releases.in_use);
        }
    }

    /// By name. Messages of sharded actors are left out once all members have them.
    pub(crate) fn formats(&self) -> Vec<FormatStatus> {
        let ReleaseTable { supports, in_use } = &self.releases;
        let mut newest = Versions::new();
        for (format, version) in supports.values().flat_map(|it| &it.reads) {
            format.clone().at(*version).raise(&mut newest);
        }
        let all: VecSet<_> = newest.keys().chain(in_use.keys()).collect();
        let status = |format: &Format| {
            let newest = newest.get(format).copied();
            let lacking = self.lacking(&format.clone().at(newest.unwrap_or(0)));
            (!format.is_message() || !lacking.is_empty()).then(|| FormatStatus {
                name: format.as_str().into(),
                in_use: in_use.get(format).copied(),
                newest,
                lacking,
            })
        };
        all.into_iter().filter_map(status).collect()
    }
}
