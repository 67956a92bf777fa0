//! Seeded properties of the gate and of the loop around it, and the log.

use fastrand::Rng;

use super::*;
use crate::{
    architect::{
        ApprovalError, Mode,
        gate::{GateResult, judge},
        proposal::{Benefit, Candidate, LoadSignal, Proposal, SafetyCheck},
        rule::{Review, Trial},
    },
    storage::{Batch, Space},
};

const MODES: [Mode; 3] = [Mode::Off, Mode::Recommend, Mode::Apply];

/// A proposal, and whether its evidence, its safety and its benefit were each made good.
fn draw(random: &mut Rng) -> (Proposal, [bool; 3]) {
    let good = [(); 3].map(|()| random.u8(..4) > 0);
    let held_min = millis(random.u64(1..10_000));
    let samples_min = random.u32(1..20);
    let mut signal = LoadSignal {
        held: held_min + millis(random.u64(..3)),
        held_min,
        samples: samples_min + random.u32(..3),
        samples_min,
    };
    match (good[0], random.bool()) {
        (true, _) => {}
        (false, true) => signal.held = held_min - millis(1),
        (false, false) => signal.samples = samples_min - 1,
    }

    let mut guard = |holds: bool| {
        let limit = random.usize(1..9);
        let margin = random.usize(..2);
        match (random.u8(..6), holds) {
            (0, _) => SafetyCheck::count_at_most(
                "it",
                if holds { limit - margin } else { limit + 1 },
                limit,
            ),
            (1, _) => SafetyCheck::count_at_least(
                "it",
                if holds { limit + margin } else { limit - 1 },
                limit,
            ),
            (2, _) => SafetyCheck::quorum(limit + usize::from(holds), 2 * limit + margin),
            (3, _) => SafetyCheck::moves(if holds { limit - 1 } else { limit + margin }, limit),
            (4, false) => SafetyCheck::at_most("it", f64::NAN, 1.0),
            _ => SafetyCheck::spread(holds),
        }
    };
    let mut guards = vec![guard(true), guard(true), guard(good[1])];
    random.shuffle(&mut guards);

    let before = 1.0 + random.f64() * 1000.0;
    let gain_min = random.f64() * 0.5;
    let bad = [0.0, gain_min * 0.99, -random.f64(), f64::NAN, f64::INFINITY];
    let gain =
        if good[2] { gain_min + 0.01 + random.f64() * 0.4 } else { bad[random.usize(..bad.len())] };
    let benefit = match random.bool() {
        true => Benefit::more("it", before, before * (1.0 + gain)),
        false => Benefit::less("it", before, before * (1.0 - gain)),
    };
    let proposal = Proposal::new(Action::AddWorkers, "jobs", signal, "do it".into());
    let proposal = guards.into_iter().fold(proposal, Proposal::requiring);
    (proposal.expecting(benefit.by_at_least(gain_min)), good)
}

#[test]
fn an_action_is_taken_exactly_when_all_three_checks_pass_and_it_is_allowed() {
    let mut random = Rng::with_seed(1);
    let mut seen = [0; 4];
    for _ in 0..20_000 {
        let (mut proposal, [has_evidence, is_safe, helps]) = draw(&mut random);
        let mode = MODES[random.usize(..3)];
        let is_cooling_down = random.u8(..5) == 0;
        let is_approved = random.bool();
        proposal.is_advice = random.u8(..5) == 0;
        let verdict = judge(&proposal, mode, is_cooling_down, is_approved);
        let (got, expected) = match verdict {
            GateResult::Wait => (0, mode == Mode::Off || is_cooling_down || !has_evidence),
            _ if mode == Mode::Off || is_cooling_down || !has_evidence => (0, false),
            GateResult::Reject(_) => (1, !is_safe || !helps),
            _ if !is_safe || !helps => (1, false),
            GateResult::Recommend => {
                (2, proposal.is_advice || (mode == Mode::Recommend && !is_approved))
            }
            GateResult::Apply => (3, !proposal.is_advice && (mode == Mode::Apply || is_approved)),
        };
        assert!(
            expected,
            "{verdict:?} in {mode:?}, held {is_cooling_down}, approved {is_approved}: {proposal:#?}"
        );
        seen[got] += 1;
    }
    assert!(seen.iter().all(|&count| count > 500), "{seen:?}");
}

/// Proposes what its sample says, and finds what that says. `true` does, and `false` undoes.
#[derive(Default)]
struct Puppet;

impl Rule for Puppet {
    type Sample = (Option<Proposal>, Option<bool>);
    type Change = bool;

    fn observe(&mut self, _: &Self::Sample, _: &Config, _: Instant) {}

    fn propose(&self, (proposal, _): &Self::Sample, _: &Config) -> Vec<Candidate<bool>> {
        proposal.iter().map(|proposal| proposal.clone().by(true)).collect()
    }

    fn review(&mut self, trial: &mut Trial<bool>, now: &Self::Sample, _: &Config) -> Review<bool> {
        now.1.map(|helps| {
            if helps { trial.helped(1.0) } else { trial.failed(0.0, "no", Some(false), secs(2)) }
        })
    }
}

