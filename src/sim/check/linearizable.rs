//! Linearizability of each counter, by the Wing-Gong-Lowe search of `todc-utils`.
//!
//! That search is exponential in the calls that overlap, and an outage makes hundreds overlap.
//! Three reductions keep it near linear. None changes a verdict, because a counter only grows:
//!
//! - Of the reads of one value, only the first to end and the last to begin constrain anything.
//! - A value never comes back, so no write is placed before all reads of the value it replaces.
//! - If every write has an answer, the history is cut by value into windows. In each, one write
//!   stands for all earlier windows, and begins when the last of their calls began.

use std::{cell::Cell, collections::BTreeMap, marker::PhantomData, time::Duration};

use todc_utils::{Action, History, Specification, WGLChecker};

use super::{
    CheckResult,
    counters::{Counter, Read},
};
use crate::collections::{VecMap, sort_by_key};

/// The search copies its whole history at every step.
const WINDOW: usize = 64;

/// Steps for each call, after which a search gives up. Only unanswered writes come near it.
const STEPS_A_CALL: usize = 2000;

#[derive(Debug, Clone, Copy)]
struct Interval {
    began: Duration,
    ended: Duration,
    /// 0 for a read.
    adds: u64,
    /// `None` for a write without an answer, which never ends, and so may be placed after all else.
    value: Option<u64>,
}

#[derive(Debug)]
struct Search {
    /// How many reads gave each value.
    reads: VecMap<u64, usize>,
    steps_left: Cell<usize>,
}

struct Model<'a>(PhantomData<&'a Search>);

impl<'a> Specification for Model<'a> {
    /// The value, and how many of its reads have been placed.
    type State = (u64, usize);
    type Operation = (Interval, &'a Search);

    fn init() -> Self::State {
        (0, 0)
    }

    fn apply(
        (call, search): &Self::Operation,
        &(value, read): &Self::State,
    ) -> (bool, Self::State) {
        let steps = search.steps_left.replace(search.steps_left.get().saturating_sub(1));
        let next = value + call.adds;
        let fits = steps > 0 && call.value.is_none_or(|seen| seen == next);
        match call.adds {
            0 => (fits, (value, read + 1)),
            _ => (fits && read == search.reads.get(&value).copied().unwrap_or(0), (next, 0)),
        }
    }
}

pub(super) fn check(counters: &BTreeMap<usize, Counter>) -> CheckResult {
    for (key, counter) in counters {
        check_counter(counter).map_err(|problem| format!("counter {key}: {problem}"))?;
    }
    let calls: usize = counters.values().map(|it| it.writes.len() + it.reads.len()).sum();
    Ok(format!("{calls} calls to {} counters", counters.len()))
}

fn check_counter(counter: &Counter) -> Result<(), String> {
    let calls = intervals(counter);
    if calls.iter().any(|call| call.value.is_none()) {
        return search(&calls);
    }
    let mut earlier = None::<Interval>;
    for window in calls.chunks(WINDOW) {
        search(&earlier.iter().chain(window).copied().collect::<Vec<_>>())?;
        let began = earlier.iter().chain(window).map(|call| call.began).max().unwrap_or_default();
        let value = window.last().and_then(|call| call.value);
        earlier = value.map(|adds| Interval { began, ended: Duration::MAX, adds, value });
    }
    Ok(())
}

/// By value, each write before the reads of its result.
fn intervals(counter: &Counter) -> Vec<Interval> {
    let mut extremes = BTreeMap::<u64, [Read; 2]>::new();
    for &read in &counter.reads {
        let [first, last] = extremes.entry(read.value).or_insert([read; 2]);
        *first = std::cmp::min_by_key(*first, read, |it| it.ended);
        *last = std::cmp::max_by_key(*last, read, |it| it.began);
    }
    let reads = extremes.into_values().flatten().map(|Read { began, ended, value }| Interval {
        began,
        ended,
        adds: 0,
        value: Some(value),
    });
    let writes = counter.writes.values().map(|write| Interval {
        began: write.began,
        ended: write.answers.first().map_or(Duration::MAX, |answer| answer.0),
        adds: write.n,
        value: write.answers.first().map(|answer| answer.1),
    });
    let mut calls: Vec<_> = writes.chain(reads).collect();
    sort_by_key(&mut calls, |call| call.value);
    calls
}

fn search(calls: &[Interval]) -> Result<(), String> {
    let mut search =
        Search { reads: VecMap::new(), steps_left: Cell::new(calls.len() * STEPS_A_CALL) };
    for value in calls.iter().filter(|call| call.adds == 0).filter_map(|call| call.value) {
        *search.reads.entry(value).or_default() += 1;
    }
    // At equal times beginnings come first: such calls count as overlapping.
    let both = |(id, call): (usize, &Interval)| [(call.began, false, id), (call.ended, true, id)];
    let mut edges: Vec<_> = calls.iter().enumerate().flat_map(both).collect();
    sort_by_key(&mut edges, |&edge| edge);
    let actions = edges.into_iter().map(|(_, is_end, id)| {
        (id, if is_end { Action::Response } else { Action::Call }((calls[id], &search)))
    });
    if WGLChecker::<Model<'_>>::is_linearizable(History::from_actions(actions.collect())) {
        return Ok(());
    }
    let unanswered = calls.iter().filter(|call| call.value.is_none()).count();
    if search.steps_left.get() == 0 {
        return Err(format!("undecided, because {unanswered} writes were never answered"));
    }
    let mut values = calls.iter().filter_map(|call| call.value);
    let low = values.next().unwrap_or(0);
    let high = values.next_back().unwrap_or(low);
    Err(format!("no order of the calls explains the answers from {low} to {high}"))
}
