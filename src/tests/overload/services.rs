//! The order in which a service takes what waits for it.

use super::*;
use crate::{
    actor::Failure,
    remote::Priority,
    runtime::{Answer, Service, ServiceCall, ServiceThread, Transaction},
};

const ADDRESS: &str = "$slow";
const STEP: Duration = Duration::from_millis(10);
const THREADS: [ServiceThread; 2] = [ServiceThread::Lease, ServiceThread::Scheduler("slow")];

/// Takes [`STEP`] for a call, and replies with the ticks that it has had. It panics at `true`.
#[derive(Default)]
struct Slow {
    ticks: u64,
}

impl Service for Slow {
    const KIND: &'static str = "$slow";

    const ADDRESSES: &'static [&'static str] = &[ADDRESS];

    type Request = bool;

    async fn handle(
        &mut self,
        call: ServiceCall<'_, bool>,
        _: &mut Transaction,
    ) -> Result<Answer<Self>, Failure> {
        if call.request {
            crate::sim::inject_panic()
        }
        sleep(STEP).await;
        Ok(Answer::final_if(false, &self.ticks))
    }

    async fn tick(&mut self, _: &mut Transaction) -> Result<Option<Instant>, Failure> {
        self.ticks += 1;
        Ok(None)
    }
}

fn slow(thread: ServiceThread) -> Cluster {
    Cluster::new(1, 3, move |mut config| {
        config.cluster.shards = 3;
        Node::builder(config).on_start(async move |node| {
            node.runtime().serve(thread, Slow::default);
            Ok::<_, crate::BoxError>(())
        })
    })
}

async fn ask(node: &Node, panics: bool) -> Result<u64, Failure> {
    node.runtime().client(ADDRESS).ask(Place::Shard(ShardId(0)), &panics).await
}

#[test]
fn work_that_has_begun_passes_new_calls_and_those_pass_listings_but_none_is_starved() {
    for thread in THREADS {
        let took = slow(thread).on(0, async |node| {
            let time = async |priority| {
                let began = Instant::now();
                let client = node.runtime().client(ADDRESS).with_priority(priority);
                client.ask::<u64>(Place::Shard(ShardId(0)), &false).await.unwrap();
                began.elapsed()
            };
            let behind = async |crowd, priority| {
                let later = async {
                    sleep(STEP * 5).await;
                    time(priority).await
                };
                tokio::join!(biased; paced(200, Duration::ZERO, async |_| time(crowd).await), later)
                    .1
            };
            [
                behind(Priority::New, Priority::Begun).await,
                behind(Priority::Listing, Priority::New).await,
                behind(Priority::Begun, Priority::New).await,
                behind(Priority::New, Priority::Listing).await,
            ]
        });
        assert!(took[..2].iter().all(|it| *it < STEP * 4), "{took:?}");
        assert!(took[2..].iter().all(|it| (STEP * 5..STEP * 20).contains(it)), "{took:?}");
    }
}

#[test]
fn a_service_begins_with_one_tick_and_so_it_does_after_a_panic() {
    let ticks_at_first_call =
        THREADS.map(|thread| slow(thread).on(0, async |node| ask(&node, false).await.unwrap()));
    assert_eq!(ticks_at_first_call[0], ticks_at_first_call[1]);
    let after_a_panic = slow(THREADS[1]).on(0, async |node| {
        ask(&node, true).await.unwrap_err();
        sleep(secs(2)).await;
        ask(&node, false).await.unwrap()
    });
    assert_eq!(after_a_panic, 1);
}
