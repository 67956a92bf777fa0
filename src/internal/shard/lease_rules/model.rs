//! A seeded model of one group: the real [`LeaseTimers`] under a small Raft election, on a network that
//! delays, reorders, loses and cuts, with clocks that drift, pauses, crashes and transfers.
//!
//! It has no log, so any replica may win; that only makes an overlap easier. Membership is fixed.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::*;

const TIMING: Timing = Timing(Duration::from_secs(1));

/// True time passes in steps of this many milliseconds.
const STEP: u64 = 10;
const FAULTS_UNTIL: u64 = 15_000;

/// The last fault ends within 3 s, and then a few elections fit.
const RUN_UNTIL: u64 = FAULTS_UNTIL + 8_000;

#[derive(Clone, Copy)]
enum Message {
    /// A pre-vote carries the term that it would have, and changes nobody's.
    Ask {
        is_pre: bool,
        is_transfer: bool,
    },
    Grant {
        is_pre: bool,
    },
    Probe {
        sent: Moment,
    },
    Confirm {
        sent: Moment,
    },
    TakeOver,
    Outdated,
}

enum Stance {
    Following,
    Campaigning { is_pre: bool, grants: BTreeSet<usize> },
    Leading { confirmed: BTreeMap<Moment, BTreeSet<usize>>, probe_at: Moment },
}

struct Voter {
    /// On disk, with `vote`.
    term: u64,
    vote: Option<usize>,
    stance: Stance,
    timers: LeaseTimers,
    /// By its own clock, which runs through pauses and crashes.
    lease_until: Moment,
    /// Its clock's nanoseconds in a true millisecond.
    pace: u64,
    paused_until: u64,
    down_until: u64,
    /// By arrival, with sender and term.
    inbox: BTreeMap<(u64, u64), (usize, u64, Message)>,
}

struct Group {
    rng: Rng,
    has_vote_rule: bool,
    voters: Vec<Voter>,
    time: u64,
    sent: u64,
    delay_max: u64,
    loss_percent: u8,
    cut_until: BTreeMap<(usize, usize), u64>,
}

impl Group {
    fn new(size: usize, seed: u64, has_vote_rule: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let voter = |_| Voter {
            term: 0,
            vote: None,
            stance: Stance::Following,
            timers: LeaseTimers::new(TIMING, Moment(0)),
            lease_until: Moment(0),
            // Up to 5 % between two clocks, which is all that the lease allows for.
            pace: [975_000, 1_000_000, 1_025_000][rng.usize(..3)],
            paused_until: 0,
            down_until: 0,
            inbox: BTreeMap::new(),
        };
        let voters = (0..size).map(voter).collect();
        let delay_max = rng.u64(1..120);
        let loss_percent = rng.u8(..20);
        let cut_until = BTreeMap::new();
        Self { rng, has_vote_rule, voters, time: 0, sent: 0, delay_max, loss_percent, cut_until }
    }

    /// How often the lease changed hands, or when two were held at once.
    fn run(&mut self) -> Result<usize, u64> {
        let mut last = None;
        let mut changes = 0;
        while self.time < RUN_UNTIL {
            self.time += STEP;
            if self.time >= FAULTS_UNTIL {
                self.loss_percent = 0;
            } else if self.rng.u64(..700) < STEP {
                self.fault();
            }
            for id in 0..self.voters.len() {
                self.turn(id);
            }
            let mut holders = self.holders();
            let holder = holders.next();
            if holders.next().is_some() {
                return Err(self.time);
            }
            if holder.is_some() && holder != last {
                last = holder;
                changes += 1;
            }
        }
        Ok(changes)
    }

    fn now(&self, id: usize) -> Moment {
        Moment(self.time * self.voters[id].pace)
    }

    fn holders(&self) -> impl Iterator<Item = usize> {
        (0..self.voters.len()).filter(|&id| self.now(id) < self.voters[id].lease_until)
    }

    fn fault(&mut self) {
        let size = self.voters.len();
        let until = self.time + self.rng.u64(1..3000);
        let any = self.rng.usize(..size);
        let holder = self.holders().next();
        let id = holder.filter(|_| self.rng.bool()).unwrap_or(any);
        let other = (id + self.rng.usize(1..size)) % size;
        match self.rng.u8(..6) {
            0 => self.voters[id].paused_until = until,
            1 => {
                // Often back at once, which is when a forgotten promise matters.
                self.voters[id].down_until = if self.rng.bool() { until } else { self.time + 20 };
                self.follow(id);
            }
            2 => self.cut_until.extend([((id, other), until), ((other, id), until)]),
            3 => self.cut_until.extend((0..size).map(|to| ((id, to), until))),
            4 => (0..size)
                .for_each(|to| self.cut_until.extend([((id, to), until), ((to, id), until)])),
            _ if holder == Some(id) && self.voters[id].paused_until <= self.time => {
                let now = self.now(id);
                self.voters[id].lease_until = Moment(0);
                self.voters[id].timers.released(now);
                self.send(id, other, self.voters[id].term, Message::TakeOver);
            }
            _ => {}
        }
    }

