use std::{
    collections::BTreeSet,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use futures_util::{SinkExt, StreamExt, TryStreamExt, sink, stream};
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};

use super::*;
use crate::actor::{
    Actors, Reason, SpawnError,
    tests::{Log, millis, secs, settle, simulate},
};

fn numbers(end: u64) -> PipelineSpec<u64> {
    PipelineSpec::new("p", Producer::new(move |from| stream::iter(from..end)))
}

fn pass(name: &str) -> Stage<u64, u64> {
    Stage::new(name, async |n| n)
}

struct Basket<T>(Arc<Mutex<Vec<T>>>);

impl<T: Send + 'static> Basket<T> {
    fn new() -> Self {
        Self(Arc::default())
    }

    fn put(&self) -> impl Fn(T) + Clone + Send + Sync + use<T> {
        let items = self.0.clone();
        move |item| items.lock().push(item)
    }

    fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.0.lock())
    }
}

impl Basket<u64> {
    fn consumer(&self) -> Stage<u64, ()> {
        let put = self.put();
        Stage::new("consume", async move |n| put(n))
    }
}

async fn run(actors: &Actors, spec: PipelineSpec<()>) -> Result<Status, Error> {
    Pipelines::new(actors).spawn(spec).await?.finished().await
}

#[tokio::test(start_paused = true)]
async fn with_the_consumer_stalled_items_never_pass_the_demand_and_memory_is_flat() {
    simulate(async |actors| {
        // Every copy of an item holds the token, so its count is all the memory that items take.
        let token = Arc::new(());
        let gate = Arc::new(Semaphore::new(0));
        let made = Arc::downgrade(&token);
        let open = gate.clone();
        let endless = move |_| stream::repeat(made.clone()).map(|it| it.upgrade().unwrap());
        let consume = async move |_: Arc<()>| open.acquire().await.unwrap().forget();
        let spec = PipelineSpec::new("p", Producer::new(endless))
            .then(Stage::new("first", async |it: Arc<()>| it).concurrency(4, 4).demand(10))
            .then(Stage::new("second", async |it: Arc<()>| it).demand(5))
            .then(Stage::new("consume", consume).demand(3));
        let pipeline = Pipelines::new(&actors).spawn(spec).await.unwrap();
        for consumed in [0, 1000, 2000] {
            sleep(secs(300)).await;
            let status = pipeline.status();
            assert_eq!((status.produced, status.settled), (consumed + 18, consumed));
            assert_eq!(status.stages.iter().map(|it| it.held).collect::<Vec<_>>(), [10, 5, 3]);
            // Beside those 18: the test's own, and the consumer's clone.
            assert_eq!(Arc::strong_count(&token), 20);
            gate.add_permits(1000);
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn results_keep_their_order_unless_the_stage_is_unordered() {
    simulate(async |actors| {
        let uneven = || {
            let late = async |n: u64| {
                sleep(millis(40 - 10 * n)).await;
                n
            };
            Stage::new("uneven", late).concurrency(4, 4)
        };
        for (stage, expected) in [(uneven(), [0, 1, 2, 3]), (uneven().unordered(), [3, 2, 1, 0])] {
            let basket = Basket::new();
            let began = Instant::now();
            run(&actors, numbers(4).then(stage).then(basket.consumer())).await.unwrap();
            assert_eq!(basket.take(), expected);
            assert!(began.elapsed() < millis(50));
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_stage_that_panics_fails_or_hangs_resumes_and_loses_nothing() {
    simulate(async |actors| {
        let seen = Arc::new(Mutex::new(BTreeSet::new()));
        let states = Arc::new(AtomicU64::new(0));
        let basket = Basket::new();
        let made = states.clone();
        let put = basket.put();
        let flaky = async move |_: &mut u64, n: u64| {
            let is_first = seen.lock().insert(n);
            match n % 10 {
                3 if is_first => panic!("boom"),
                5 if is_first => return Err("not now"),
                7 if is_first => std::future::pending().await,
                _ => put(n),
            }
            Ok(())
        };
        let stage = Stage::with_state("flaky", move || made.fetch_add(1, Relaxed), flaky);
        let status = run(&actors, numbers(50).then(stage.timeout(secs(1)))).await.unwrap();
        assert_eq!(basket.take(), Vec::from_iter(0..50));
        let stage = &status.stages[0];
        assert_eq!((stage.arrived, stage.done, stage.retries, stage.rejected), (50, 50, 15, 0));
        assert_eq!(stage.last_failure.as_deref(), Some("it took longer than 1s"));
        // An error keeps the state. A panic or a timeout does not.
        assert_eq!((states.load(Relaxed), status.settled), (11, 50));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_poison_item_is_rejected_after_its_attempts_and_the_rest_go_on() {
    simulate(async |actors| {
        let basket = Basket::new();
        let rejects = Basket::new();
        let tries = Basket::new();
        let picky = |attempts| {
            let tried = tries.put();
            let code = async move |n: u64| {
                tried(n);
                assert!(n != 1, "poison");
                n
            };
            Stage::new("picky", code).attempts(attempts)
        };
        let reject = rejects.put();
        let stage = picky(3).on_reject(move |n, why| reject((n, why)));
        let status = run(&actors, numbers(3).then(stage).then(basket.consumer())).await.unwrap();
        assert_eq!((basket.take(), tries.take()), (vec![0, 2], vec![0, 1, 1, 1, 2]));
        assert_eq!(rejects.take(), [(1, Rejection::Failed("it panicked: \"poison\"".into()))]);
        assert_eq!((status.stages[0].rejected, status.settled), (1, 3));
        assert!(actors.status().dead_letters.is_empty());

        run(&actors, numbers(3).then(picky(1)).then(basket.consumer())).await.unwrap();
        assert_eq!(tries.take(), [0, 1, 2]);
        assert_eq!(actors.status().dead_letters["panicked"], 1);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_producer_resumes_where_it_failed_and_one_that_cannot_fails_the_pipeline() {
    simulate(async |actors| {
        let basket = Basket::new();
        let three_at_a_time = |from: u64| {
            stream::iter(from..20).map(move |n| match n - from {
                3 if n % 2 == 0 => panic!("boom"),
                3 => Err("lost the connection"),
                _ => Ok(n),
            })
        };
        let spec = PipelineSpec::new("p", Producer::fallible(three_at_a_time).starting_at(10));
        let status = run(&actors, spec.then(basket.consumer())).await.unwrap();
        assert_eq!((basket.take(), status.producer_failures), (Vec::from_iter(10..20), 3));

        let once = Producer::once(stream::iter(0..5).inspect(|&n| assert!(n < 2, "torn")));
        let failed = run(&actors, PipelineSpec::new("p", once).then(basket.consumer())).await;
        assert_eq!(failed, Err(Error::Producer("it panicked: \"torn\"".into())));
        assert_eq!(basket.take(), [0, 1]);

        let never = Producer::fallible(|_| stream::iter([Err("no")]));
        let began = Instant::now();
        let spec = PipelineSpec::new("p", never).patience(secs(10)).then(basket.consumer());
        assert_eq!(run(&actors, spec).await, Err(Error::Producer("no".into())));
        assert!((secs(10)..secs(13)).contains(&began.elapsed()));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_position_is_settled_only_when_all_that_stems_from_it_is_consumed() {
    simulate(async |actors| {
        let spec = numbers(4)
            .then_flatten(Stage::new("filter", async |n: u64| (n != 1).then_some(n)))
            .then_flatten(Stage::new("twice", async |n: u64| vec![n, n]));
        let (pipeline, mut outlet) = Pipelines::new(&actors).stream(spec).await.unwrap();
        for (item, settled) in [(0, 0), (0, 2), (2, 2), (2, 3), (3, 3), (3, 4)] {
            assert_eq!(outlet.next().await, Some(Ok(item)));
            sleep(millis(10)).await;
            assert_eq!(pipeline.status().settled, settled);
        }
        assert_eq!(outlet.next().await, None);
        assert_eq!(
            (pipeline.settled_past(3).await, pipeline.settled_past(4).await),
            (Some(4), None)
        );
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_times_show_the_bottleneck_and_its_concurrency_can_change_while_it_runs() {
    simulate(async |actors| {
        let slow = async |n: u64| {
            sleep(millis(100)).await;
            n
        };
        let basket = Basket::new();
        let pipelines = Pipelines::new(&actors);
        let spec = numbers(u64::MAX)
            .then(pass("before"))
            .then(Stage::new("slow", slow).concurrency(1, 8))
            .then(basket.consumer());
        let pipeline = pipelines.spawn(spec).await.unwrap();
        sleep(secs(10)).await;
        let stages = pipelines.status().remove(0).stages;
        let times = |it: &StageStatus| {
            [it.busy_time, it.starved_time, it.blocked_time]
                .map(|it| it.as_secs_f64().round() as u64)
        };
        assert_eq!(
            stages.iter().map(times).collect::<Vec<_>>(),
            [[0, 0, 10], [10, 0, 0], [0, 10, 0]]
        );

        let mut all = basket.take();
        for concurrency in [8, 2] {
            pipelines.set_concurrency("p", "slow", concurrency).unwrap();
            sleep(secs(2)).await;
            all.extend(basket.take());
            sleep(secs(10)).await;
            let done = basket.take();
            assert!(done.len().abs_diff(100 * concurrency) <= 2 * concurrency, "{}", done.len());
            all.extend(done);
        }
        pipeline.drain();
        let status = pipeline.finished().await.unwrap();
        all.extend(basket.take());
        assert_eq!(all, Vec::from_iter(0..status.produced));
        assert!(status.stages[1].busy_time > secs(100));
        assert_eq!(pipelines.status(), []);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn it_is_fed_as_a_sink_and_feeds_one() {
    simulate(async |actors| {
        let basket = Basket::new();
        let sinks = Arc::new(AtomicUsize::new(0));
        let put = basket.put();
        let made = sinks.clone();
        let make = move || {
            let put = put.clone();
            let is_first = made.fetch_add(1, Relaxed) == 0;
            sink::unfold((), move |(), n: u64| {
                let item = if is_first && n == 40 { Err("broken") } else { Ok(n) };
                std::future::ready(item.map(&put))
            })
        };
        let (inlet, producer) = Producer::inlet();
        let spec = PipelineSpec::new("p", producer).then(Stage::sink("sink", make));
        let pipeline = Pipelines::new(&actors).spawn(spec).await.unwrap();
        stream::iter(0..100).map(Ok).forward(inlet).await.unwrap();
        pipeline.finished().await.unwrap();
        assert_eq!((basket.take(), sinks.load(Relaxed)), (Vec::from_iter(0..100), 2));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn whatever_an_inlet_accepted_is_consumed_or_handed_back() {
    for end in ["drain", "stop", "shutdown"] {
        simulate(async |actors| {
            let basket = Basket::new();
            let (mut inlet, producer) = Producer::inlet();
            let put = basket.put();
            let first = basket.put();
            let second = basket.put();
            let slow = async move |n: u64| {
                sleep(secs(10)).await;
                put(n);
            };
            let spec = PipelineSpec::new("p", producer)
                .then(pass("first").demand(4).on_reject(move |n, _| first(n)))
                .then(Stage::new("slow", slow).demand(2).on_reject(move |n, _| second(n)));
            let pipeline = Pipelines::new(&actors).spawn(spec).await.unwrap();
            let mut accepted = 0;
            while timeout(secs(1), inlet.send(accepted)).await.is_ok() {
                accepted += 1;
            }
            assert_eq!(accepted, 16 + 4 + 2);
            match end {
                "drain" => pipeline.drain(),
                "stop" => pipeline.stop(),
                _ => actors.shutdown().await,
            }
            settle().await;
            assert_eq!(inlet.send(99).await.unwrap_err().into_item(), 99);
            let settled = pipeline.finished().await.map(|status| status.settled);
            assert_eq!(settled, if end == "drain" { Ok(22) } else { Err(Error::Stopped) });
            let mut all = basket.take();
            all.sort_unstable();
            assert_eq!(all, Vec::from_iter(0..accepted), "{end}");
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_outlet_reports_a_stop_and_dropping_it_is_one() {
    simulate(async |actors| {
        let pipelines = Pipelines::new(&actors);
        let (pipeline, outlet) = pipelines.stream(numbers(999).then(pass("s"))).await.unwrap();
        settle().await;
        pipeline.stop();
        assert_eq!(outlet.try_collect::<Vec<_>>().await, Err(Error::Stopped));
        pipeline.finished().await.unwrap_err();

        let (pipeline, outlet) = pipelines.stream(numbers(999).then(pass("s"))).await.unwrap();
        drop(outlet);
        assert_eq!(pipeline.finished().await, Err(Error::Stopped));
        assert_eq!(actors.status().actors, 0);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn results_that_a_dropped_outlet_had_not_read_are_dead_letters() {
    for has_ended in [false, true] {
        simulate(async |actors| {
            let spec = numbers(999).then(pass("s").demand(4));
            let (pipeline, mut outlet) = Pipelines::new(&actors).stream(spec).await.unwrap();
            assert_eq!(outlet.next().await, Some(Ok(0)));
            sleep(secs(1)).await;
            if has_ended {
                pipeline.stop();
                pipeline.finished().await.unwrap_err();
            }
            drop(outlet);
            pipeline.finished().await.unwrap_err();
            let status = pipeline.status();
            assert_eq!((status.produced, status.settled), (1 + 16 + 4, 1));
            assert_eq!(actors.status().dead_letters["stopped"], 16 + 4);
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_state_that_can_no_longer_be_made_spends_attempts() {
    simulate(async |actors| {
        for concurrency in [1, 4] {
            let made = AtomicU64::new(0);
            let rejects = Basket::new();
            let reject = rejects.put();
            let state = move || assert!(made.fetch_add(1, Relaxed) == 0, "no state");
            let code = async |_: &mut (), _: u64| -> Result<(), String> { panic!("boom") };
            let stage = Stage::with_state("s", state, code).concurrency(1, 4);
            let spec = numbers(3).then(stage.on_reject(move |_, why| reject(why)));
            let pipeline = Pipelines::new(&actors).spawn(spec).await.unwrap();
            pipeline.set_concurrency("s", concurrency).unwrap();
            timeout(secs(60), pipeline.finished()).await.expect("the pipeline hangs").unwrap();
            let why = Rejection::Failed("it panicked: \"no state\"".into());
            assert_eq!(rejects.take(), vec![why; 3]);
        }
    })
    .await;
}

/// Takes every item, and closes as its function says.
struct Closing(fn() -> Poll<Result<(), &'static str>>);

impl futures_util::Sink<u64> for Closing {
    type Error = &'static str;

    fn poll_ready(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn start_send(self: Pin<&mut Self>, _: u64) -> Result<(), Self::Error> {
        Ok(())
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.0()
    }
}

#[tokio::test(start_paused = true)]
async fn a_sink_that_fails_to_close_fails_the_pipeline() {
    simulate(async |actors| {
        for (Closing(close), cause) in [
            (Closing(|| Poll::Ready(Err("disk full"))), "disk full"),
            (Closing(|| panic!("boom")), "it panicked: \"boom\""),
            (Closing(|| Poll::Pending), "it took too long"),
        ] {
            let spec = numbers(3).then(Stage::sink("sink", move || Closing(close)));
            let error = Error::Close { stage: "sink".into(), cause: cause.into() };
            assert_eq!(run(&actors, spec).await, Err(error));
        }
    })
    .await;
}

#[derive(Clone, actix::Message)]
#[rtype("()")]
struct Ping;

impl actix::Handler<Ping> for crate::actor::tests::Probe {
    type Result = ();

    fn handle(&mut self, _: Ping, _: &mut Self::Context) {}
}

#[tokio::test(start_paused = true)]
async fn an_address_that_takes_nothing_costs_no_attempt_and_fails_the_pipeline_in_the_end() {
    simulate(async |actors| {
        let gone = actors.spawn(Log::default().spec("gone")).await.unwrap();
        gone.stop();
        gone.watch().await;
        let rejects = Basket::new();
        let reject = rejects.put();
        let stage = Stage::at("gone", gone).attempts(1).on_reject(move |_: Ping, why| reject(why));
        let spec = PipelineSpec::new("p", Producer::once(stream::iter([Ping, Ping]))).then(stage);
        let stage = "gone".into();
        let reason = Reason::Stopped;
        let began = Instant::now();
        assert_eq!(run(&actors, spec).await, Err(Error::Unreachable { stage, reason }));
        assert!(began.elapsed() >= secs(60));
        assert_eq!(rejects.take(), [Rejection::Unfinished, Rejection::Unfinished]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn misuse_is_refused_with_its_cause_and_leaves_nothing() {
    simulate(async |actors| {
        let pipelines = Pipelines::new(&actors);
        let after_one = |stage| numbers(999).then(pass("one")).then(stage);
        let broken = Stage::with_state(
            "s",
            || -> u8 { panic!("no state") },
            async |_, n: u64| Ok::<_, String>(n),
        );
        for (spec, cause) in [
            (numbers(1), "needs at least one stage"),
            (after_one(pass("one")), "has the name of an earlier stage"),
            (after_one(pass("")), "needs a name"),
            (after_one(pass("s").concurrency(0, 4)), "1 <= min <= max <= 4096"),
            (after_one(pass("s").concurrency(1, usize::MAX)), "1 <= min <= max <= 4096"),
            (after_one(pass("s").demand(0)), "cannot have a demand of 0"),
            (after_one(pass("s").concurrency(1, 8).demand(4)), "it needs from 8"),
            (after_one(pass("s").attempts(0)), "at least one attempt"),
            (after_one(pass("s").timeout(secs(0))), "more than zero"),
            (after_one(broken), "no state"),
        ] {
            let error = pipelines.stream(spec).await.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
            assert_eq!(actors.status().actors, 0);
        }
        let _running = pipelines.stream(after_one(pass("s").concurrency(1, 4))).await.unwrap();
        let twin = pipelines.stream(after_one(pass("s"))).await.unwrap_err();
        assert_eq!(twin, SpawnError::NameTaken("p".into()).into());
        let refusal = |pipeline, stage, n| {
            pipelines.set_concurrency(pipeline, stage, n).unwrap_err().to_string()
        };
        assert_eq!(
            refusal("p", "s", 0),
            "stage \"s\" has a concurrency of 1 to 4, so it cannot have 0"
        );
        assert_eq!(
            refusal("p", "t", 1),
            "there is no stage \"t\"; the stages are [\"one\", \"s\"]"
        );
        assert_eq!(refusal("q", "s", 1), "no pipeline named \"q\" runs on this node");
    })
    .await;
}

#[tokio::test]
async fn on_real_threads_no_item_and_no_wake_up_is_lost() {
    const ITEMS: u64 = 10_000;
    let config = crate::actor::Config { schedulers: 3, ..Default::default() };
    let actors = Actors::start(config).unwrap();
    let (mut inlet, producer) = Producer::inlet();
    let spec = PipelineSpec::new("p", producer)
        .then(pass("wide").concurrency(1, 8))
        .then(pass("narrow").demand(1));
    let (pipeline, outlet) = Pipelines::new(&actors).stream(spec).await.unwrap();
    let feed = async {
        for n in 0..ITEMS {
            if n % 100 == 0 {
                pipeline.set_concurrency("wide", 1 + n as usize / 100 * 5 % 8).unwrap();
            }
            inlet.send(n).await.unwrap();
        }
        inlet.close().await.unwrap();
    };
    let both = futures_util::future::join(feed, outlet.try_collect::<Vec<_>>());
    let ((), items) = timeout(secs(300), both).await.expect("the pipeline hangs");
    assert_eq!(items, Ok(Vec::from_iter(0..ITEMS)));
    assert_eq!(pipeline.finished().await.unwrap().settled, ITEMS);
    actors.shutdown().await;
}
