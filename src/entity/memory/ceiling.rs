//! Decides how many activations may run, from the size of the process. Pure.
//!
//! Nobody knows what one activation takes, and the process need not shrink when one goes. So the
//! number that runs when the process reaches a *mark* becomes the *ceiling*: from then on a new one
//! takes the place, and the memory, of an old one. If the process grows even so, the ceiling falls,
//! to nothing at the limit.
//!
//! The memory may also be taken by something else. So while the activations could be too few to
//! matter, only some are shed, as a *trial*. If the process does not shrink, the mark is raised to
//! give them a *reserve*. The number that fits into the reserve then shows whether they were few.

use std::time::Duration;

use tokio::time::Instant;

use super::ACTOR_BYTES;

/// The mark leaves at least this share of the memory, for what is allocated before anyone reacts.
const MARGIN_MIN: f64 = 0.05;

/// The part of the memory that activations may have, whatever takes the rest.
pub(crate) const RESERVE_DIVISOR: u64 = 32;

/// This part of the ceiling is kept free, so that a new activation need not wait for a place.
const AHEAD_DIVISOR: usize = 32;

/// The part of the activations that a trial sheds, beside those that make room for new ones.
const TRIAL_DIVISOR: usize = 8;

/// Long enough for actors to stop, and for the allocator to give back what it can.
const TRIAL: Duration = Duration::from_secs(2);

/// Above the limit, a trial that could not shed its part gives a further reserve only while fewer
/// than this many more run than at the first. What looks like other growth may be that of the
/// activations which the last reserve let in.
const ADDED_MAX: usize = 64;

/// After so long below the mark, the next shortage may be one of other activations.
const SIZES_KEPT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct MemoryLimits {
    /// The size that the process should stay within.
    pub(crate) available: u64,
    /// The size at which the system would end it, if that is known. Not below `available`.
    pub(crate) system: Option<u64>,
    /// The share of `available` at which the mark is.
    pub(crate) share: f64,
}

#[derive(Default)]
pub(super) struct Ceiling {
    pub(super) limits: MemoryLimits,
    used: u64,
    raised: Option<RaisedMark>,
    sizes: Option<KnownSizes>,
    /// Those that ran when the mark was first raised, until the process is below the usual one again.
    running_at_first_raise: Option<usize>,
    /// While the process is above the mark.
    shortage: Option<Shortage>,
}

struct RaisedMark {
    from: u64,
    to: u64,
    /// The activations that ran before the process grew into the reserve. `None` once it is full.
    running_before: Option<usize>,
}

/// What the filling of a reserve has shown.
struct KnownSizes {
    /// The activations that fit into one.
    per_reserve: usize,
    /// What the process has grown by since, without more activations.
    other_growth: u64,
    last_short: Instant,
}

struct Shortage {
    running_at_mark: usize,
    /// Fewer were idle than should have gone.
    is_exhausted: bool,
    trial: Trial,
}

struct Trial {
    began: Instant,
    used: u64,
    running: usize,
    may_shed: usize,
    /// Whether any activation was shed, or asked for.
    is_telling: bool,
}

impl Trial {
    fn new(used: u64, running: usize, began: Instant) -> Self {
        let may_shed = running.div_ceil(TRIAL_DIVISOR);
        Self { began, used, running, may_shed, is_telling: false }
    }
}

impl Ceiling {
    pub(super) fn observe(&mut self, used: u64, running: usize, now: Instant) {
        self.used = used;
        let reserve = self.reserve();
        if let Some(raised) = &mut self.raised {
            raised.to = raised.to.min(used + reserve + reserve / 2);
            raised.from = raised.from.min(used + reserve / 2);
            // Those that fit into what the allocator had kept say nothing of their size.
            if used <= raised.from {
                raised.running_before = raised.running_before.map(|_| running);
            }
        }
        let usual_mark = self.usual_mark();
        self.raised.take_if(|raised| raised.to <= usual_mark);
        self.running_at_first_raise.take_if(|_| used < usual_mark);
        if used < self.mark() {
            self.shortage = None;
            self.sizes.take_if(|sizes| now - sizes.last_short >= SIZES_KEPT);
            return;
        }
        if let Some(sizes) = &mut self.sizes {
            sizes.last_short = now;
        }
        match &self.shortage {
            _ if running == 0 => self.raise_mark(running),
            None => {
                self.learn_sizes(running, now);
                let trial = Trial::new(used, running, now);
                self.shortage =
                    Some(Shortage { running_at_mark: running, is_exhausted: false, trial });
            }
            Some(shortage) if now - shortage.trial.began >= TRIAL => self.end_trial(running, now),
            Some(_) => {}
        }
    }

    pub(super) fn is_short(&self) -> bool {
        self.shortage.is_some()
    }

    /// The bytes that are left below the mark.
    pub(super) fn room(&self) -> u64 {
        self.mark().saturating_sub(self.used)
    }

    /// Whether one more may start, beside `running` in all and `of_type` of its own type.
    pub(super) fn admits(&mut self, running: usize, of_type: usize) -> bool {
        let ceiling = self.ceiling();
        let size = self.reserve() / self.few().max(1) as u64;
        let is_critical = self.margin_left() < 0.5 || self.used + 2 * size > self.limit();
        let Some(shortage) = &mut self.shortage else { return true };
        shortage.trial.may_shed += 2;
        shortage.trial.is_telling = true;
        // A flood of one type must not shut out the others.
        let is_bystander = of_type < running / 8;
        running < ceiling
            || of_type == 0
            || (!is_critical && (is_bystander || !shortage.is_exhausted))
    }

