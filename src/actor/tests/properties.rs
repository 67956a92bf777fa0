//! Seeded properties of the mailbox and of supervisors, each against a plain model.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    task::{Wake, Waker},
};

use fastrand::Rng;

use super::*;
use crate::actor::{
    Restart, Strategy, SupervisorSpec,
    mailbox::{Mailbox, Ticket},
};

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// A sender that waits for room.
struct Sender {
    item: u32,
    place: Ticket,
    woken: Arc<Flag>,
}

impl Sender {
    fn is_woken(&self) -> bool {
        self.woken.0.load(SeqCst)
    }

    fn push(&mut self, mailbox: &Mailbox<u32>) -> bool {
        let waker = Waker::from(self.woken.clone());
        mailbox.push_or_wait(self.item, &mut self.place, &waker, |it| it).is_ok()
    }
}

#[test]
fn a_mailbox_is_a_bounded_queue_that_wakes_senders_in_turn_and_wastes_no_room() {
    for seed in 0..500 {
        let mut rng = Rng::with_seed(seed);
        let capacity = rng.usize(1..8);
        let mailbox = Mailbox::new(capacity);
        let mut batch = VecDeque::new();
        let mut model = VecDeque::new();
        let mut line = Vec::<Sender>::new();
        for item in 0..300 {
            let is_open = model.len() + line.len() < capacity;
            let any = rng.usize(..line.len().max(1));
            match rng.u8(..7) {
                0 => {
                    assert_eq!(mailbox.try_push(item, 0, |it| it).is_ok(), is_open, "seed {seed}");
                    model.extend(is_open.then_some(item));
                }
                1 | 2 => {
                    let mut sender =
                        Sender { item, place: Ticket::default(), woken: <_>::default() };
                    assert_eq!(sender.push(&mailbox), is_open, "seed {seed}");
                    if is_open { model.push_back(item) } else { line.push(sender) }
                }
                3 if !line.is_empty() => {
                    let is_woken = line[any].is_woken();
                    assert_eq!(line[any].push(&mailbox), is_woken, "seed {seed}");
                    model.extend(is_woken.then(|| line.remove(any).item));
                }
                4 if !line.is_empty() => mailbox.leave(&mut line.remove(any).place),
                _ => {
                    if batch.is_empty() {
                        mailbox.refill(&mut batch);
                    }
                    assert_eq!(mailbox.next(&mut batch), model.pop_front(), "seed {seed}");
                    mailbox.admit();
                }
            }
            assert_eq!(mailbox.depth(), model.len(), "seed {seed}");
            let room = capacity - model.len();
            assert!(line.iter().enumerate().all(|(at, it)| it.is_woken() == (at < room)), "{seed}");
        }
        mailbox.close(&mut batch);
        assert_eq!(batch, model, "seed {seed}");
        assert!(line.iter_mut().all(|it| it.is_woken() && !it.push(&mailbox)), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn any_supervisor_stops_and_starts_just_whom_its_strategy_and_their_policies_name() {
    const NAMES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
    let strategies = [Strategy::OneForOne, Strategy::RestForOne, Strategy::OneForAll];
    let policies = [Restart::Permanent, Restart::Permanent, Restart::Transient, Restart::Temporary];
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        simulate(async |actors| {
            let log = Log::default();
            let strategy = strategies[rng.usize(..3)];
            let spec = SupervisorSpec::new("s").strategy(strategy);
            let supervisor = actors.supervise(spec).unwrap();
            let mut alive = Vec::new();
            for &name in &NAMES[..rng.usize(1..=6)] {
                let policy = policies[rng.usize(..4)];
                let child = supervisor.spawn(log.spec(name).restart(policy)).await.unwrap();
                alive.push((name, policy, child));
            }
            log.take();
            for _ in 0..8 {
                let Some(at) = rng.choice(0..alive.len()) else { break };
                let (name, policy, child) = alive[at].clone();
                let panics = rng.bool();
                child.tell(if panics { crash() } else { quit() }).await.unwrap();
                // Beyond the window of restarts, so that the supervisor never gives up.
                sleep(actors.config().restart_window + secs(3)).await;

                let returns =
                    policy == Restart::Permanent || policy == Restart::Transient && panics;
                let struck = match strategy {
                    Strategy::OneForAll if returns => 0..alive.len(),
                    Strategy::RestForOne if returns => at..alive.len(),
                    _ => at..at + 1,
                };
                let struck: Vec<_> = alive[struck].iter().map(|it| it.0).collect();
                alive.retain(|it| !struck.contains(&it.0) || returns && it.1 != Restart::Temporary);
                let siblings = struck.iter().rev().filter(|&&it| it != name);
                let stops = (!panics).then_some(&name).into_iter().chain(siblings);
                let starts = alive.iter().filter(|it| struck.contains(&it.0));
                let expected = stops
                    .map(|name| format!("{name} stopped"))
                    .chain(starts.map(|it| format!("{} started", it.0)));
                assert_eq!(log.take(), expected.collect::<Vec<_>>(), "seed {seed}");
                assert_eq!(child.ask(Add(0)).await.is_ok(), returns, "seed {seed}");
                log.take();
            }
        })
        .await;
    }
}
