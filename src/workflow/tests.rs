//! Replay, determinism and limits, without a node. `tests::workflows` has whole clusters.

mod fixtures;

use std::{cell::Cell, collections::HashMap, rc::Rc, time::Duration};

use futures_util::{
    StreamExt,
    future::{join, join_all},
    stream::{self, FuturesUnordered},
};

use super::{
    history::RunParameters,
    machine::{Command, Machine},
    payload::Payload,
    *,
};

const FLOW: Workflow<u64, String> = Workflow::new("flow");
const DOUBLE: Activity<u64, u64> = Activity::new("double");
const UNDO: Activity<u64, ()> = Activity::new("undo");
const GO: Signal<u64> = Signal::new("go");

const MINUTE: Duration = Duration::from_secs(60);

type Ended = Result<String, WorkflowError>;

/// With stand-ins, and started.
fn rehearse(
    code: impl AsyncFn(Context, u64) -> Ended + Send + Sync + 'static,
) -> Rehearsal<u64, String> {
    let rehearsal = Rehearsal::new(FLOW, code).activity(DOUBLE, |number| Ok(number * 2));
    rehearsal.activity(UNDO, |_| Ok(())).start(&0)
}

fn begin(spec: &WorkflowSpec) -> (Machine, Event, Result<Vec<Command>, Blockage>) {
    let opening = Some(RunParameters { run: 1, seed: [7; 4], history_limit: spec.history_limit });
    let start = Event::new(EventKind::Started, 1, "flow").with(Payload::unchecked("", &0).unwrap());
    let start = Event { opening, ..start };
    let mut machine = Machine::new(spec.code.clone(), Rc::default(), None);
    let commands = machine.deliver(&start);
    (machine, start, commands)
}

fn first_blockage(code: impl AsyncFn(Context, u64) -> Ended + Send + Sync + 'static) -> Blockage {
    begin(&FLOW.runs(code)).2.err().expect("it is blocked")
}

#[test]
fn combinators_replay_alike_in_any_order_of_completions() {
    let spec = FLOW.runs(async |ctx, _| {
        let step = |number: u64| ctx.activity(DOUBLE, &number);
        let twice = async |number| step(step(number).await?).await;
        let all = join_all((0..40).map(twice));
        let unordered = (0..8).map(twice).collect::<FuturesUnordered<_>>().collect::<Vec<_>>();
        let buffered = stream::iter(0..9).map(step).buffered(3).collect::<Vec<_>>();
        let raced = join(select(twice(1), twice(2)), select_all((3..6).map(twice)));
        Ok(format!("{:?} {}", join(join(all, unordered), join(buffered, raced)).await, ctx.uuid()))
    });
    let mut results = std::collections::BTreeSet::new();
    for seed in 0..100 {
        let (mut machine, start, commands) = begin(&spec);
        let mut history = vec![start];
        let mut commands = commands.unwrap();
        let mut open = Vec::new();
        let mut rng = fastrand::Rng::with_seed(seed);
        while commands.last().is_none_or(|it| it.event.kind != EventKind::Completed) {
            let events = commands.into_iter().map(|it| it.event);
            let events = events.inspect(|it| history.push(it.clone()));
            open.extend(events.filter(|it| it.kind == EventKind::ActivityScheduled));
            let asked: Event = open.swap_remove(rng.usize(..open.len()));
            let end = Event { kind: EventKind::ActivityCompleted, ..asked };
            commands = machine.deliver(&end).unwrap();
            history.push(end);
        }
        history.extend(commands.into_iter().map(|it| it.event));
        results.insert(history.last().unwrap().value::<String>().unwrap());
        assert_eq!(spec.replay(&History(history)), Ok(()), "seed {seed}");
    }
    assert!(results.len() > 90, "the orders differ");
}

