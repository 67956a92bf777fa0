//! From readings of the members' wall clocks to the cluster's time.

use crate::{
    collections::sort_by_key,
    env::{Agreement, Moment, Offset},
};

/// Clocks that are further apart disagree. Those that a time service keeps are far closer.
const TOLERANCE: Offset = 5_000_000;

/// The time that was stored may itself have been a little ahead.
const FLOOR_TOLERANCE: Offset = 3600 * 1_000_000;

/// One member's wall clock. It was read at some moment between a question and its answer, so its
/// offset lies in a range.
#[derive(Debug, Clone, Copy)]
pub(super) struct ClockReading {
    pub(super) asked: Moment,
    pub(super) lowest: Offset,
    pub(super) highest: Offset,
    /// What that member takes for the cluster's time.
    pub(super) agreed: Option<Offset>,
}

impl ClockReading {
    /// Of all that it may be, the nearest to `offset`. So a slow answer moves nothing.
    fn nearest(&self, offset: Offset) -> Offset {
        offset.clamp(self.lowest, self.highest)
    }

    /// How far it is ahead of `offset`, if it disagrees with that.
    pub(super) fn stray_from(&self, offset: Offset) -> Option<Offset> {
        let ahead = self.nearest(offset).saturating_sub(offset);
        (ahead.saturating_abs() > TOLERANCE).then_some(ahead)
    }
}

/// A member without a reading counts as agreeing with the time `so_far`, which also settles a tie.
/// So only a majority of all members can move the time.
pub(super) fn median(readings: &[ClockReading], members: usize, so_far: Offset) -> Offset {
    let mut offsets: Vec<_> = readings.iter().map(|it| it.nearest(so_far)).collect();
    offsets.resize(members, so_far);
    sort_by_key(&mut offsets, |offset| *offset);
    so_far.clamp(offsets[(members - 1) / 2], offsets[members / 2])
}

/// For a node that has just started: a peer's idea of the time, or a clock that most agree with.
pub(super) fn first_estimate(readings: &[ClockReading], members: usize) -> Option<Offset> {
    let has_majority = |offset: &Offset| {
        readings.iter().filter(|it| it.stray_from(*offset).is_none()).count() > members / 2
    };
    let of_a_peer = readings.iter().find_map(|it| it.agreed);
    of_a_peer.or_else(|| readings.iter().map(|it| it.lowest).find(has_majority))
}

/// For nodes that have all just started, and have no majority. The time lies between the clocks
/// that are not far before `floor`, which it is known to have reached. `None` without a reading.
pub(super) fn doubt(readings: &[ClockReading], floor: Offset) -> Option<Agreement> {
    let mut offsets: Vec<_> = readings.iter().map(|it| it.lowest).collect();
    let is_plausible = |offset: &Offset| offset.saturating_add(FLOOR_TOLERANCE) >= floor;
    match offsets.len() {
        // No other clock would show that it is wrong.
        1 => offsets.push(floor),
        _ if offsets.iter().any(is_plausible) => offsets.retain(is_plausible),
        _ => {}
    }
    Some(Agreement::InDoubt { earliest: *offsets.iter().min()?, latest: *offsets.iter().max()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Offset = 3_600_000_000;

    fn at(hours: &[Offset]) -> Vec<ClockReading> {
        let exact = |hour: &Offset| ClockReading {
            asked: Moment(0),
            lowest: hour * HOUR,
            highest: hour * HOUR,
            agreed: None,
        };
        hours.iter().map(exact).collect()
    }

    #[test]
    fn only_a_majority_of_all_members_moves_the_time() {
        for (hours, members, expected) in [
            (&[9, 0, 0][..], 3, 0),
            (&[9, 0], 3, 0),
            (&[9, -9], 3, 0),
            (&[9, 8], 3, 8),
            (&[-9, -8, 0], 3, -8),
            (&[9, 9, 0, 0], 4, 0),
            (&[9, 9, 7, 0], 4, 7),
            (&[9, 9], 5, 0),
        ] {
            assert_eq!(median(&at(hours), members, 0), expected * HOUR, "{hours:?} of {members}");
        }
    }

    #[test]
    fn slow_answers_neither_move_the_time_nor_count_as_stray() {
        let slow =
            ClockReading { asked: Moment(0), lowest: -HOUR, highest: 3 * HOUR, agreed: None };
        assert_eq!(median(&[slow; 3], 3, 0), 0);
        assert_eq!(slow.stray_from(0), None);
    }

    #[test]
    fn a_node_that_starts_trusts_no_lone_clock() {
        assert_eq!(first_estimate(&at(&[9]), 3), None);
        assert_eq!(first_estimate(&at(&[9, 1]), 3), None);
        assert_eq!(first_estimate(&at(&[9, 1, 1]), 3), Some(HOUR));
    }

    #[test]
    fn without_a_majority_the_time_lies_between_the_plausible_clocks() {
        for (hours, earliest, latest) in [
            (&[9, 1, -9][..], 1, 9),
            (&[1, -9], 1, 1),
            (&[-9, -2], -9, -2),
            (&[9], 0, 9),
            (&[-9], -9, 0),
        ] {
            let expected = Agreement::InDoubt { earliest: earliest * HOUR, latest: latest * HOUR };
            assert_eq!(doubt(&at(hours), 0), Some(expected), "{hours:?}");
        }
    }
}