fn sound() -> Proposal {
    let mut random = Rng::with_seed(2);
    std::iter::repeat_with(|| draw(&mut random)).find(|(_, good)| *good == [true; 3]).unwrap().0
}

#[tokio::test]
async fn every_action_is_recorded_and_judged_and_each_failure_is_undone_and_waited_out() {
    for seed in 0..50 {
        let mut random = Rng::with_seed(seed);
        let mut bench = Bench::<Puppet>::new();
        let mut done = 0;
        let mut undone = 0;
        let mut failures = 0;
        let mut not_before = 0;
        for second in 0..400 {
            let (proposal, good) = draw(&mut random);
            let helps = [None, Some(true), Some(false)][random.usize(..3)];
            let was_pending = bench.outcomes().iter().any(|it| it.1 == Outcome::Pending);
            let changes = bench.step(secs(1), &(Some(proposal), helps));
            match helps.filter(|_| was_pending) {
                Some(true) => failures = 0,
                Some(false) => {
                    (not_before, failures) = (second + (2 << (2 * failures)).min(600), failures + 1)
                }
                None => {}
            }
            let is_free = second >= not_before && (!was_pending || helps.is_some());
            let expected = match (was_pending, helps) {
                (true, Some(false)) => vec![false],
                _ => Vec::from_iter((good == [true; 3] && is_free).then_some(true)),
            };
            assert_eq!(changes, expected, "seed {seed}, second {second}");
            (done, undone) =
                (done + usize::from(changes == [true]), undone + usize::from(changes == [false]));
        }
        let count = |outcome| bench.outcomes().iter().filter(|it| it.1 == outcome).count();
        assert!(undone > 0 && count(Outcome::Pending) <= 1);
        assert_eq!(
            (count(Outcome::Reverted), count(Outcome::Verified) + count(Outcome::Pending)),
            (undone, done - undone)
        );
    }
}

#[tokio::test]
async fn an_actions_own_mode_comes_before_the_overall_one() {
    let mut off = Bench::<Puppet>::with(|config| config.off = vec![Action::AddWorkers]);
    assert_eq!((off.hold(5, &(Some(sound()), None)), off.outcomes()), (None, vec![]));
    let mut on = Bench::<Puppet>::with(|config| {
        (config.mode, config.apply) = (Mode::Off, vec![Action::AddWorkers])
    });
    assert_eq!(on.hold(1, &(Some(sound()), None)), Some(true));
}

#[tokio::test]
async fn an_approval_is_good_once_and_only_while_the_gate_still_passes_the_action() {
    let mut bench = Bench::<Puppet>::with(|config| config.mode = Mode::Recommend);
    let wanted = (Some(sound()), Some(true));
    assert_eq!(bench.hold(100, &wanted), None);
    assert!(bench.log.all().len() == 1 && bench.last().awaits_approval);
    assert!(matches!(bench.log.approve(2), Err(ApprovalError::Unknown { .. })));

    bench.log.approve(1).unwrap();
    assert_eq!(bench.hold(20, &(None, None)), None);
    assert_eq!(bench.log.approve(1), Err(ApprovalError::Lapsed));
    assert_eq!(bench.hold(5, &wanted), None);

    bench.log.approve(1).unwrap();
    assert_eq!((bench.hold(1, &wanted), bench.hold(5, &wanted)), (Some(true), None));
    assert_eq!(
        bench.outcomes(),
        [Outcome::Verified, Outcome::Recommended].map(|it| (Action::AddWorkers, it))
    );

    bench.log.approve(2).unwrap();
    assert_eq!(bench.hold(1, &(Some(sound().requiring(SafetyCheck::spread(false))), None)), None);
    assert_eq!(bench.log.approve(3), Err(ApprovalError::Decided(Outcome::Rejected)));
    assert_eq!(bench.hold(5, &wanted), None);
}

#[tokio::test(start_paused = true)]
async fn the_log_is_bounded_on_disk_too_and_outlives_a_crash_and_a_record_it_cannot_read() {
    let disk = SimDisk::default();
    let log = open_log(&disk);
    for _ in 0..600 {
        let id = log.record(None, &sound(), Outcome::Pending, None);
        if id < 600 {
            log.conclude(id, &[("it".to_owned(), 1.0)].into(), Outcome::Verified, "yes".into());
        }
    }
    tokio::time::sleep(secs(1)).await;
    disk.crash();
    let before = log.all();
    let after = open_log(&disk).all();
    assert_eq!((after.len(), &after[..511]), (512, &before[..511]));
    assert_eq!((after[511].id, after[511].outcome), (600, Outcome::Reverted));

    let mut newer = Batch::default();
    newer.put(Space::Meta, [&b"decision/"[..], &601_u64.to_be_bytes()].concat(), vec![9, 9].into());
    disk.open(&SimEnv::new(1)).write(newer).await.unwrap();
    let log = open_log(&disk);
    assert_eq!((log.all().len(), log.record(None, &sound(), Outcome::Rejected, None)), (512, 602));
}
