//! The checks of what must happen, and by when: progress, recovery, convergence and decisions.

use std::{collections::BTreeMap, time::Duration};

use super::CheckResult;
use crate::{
    architect::{Action, Decision, Outcome},
    cluster::{ClusterStatus, NodeState},
    collections::{VecMap, VecSet},
    ids::NodeName,
    sim::{
        history::{CallRecord, History, Survey},
        plan::OperationKind,
        scenario::name_of,
    },
};

/// No workload has only failed. Counters have checks of their own.
pub(super) fn progress(history: &History) -> CheckResult {
    let mut successes = VecMap::<_, usize>::new();
    for call in history.calls.iter().filter(|call| call.began < history.healed) {
        let kind = match &call.kind {
            OperationKind::Add { .. } | OperationKind::Get => continue,
            OperationKind::Play { .. } => "room",
            OperationKind::Run { .. } => "jobs",
            OperationKind::Custom { workload, .. } => workload,
        };
        *successes.entry(kind).or_default() += usize::from(call.answer.is_success());
    }
    match successes.into_iter().find(|(_, count)| *count == 0) {
        Some((kind, _)) => Err(format!("no operation of the workload `{kind}` succeeded")),
        None => Ok("no workload has only failed".into()),
    }
}

pub(super) fn recovery(history: &History, limit: Duration) -> CheckResult {
    let recovered = history.recovered.ok_or("some calls were never answered after the healing")?;
    in_time("every node was served", recovered.saturating_sub(history.healed), limit)
}

pub(super) fn convergence(history: &History, replicas: usize, limit: Duration) -> CheckResult {
    let took = history.survey.at.saturating_sub(history.healed);
    settled(&history.survey, replicas)
        .map_err(|why| format!("{took:?} after the healing, {why}"))?;
    in_time("membership and placement had settled", took, limit)
}

fn in_time(what: &str, took: Duration, limit: Duration) -> CheckResult {
    let text = format!("{what} {took:.1?} after the healing; the limit is {limit:?}");
    if took <= limit { Ok(text) } else { Err(text) }
}

/// Whether all members see each other up, and agree on a full placement. If not, why.
pub(crate) fn settled(survey: &Survey, replicas: usize) -> Result<(), String> {
    let members: VecSet<_> = survey.members.iter().cloned().collect();
    let (first, agreed) = survey.views.first().ok_or("no node answers")?;
    for member in &members {
        let view = survey.views.iter().find(|(node, _)| node == member);
        let (_, view) = view.ok_or_else(|| format!("{member} does not answer"))?;
        membership(view, &members).map_err(|why| format!("{member} sees {why}"))?;
        if view.shards != agreed.shards {
            let differs = view.shards.iter().zip(&agreed.shards).find(|(one, other)| one != other);
            return Err(format!("{member} and {first} disagree on the shards: {differs:?}"));
        }
    }
    for shard in &agreed.shards {
        let id = shard.id;
        let on = &shard.replicas;
        let leader = shard.leader.as_ref().ok_or_else(|| format!("shard {id} has no leader"))?;
        let is_full = on.len() == replicas.min(members.len()) && on.contains(leader);
        if !is_full || !on.iter().all(|node| members.contains(node)) {
            return Err(format!("shard {id} is led by {leader} and has its replicas on {on:?}"));
        }
        if let Some(ideal) = survey.ideal.as_ref().and_then(|ideal| ideal.get(id.index()))
            && (ideal.first() != Some(leader) || !ideal.iter().all(|node| on.contains(node)))
        {
            return Err(format!(
                "shard {id} is on {on:?} under {leader}, and belongs on {ideal:?}"
            ));
        }
    }
    if agreed.shards.is_empty() { Err("there are no shards".into()) } else { Ok(()) }
}

fn membership(view: &ClusterStatus, members: &[NodeName]) -> Result<(), String> {
    let names: Vec<_> = view.nodes.iter().map(|node| node.name.clone()).collect();
    if names != members {
        return Err(format!("the nodes {names:?} in place of {members:?}"));
    }
    match view.nodes.iter().find(|node| node.state != NodeState::Up) {
        Some(node) => Err(format!("{} as {}", node.name, node.state)),
        None if view.all_connected => Ok(()),
        None => Err("nodes that are not connected".into()),
    }
}

/// Every counter operation is answered within `limit` of its first attempt.
pub(super) fn answer_within(calls: &[CallRecord], limit: Duration) -> CheckResult {
    let mut operations = BTreeMap::new();
    for call in calls.iter().filter(|it| it.kind.is_for_counter()) {
        let (began, ended) =
            operations.entry(call.operation).or_insert((call.began, Duration::MAX));
        *began = call.began.min(*began);
        if call.answer.is_success() {
            *ended = call.ended.min(*ended);
        }
    }
    let slowest = operations.into_values().max_by_key(|&(began, ended)| ended - began);
    let (began, ended) = slowest.ok_or("no operation was made")?;
    if ended == Duration::MAX {
        return Err(format!("the operation at {began:?} was never answered"));
    }
    let took = ended - began;
    let text = format!("the slowest, at {began:.1?}, took {took:.1?}; the limit is {limit:?}");
    if took <= limit { Ok(text) } else { Err(text) }
}

pub(super) fn decisions(made: &[Decision], expected: &[Action]) -> CheckResult {
    let verified = || made.iter().filter(|it| it.outcome == Outcome::Verified);
    match expected.iter().find(|&&action| !verified().any(|it| it.action == action)) {
        Some(action) => Err(format!("the architect verified no `{}`", name_of(action))),
        None => Ok(format!("the architect verified {} decisions", verified().count())),
    }
}