    /// How many of `running` should go now. The caller must report on them to [`Self::note_shed`].
    pub(super) fn excess(&self, running: usize) -> usize {
        let Some(shortage) = &self.shortage else { return 0 };
        let ceiling = self.ceiling();
        let excess = running.saturating_sub(ceiling - ceiling.div_ceil(AHEAD_DIVISOR));
        excess.min(running.saturating_sub(self.few()) + shortage.trial.may_shed)
    }

    pub(super) fn note_shed(&mut self, shed: usize, excess: usize) {
        if let Some(shortage) = &mut self.shortage {
            shortage.is_exhausted = shed < excess;
            shortage.trial.may_shed = shortage.trial.may_shed.saturating_sub(shed);
            shortage.trial.is_telling |= shed > 0;
        }
    }

    /// It falls fastest at first, so that far larger activations are met well below the limit.
    fn ceiling(&self) -> usize {
        let at_mark = self.shortage.as_ref().map_or(0, |it| it.running_at_mark);
        (at_mark as f64 * self.margin_left().powi(2)) as usize
    }

    /// From 1 at the mark to 0 at the limit.
    fn margin_left(&self) -> f64 {
        let limit = self.limit();
        let margin = limit.saturating_sub(self.mark()).max(1);
        (limit.saturating_sub(self.used) as f64 / margin as f64).min(1.0)
    }

    /// What is available, unless the mark has been raised to that or beyond.
    fn limit(&self) -> u64 {
        let mark = self.mark();
        let available = self.limits.available;
        let margin_min = if mark < available { self.reserve() / 4 } else { self.reserve() };
        available.max(mark + margin_min).min(self.system())
    }

    fn usual_mark(&self) -> u64 {
        (self.limits.available as f64 * self.limits.share.min(1.0 - MARGIN_MIN)) as u64
    }

    fn mark(&self) -> u64 {
        self.raised.as_ref().map_or(self.usual_mark(), |raised| raised.to.min(self.system()))
    }

    fn system(&self) -> u64 {
        self.limits.system.unwrap_or(u64::MAX)
    }

    fn reserve(&self) -> u64 {
        self.limits.available / RESERVE_DIVISOR
    }

    /// So many may take no more than a reserve.
    fn few(&self) -> usize {
        self.sizes.as_ref().map_or((self.reserve() / ACTOR_BYTES) as usize, |it| it.per_reserve)
    }

    fn end_trial(&mut self, running: usize, now: Instant) {
        let used = self.used;
        let reserve = self.reserve();
        let Some(shortage) = &mut self.shortage else { return };
        let trial = std::mem::replace(&mut shortage.trial, Trial::new(used, running, now));
        if let Some(sizes) = self.sizes.as_mut().filter(|_| running <= trial.running) {
            sizes.other_growth = (sizes.other_growth + used).saturating_sub(trial.used);
        }
        // What is growing now may also have filled the reserve. Above the limit that is likely.
        let doubtful = if used > self.limits.available { reserve / 2 } else { reserve * 2 };
        self.sizes.take_if(|sizes| sizes.other_growth >= doubtful);
        let has_shrunk = used + reserve / 4 < trial.used;
        let was_tried =
            trial.running.saturating_sub(running) >= trial.running.div_ceil(TRIAL_DIVISOR);
        let have_multiplied = used > self.limits.available
            && !was_tried
            && self.running_at_first_raise.is_some_and(|first| running >= first + ADDED_MAX);
        if trial.is_telling && !has_shrunk && running < self.few() && !have_multiplied {
            self.raise_mark(running);
        }
    }

    fn raise_mark(&mut self, running: usize) {
        let used = self.used;
        self.running_at_first_raise.get_or_insert(running);
        let half_way_to = |limit: u64| limit.saturating_sub(used) / 2;
        let mut reserve = self.reserve();
        if used < self.limits.available {
            reserve = half_way_to(self.limits.available).clamp(reserve / 4, reserve);
        }
        let to = used + reserve.min(half_way_to(self.system()));
        self.raised = Some(RaisedMark { from: used, to, running_before: Some(running) });
        self.shortage = None;
    }

    /// The process has just reached the mark.
    fn learn_sizes(&mut self, running: usize, now: Instant) {
        let overshoot = self.used - self.mark();
        let Some(before) = self.raised.as_mut().and_then(|it| it.running_before.take()) else {
            return;
        };
        let per_reserve = running.saturating_sub(before);
        // The last to start pass the mark by their own size. A longer leap was not theirs.
        let leap = overshoot.saturating_mul(per_reserve.saturating_sub(2) as u64);
        if per_reserve == 0 || (overshoot > self.reserve() / 4 && leap > 2 * self.reserve()) {
            return;
        }
        let known =
            self.sizes.replace(KnownSizes { per_reserve, other_growth: 0, last_short: now });
        // Those that turn out to have had more than their reserve do not keep it near the limit.
        let is_near = self.used as f64 > self.limits.available as f64 * (1.0 - MARGIN_MIN);
        let is_undue = before > 2 * per_reserve && known.is_none() && is_near;
        let raised = RaisedMark { from: self.used, to: self.used, running_before: None };
        self.raised = (!is_undue).then_some(raised);
    }
}
