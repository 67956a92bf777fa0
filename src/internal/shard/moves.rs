//! The next step from a shard's members towards its target, as a pure function.
//!
//! The step depends on nothing but the members, so any leader can take up a move that was cut
//! short. In full: add a learner, let it catch up, swap voters by joint consensus, hand over the
//! lead, make the old leader a learner, remove that learner. A leader never demotes itself.
//!
//! Removal is a step of its own because its entry tells a majority of the new voters that the
//! joint change is over. Until then they might need the old replica's vote.

use super::members::{Members, Peer, Target};
use crate::{collections::VecSet, ids::ReplicaId};

/// How a replica looks to its leader.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fitness {
    /// It has not answered lately.
    Silent,
    /// It answers, but its node is stopping.
    Leaving,
    /// It answers, and lacks part of the log or of what the layers above copy to it.
    Behind,
    /// It can vote, but the layers above would lose something if it led.
    Unsuited,
    Fit,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum MoveStep {
    Change(MemberChange),
    HandLead(ReplicaId),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum MemberChange {
    AddLearner(Peer),
    RemoveLearner(ReplicaId),
    EnterJoint { voters: VecSet<ReplicaId> },
    LeaveJoint,
}

pub(super) fn next_step(
    members: &Members,
    leader: ReplicaId,
    target: Option<&Target>,
    fitness: impl Fn(ReplicaId) -> Fitness,
) -> Option<MoveStep> {
    let change = |change| Some(MoveStep::Change(change));
    if members.is_joint() {
        if members.voters.contains(&leader) {
            return change(MemberChange::LeaveJoint);
        }
        return successor(members, leader, target, fitness).map(MoveStep::HandLead);
    }
    let target = target?;
    let wanted = || target.voters.iter().chain(&target.learners);
    if let Some(id) = members.learners().find(|id| wanted().all(|peer| *peer != members.peers[id]))
    {
        return change(MemberChange::RemoveLearner(id));
    }
    if let Some(peer) = wanted().find(|peer| members.id_of(peer).is_none()) {
        return change(MemberChange::AddLearner(peer.clone()));
    }
    let order: Vec<_> = target.voters.iter().filter_map(|peer| members.id_of(peer)).collect();
    let voters: VecSet<_> = order.iter().copied().chain([leader]).collect();
    if voters != members.voters {
        let is_fit = |id: ReplicaId| id == leader || fitness(id) >= Fitness::Unsuited;
        let keeps_quorum = voters.iter().filter(|&&id| is_fit(id)).count() > voters.len() / 2;
        if keeps_quorum && voters.difference(&members.voters).all(|&id| is_fit(id)) {
            return change(MemberChange::EnterJoint { voters });
        }
        return None;
    }
    let may_lead = |id: &ReplicaId| *id == leader || fitness(*id) == Fitness::Fit;
    order.into_iter().find(may_lead).filter(|&id| id != leader).map(MoveStep::HandLead)
}

/// The best voter to lead in place of `leader`.
pub(super) fn successor(
    members: &Members,
    leader: ReplicaId,
    target: Option<&Target>,
    fitness: impl Fn(ReplicaId) -> Fitness,
) -> Option<ReplicaId> {
    let preferred = target.iter().flat_map(|t| &t.voters).filter_map(|peer| members.id_of(peer));
    preferred
        .chain(members.voters.iter().copied())
        .find(|&id| id != leader && members.voters.contains(&id) && fitness(id) == Fitness::Fit)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::StoreId;

    fn peer(name: char) -> Peer {
        let store = StoreId(name.is_uppercase().into());
        Peer { node: name.to_lowercase().to_string().parse().unwrap(), store }
    }

    /// One letter a node; a capital stands for the same node with another store.
    fn target(names: &str) -> Target {
        Target { voters: names.chars().map(peer).collect(), learners: Vec::new() }
    }

    /// Takes steps until there is none. Returns the leader, the voters and the number of hand-overs.
    fn settle(members: &mut Members, to: &str, silent: &str) -> (Peer, Vec<Peer>, usize) {
        let mut leader = ReplicaId(1);
        let mut hand_overs = 0;
        for _ in 0..20 {
            let fitness = |id| match silent.chars().any(|name| peer(name) == members.peers[&id]) {
                true => Fitness::Silent,
                false => Fitness::Fit,
            };
            match next_step(members, leader, Some(&target(to)), fitness) {
                Some(MoveStep::HandLead(id)) => {
                    leader = id;
                    hand_overs += 1;
                }
                Some(MoveStep::Change(MemberChange::AddLearner(peer))) => {
                    members.last_id += 1;
                    members.peers.insert(ReplicaId(members.last_id), peer);
                }
                Some(MoveStep::Change(MemberChange::RemoveLearner(id))) => {
                    drop(members.peers.remove(&id))
                }
                Some(MoveStep::Change(MemberChange::EnterJoint { voters })) => {
                    members.outgoing = std::mem::replace(&mut members.voters, voters);
                }
                Some(MoveStep::Change(MemberChange::LeaveJoint)) => members.outgoing.clear(),
                None => {
                    let voters = members.voters.iter().map(|id| members.peers[id].clone());
                    return (members.peers[&leader].clone(), voters.collect(), hand_overs);
                }
            }
            assert!(members.voters.contains(&leader), "a leader demoted itself");
        }
        panic!("the move does not end");
    }

    #[test]
    fn every_move_ends_at_its_target_with_at_most_one_hand_over() {
        let moves = [("abc", "abd"), ("abc", "dbc"), ("abc", "def"), ("a", "b"), ("a", "bac")];
        for (from, to) in moves.into_iter().chain([("abc", "cab"), ("abc", "aBc"), ("abc", "c")]) {
            let mut members = Members::founding(target(from));
            let (leader, mut voters, hand_overs) = settle(&mut members, to, "");
            let mut wanted = target(to).voters;
            assert_eq!(leader, wanted[0], "{from} to {to}");
            voters.sort();
            wanted.sort();
            assert_eq!((voters, members.peers.len()), (wanted, to.len()), "{from} to {to}");
            assert!(hand_overs <= 1, "{from} to {to}");
        }
    }

    #[test]
    fn a_silent_learner_gets_no_vote_and_is_removed_when_the_move_is_undone() {
        let mut members = Members::founding(target("abc"));
        assert_eq!(settle(&mut members, "abd", "d").1, target("abc").voters);
        settle(&mut members, "abc", "d");
        assert_eq!(members.peers.len(), 3);
        settle(&mut members, "abd", "");
        assert_eq!(members.id_of(&peer('d')), Some(ReplicaId(5)), "an id was used twice");
    }

    #[test]
    fn the_lead_goes_to_the_first_voter_that_answers() {
        let mut members = Members::founding(target("abc"));
        assert_eq!(settle(&mut members, "bca", "b").0, peer('c'));
    }

    #[test]
    fn a_move_that_would_cost_the_quorum_waits() {
        let mut members = Members::founding(target("abc"));
        assert_eq!(settle(&mut members, "ab", "b").1, target("abc").voters);
    }

    #[test]
    fn an_outgoing_leader_hands_over_before_the_joint_change_ends() {
        let mut members = Members::founding(target("abc"));
        members.outgoing = members.voters.clone();
        members.voters.remove(&ReplicaId(1));
        let step = next_step(&members, ReplicaId(1), None, |_| Fitness::Fit);
        assert_eq!(step, Some(MoveStep::HandLead(ReplicaId(2))));
    }
}