    fn turn(&mut self, id: usize) {
        let time = self.time;
        let now = self.now(id);
        if time < self.voters[id].down_until {
            self.voters[id].inbox.clear();
            self.voters[id].timers = LeaseTimers::new(TIMING, now);
            return;
        }
        if time < self.voters[id].paused_until {
            return;
        }
        while let Some(due) = self.voters[id].inbox.first_entry().filter(|it| it.key().0 <= time) {
            let (from, term, message) = due.remove();
            self.receive(id, from, term, message);
        }
        match self.voters[id].timers.poll(now, id as u32) {
            Some(TimerAction::Campaign) => self.campaign(id, true, false),
            Some(TimerAction::StepDown) => self.follow(id),
            Some(TimerAction::Reclaim) => self.campaign(id, false, true),
            None => {}
        }
        if let Stance::Leading { probe_at, .. } = &mut self.voters[id].stance
            && now >= *probe_at
        {
            *probe_at = now + TIMING.probe();
            self.broadcast(id, self.voters[id].term, Message::Probe { sent: now });
        }
    }

    fn receive(&mut self, id: usize, from: usize, term: u64, message: Message) {
        let now = self.now(id);
        let others_needed = self.voters.len() / 2;
        let is_quiet = self.has_vote_rule && !self.voters[id].timers.may_vote(now);
        if is_quiet && matches!(message, Message::Ask { is_transfer: false, .. }) {
            return;
        }
        let is_pre =
            matches!(message, Message::Ask { is_pre: true, .. } | Message::Grant { is_pre: true });
        if term > self.voters[id].term && !is_pre {
            self.follow(id);
            self.voters[id].term = term;
            self.voters[id].vote = None;
        }
        let voter = &mut self.voters[id];
        let own = voter.term;
        match (message, &mut voter.stance) {
            (Message::Ask { .. } | Message::Probe { .. }, _) if term < own + u64::from(is_pre) => {
                self.send(id, from, own, Message::Outdated);
            }
            _ if term < own => {}
            (Message::Ask { .. }, _) if is_pre => {
                self.send(id, from, term, Message::Grant { is_pre })
            }
            (Message::Ask { .. }, _) if voter.vote.is_none() => {
                voter.vote = Some(from);
                voter.timers.voted(now);
                self.send(id, from, term, Message::Grant { is_pre });
            }
            (Message::Grant { .. }, Stance::Campaigning { is_pre: asked, grants })
                if *asked == is_pre && term == own + u64::from(is_pre) =>
            {
                grants.insert(from);
                if grants.len() >= others_needed && is_pre {
                    self.campaign(id, false, false);
                } else if grants.len() >= others_needed {
                    voter.stance = Stance::Leading { confirmed: BTreeMap::new(), probe_at: now };
                    voter.timers.elected(now);
                }
            }
            (Message::Probe { sent }, _) => {
                voter.stance = Stance::Following;
                voter.timers.acknowledged_leader(now);
                self.send(id, from, term, Message::Confirm { sent });
            }
            (Message::Confirm { sent }, Stance::Leading { confirmed, .. }) => {
                let by = confirmed.entry(sent).or_default();
                by.insert(from);
                if by.len() >= others_needed
                    && let Some(until) = voter.timers.confirmed(sent, now)
                {
                    voter.lease_until = until;
                }
            }
            (Message::TakeOver, _) => self.campaign(id, false, true),
            _ => {}
        }
    }

    fn follow(&mut self, id: usize) {
        let voter = &mut self.voters[id];
        voter.stance = Stance::Following;
        voter.lease_until = Moment(0);
        voter.timers.deposed();
    }

    fn campaign(&mut self, id: usize, is_pre: bool, is_transfer: bool) {
        self.follow(id);
        let now = self.now(id);
        let voter = &mut self.voters[id];
        let term = voter.term + 1;
        if !is_pre {
            voter.term = term;
            voter.vote = Some(id);
            voter.timers.voted(now);
        }
        voter.stance = Stance::Campaigning { is_pre, grants: BTreeSet::new() };
        self.broadcast(id, term, Message::Ask { is_pre, is_transfer });
    }

    fn broadcast(&mut self, from: usize, term: u64, message: Message) {
        for to in (0..self.voters.len()).filter(|&to| to != from) {
            self.send(from, to, term, message);
        }
    }

    fn send(&mut self, from: usize, to: usize, term: u64, message: Message) {
        let is_cut = self.cut_until.get(&(from, to)).is_some_and(|&until| self.time < until);
        if !is_cut && self.rng.u8(..100) >= self.loss_percent {
            self.sent += 1;
            let arrival = self.time + self.rng.u64(..=self.delay_max);
            self.voters[to].inbox.insert((arrival, self.sent), (from, term, message));
        }
    }
}

const SEEDS: u64 = 300;

#[test]
fn no_two_leases_overlap_and_a_healed_group_has_one() {
    for size in [3, 5] {
        let mut changes = 0;
        for seed in 0..SEEDS {
            let mut group = Group::new(size, seed, true);
            changes += group.run().unwrap_or_else(|at| {
                panic!("{size} voters, seed {seed}: two leases at {at} ms");
            });
            assert_eq!(group.holders().count(), 1, "{size} voters, seed {seed}");
        }
        assert!(changes > 4 * SEEDS as usize, "the faults moved the lease only {changes} times");
    }
}

#[test]
fn without_the_vote_rule_leases_overlap() {
    for size in [3, 5] {
        assert!((0..SEEDS).any(|seed| Group::new(size, seed, false).run().is_err()), "{size}");
    }
}