#[test]
fn replay_names_a_command_of_another_kind_name_or_input_and_one_too_many_or_few() {
    let with = |change: u8| {
        async move |ctx: Context, _| {
            match change {
                1 => ctx.sleep(MINUTE).await?,
                2 => ctx.activity(UNDO, &1).await?,
                3 => drop(ctx.activity(DOUBLE, &2).await?),
                4 => drop(join(ctx.activity(DOUBLE, &1), ctx.sleep(MINUTE)).await),
                5 => drop(ctx.signal(GO).await?),
                _ => drop(ctx.activity(DOUBLE.attempts(u32::from(change)), &1).await?),
            }
            Ok(String::new())
        }
    };
    let history = rehearse(with(0)).history();
    assert_eq!(FLOW.runs(with(9)).replay(&history), Ok(()), "settings may change");
    let recorded = r#"activity_scheduled "double" with 1"#;
    for (change, step, recorded, asked) in [
        (1, 1, recorded, "timer_started for 60s"),
        (2, 1, recorded, r#"activity_scheduled "undo" with 1"#),
        (3, 1, recorded, r#"activity_scheduled "double" with 2"#),
        (4, 2, "no command", "timer_started for 60s"),
        (5, 1, recorded, "no command"),
    ] {
        let it = FLOW.runs(with(change)).replay(&history).unwrap_err();
        assert_eq!(
            (it.step, it.recorded.as_deref(), it.asked.as_deref()),
            (step, Some(recorded), Some(asked))
        );
    }
    let retyped = FLOW.runs(async |ctx, _| ctx.activity(Activity::new("double"), &1).await);
    assert_eq!(retyped.replay(&history).unwrap_err().cause, BlockCause::Unreadable);
}

#[test]
fn the_order_of_a_hash_map_in_an_input_does_not_matter() {
    const COUNT: Activity<HashMap<u64, u64>, usize> = Activity::new("count");
    let code = async |ctx: Context, _| {
        Ok(ctx.activity(COUNT, &(0..50).zip(0..).collect()).await?.to_string())
    };
    let rehearsal = Rehearsal::new(FLOW, code).activity(COUNT, |map| Ok(map.len()));
    assert_eq!(rehearsal.start(&0).finish().unwrap(), "50");
}

#[test]
fn a_marker_lets_old_and_new_runs_share_code_and_can_be_dropped_later() {
    let release = |number: u8| {
        async move |ctx: Context, _| {
            let is_new = number == 3 || (number == 2 && ctx.patched("larger"));
            Ok(ctx.activity(DOUBLE, &if is_new { 10 } else { 1 }).await?.to_string())
        }
    };
    let old = rehearse(release(1));
    let new = rehearse(release(2));
    assert_eq!((old.outcome(), new.outcome()), (Some(Ok("2".into())), Some(Ok("20".into()))));
    let replays =
        |number| [&old, &new].map(|it| FLOW.runs(release(number)).replay(&it.history()).is_ok());
    assert_eq!([1, 2, 3].map(replays), [[true, false], [true, true], [false, true]]);
}

#[test]
#[should_panic(expected = "not deterministic")]
fn a_rehearsal_shows_up_a_real_random_value() {
    let _ = rehearse(async |ctx, _| {
        Ok(ctx.activity(DOUBLE, &fastrand::u64(..1 << 60)).await?.to_string())
    });
}

#[test]
fn code_that_never_waits_or_waits_for_nothing_is_blocked() {
    let ignores_errors = first_blockage(async |ctx, _| {
        loop {
            let _ = ctx.child(FLOW, "", &0).await;
        }
    });
    let wakes_itself = first_blockage(async |_, _| {
        std::future::poll_fn(|cx| {
            cx.waker().wake_by_ref();
            std::task::Poll::Pending
        })
        .await
    });
    assert_eq!([ignores_errors.cause, wakes_itself.cause], [BlockCause::Spinning; 2]);
    let channel = first_blockage(async |_, _| {
        let (_sender, receiver) = tokio::sync::oneshot::channel();
        Ok(receiver.await.unwrap())
    });
    assert_eq!(channel.cause, BlockCause::ForeignFuture);
}

#[test]
fn a_condition_that_another_wait_makes_true_is_seen_in_the_same_turn() {
    let mut rehearsal = rehearse(async |ctx, _| {
        let stage = Cell::new(0);
        let relay =
            async |from| ctx.wait_until(|| stage.get() == from).await.map(|()| stage.set(from + 1));
        let first = async { ctx.signal(GO).await.map(|number| stage.set(number)) };
        let _ = join(join_all([3, 2, 1].map(relay)), first).await;
        Ok(stage.get().to_string())
    });
    rehearsal.signal(GO, &1);
    assert_eq!(rehearsal.outcome(), Some(Ok("4".into())));
}

#[test]
fn endless_history_of_a_month_s_polling_is_warned_of_early_and_continue_as_new_avoids_it() {
    let poller = |continues: bool| {
        async move |ctx: Context, mut polls: u64| {
            while polls < 30 * 24 * 12 * 2 {
                if continues && ctx.should_continue_as_new() {
                    return ctx.continue_as_new(FLOW, &polls).await;
                }
                ctx.activity(DOUBLE, &polls).await?;
                ctx.sleep(MINUTE * 5 / 2).await?;
                polls += 1;
            }
            Ok(format!("run {}", ctx.run()))
        }
    };
    let mut careless = rehearse(poller(false));
    let day = MINUTE * 24 * 60;
    careless.advance(day * 4);
    assert_eq!(careless.warnings(), []);
    careless.advance(day);
    assert_eq!(careless.warnings(), [Warning::LongHistory]);
    assert_eq!(careless.finish().unwrap_err().kind(), ErrorKind::Limit);
    assert!(careless.elapsed() > day * 21);
    let mut careful = rehearse(poller(true));
    assert_eq!((careful.finish(), careful.elapsed()), (Ok("run 7".into()), day * 30));
}

#[test]
fn pending_steps_and_their_bytes_are_bounded_and_warned_of() {
    let mut many = rehearse(async |ctx, _| {
        let all = join_all((0..1005).map(|_| ctx.sleep(MINUTE))).await;
        Ok(all
            .iter()
            .filter(|it| it.as_ref().is_err_and(|it| it.kind() == ErrorKind::Limit))
            .count()
            .to_string())
    });
    assert_eq!((many.finish(), many.warnings()), (Ok("5".into()), vec![Warning::ManyPending]));

    const STORE: Activity<String, ()> = Activity::new("store");
    let large = Rehearsal::new(FLOW, async |ctx, _| {
        let all = join_all((0..12).map(|_| ctx.activity(STORE, &"x".repeat(200_000)))).await;
        Ok(all.iter().filter(|it| it.is_ok()).count().to_string())
    });
    let large = large.activity(STORE, |_| Ok(())).start(&0);
    assert_eq!(
        (large.outcome(), large.warnings()),
        (Some(Ok("10".into())), vec![Warning::LargePayload])
    );
}

#[test]
fn a_saga_that_fills_its_history_is_still_undone_to_its_first_step() {
    let mut rehearsal = rehearse(async |ctx, _| {
        ctx.saga(async |saga| {
            for number in 0..3 {
                saga.step(DOUBLE, UNDO, &number).await?;
            }
            loop {
                ctx.sleep(MINUTE).await?;
            }
        })
        .await
    });
    assert_eq!(rehearsal.finish().unwrap_err().kind(), ErrorKind::Limit);
    let history = rehearsal.history();
    let undone =
        history.events().iter().filter(|it| it.is_compensation()).filter_map(Event::value::<u64>);
    assert_eq!(Vec::from_iter(undone), [2, 1, 0]);
}

#[test]
fn a_saga_that_is_dropped_within_another_is_undone_first_even_if_it_was_being_undone() {
    for has_failed in [false, true] {
        let code = async move |ctx: Context, _: u64| -> Ended {
            ctx.saga(async |outer| {
                outer.step(DOUBLE, UNDO, &0).await?;
                let inner = ctx.saga(async |inner| {
                    inner.step(DOUBLE, UNDO, &1).await?;
                    inner.step(DOUBLE, UNDO, &2).await?;
                    match has_failed {
                        true => Err(WorkflowError::new("the inner saga has failed")),
                        false => ctx.sleep(MINUTE).await,
                    }
                });
                assert_eq!(ctx.timeout(Duration::from_millis(100), inner).await, Ok(None));
                Err(WorkflowError::new("too slow"))
            })
            .await
        };
        // The first compensation is retried after the timeout.
        let mut is_first = true;
        let undo = move |_: u64| match std::mem::take(&mut is_first) {
            true => Err(ActivityError::retryable("not yet")),
            false => Ok(()),
        };
        let rehearsal = Rehearsal::new(FLOW, code).activity(DOUBLE, |_| Ok(0));
        let mut rehearsal = rehearsal.activity(UNDO, undo).start(&0);
        assert_eq!(rehearsal.finish().unwrap_err().message(), "too slow");
        let history = rehearsal.history();
        let undoing = history.events().iter().filter(|it| it.is_compensation());
        assert_eq!(Vec::from_iter(undoing.filter_map(Event::value::<u64>)), [2, 1, 0]);
    }
}

#[test]
fn a_handler_is_given_signals_for_as_long_as_a_shielded_wait_lasts() {
    let spec = FLOW.runs(async |ctx, _| {
        let seen = Rc::new(Cell::new(0));
        let counted = seen.clone();
        ctx.on_signal(GO, move |_| counted.set(counted.get() + 1));
        let _ = ctx.wait_until(|| false).await;
        let at_limit = seen.get();
        let _ = ctx.shielded().wait_until(|| false).await;
        Ok(format!("{at_limit} {}", seen.get()))
    });
    let (mut machine, ..) = begin(&spec.history_limit(60));
    let signal =
        Event::new(EventKind::SignalReceived, 0, "go").with(Payload::unchecked("", &1).unwrap());
    let mut commands = Vec::new();
    while machine.listens_to("go") {
        commands = machine.deliver(&signal).unwrap();
    }
    assert_eq!(commands.pop().and_then(|it| it.event.value::<String>()).unwrap(), "59 119");
}

#[test]
fn a_description_that_cannot_work_is_named() {
    let spec = || FLOW.runs(async |_, _| Ok(String::new()));
    let fault = |describe: &dyn Fn(&mut Registry)| {
        let mut registry = Registry::default();
        registry.add_workflow(Workflow::new("other").runs(async |_, ()| Ok(())));
        describe(&mut registry);
        registry.take_queues().unwrap_err()
    };
    assert!(
        fault(&|it| [spec(), spec()].into_iter().for_each(|spec| it.add_workflow(spec)))
            .contains("two workflows")
    );
    assert!(fault(&|it| it.add_workflow(spec().retention(Duration::ZERO))).contains("`retention`"));
    assert!(fault(&|it| it.add_workflow(spec().history_limit(1))).contains("`history_limit`"));
    assert!(
        fault(&|it| it.add_workflow(spec().accepts(Signal::<()>::new("a b"))))
            .contains("for a signal")
    );
    assert!(
        fault(&|it| it.add_activity(UNDO.queue(""), async |_, _| Ok(())))
            .contains("for a task queue")
    );
}
