//! Publish and subscribe.

use actix::{Actor, ActorFutureExt, AsyncContext, Context, StreamHandler, WrapFuture};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::*;
use crate::{
    actor::Spec,
    topic::{Error, Gap, Status, Subscription, Topic},
};

impl Cluster {
    fn subscribe(&mut self, node: usize, topic: &'static str) -> Subscription<u64> {
        self.on(node, async move |node| node.topic(topic).subscribe().await.unwrap())
    }

    /// Publishes, and lets it arrive.
    fn publish(&mut self, node: usize, topic: &'static str, number: u64) {
        self.on(node, async move |node| node.topic(topic).publish(&number).await.unwrap());
        self.run_for(millis(50));
    }

    fn topics(&mut self, node: usize) -> Status {
        self.on(node, async |node| node.topics().status())
    }

    fn wait_until_wanted(&mut self, node: usize, topics: usize) {
        self.wait("interest is up to date", |cluster| cluster.topics(node).wanted == topics);
    }
}

fn unread<M: DeserializeOwned>(subscription: &mut Subscription<M>) -> Vec<Result<M, Gap>> {
    std::iter::from_fn(|| subscription.recv().now_or_never().flatten()).collect()
}

#[test]
fn every_subscriber_gets_each_publishers_messages_once_and_in_order() {
    let (mut cluster, _) = cluster(1, 3);
    let topic = |node: &Node| node.topic::<(usize, u32, Bytes)>("t");
    let subscriptions = [0, 1, 1]
        .map(|node| cluster.on(node, async move |node| topic(&node).subscribe().await.unwrap()));
    let publishers = [0, 1, 2].map(|from| {
        cluster.spawn(from, async move |node| {
            for n in 0..300 {
                // Large messages travel in chunks, which small ones must not overtake.
                let padding = vec![0; if n % 30 == 0 { 100_000 } else { 0 }];
                topic(&node).publish(&(from, n, padding.into())).await.unwrap();
            }
        })
    });
    publishers.into_iter().for_each(|task| cluster.join(task));
    cluster.run_for(millis(500));
    for mut subscription in subscriptions {
        let all: Vec<_> = unread(&mut subscription).into_iter().map(Result::unwrap).collect();
        for from in 0..3 {
            assert!(all.iter().filter(|it| it.0 == from).map(|it| it.1).eq(0..300));
        }
    }
}

#[test]
fn only_nodes_with_subscribers_are_sent_anything_and_each_only_once() {
    let (mut cluster, _) = cluster(2, 3);
    let [first, mut second] = [1, 1].map(|node| cluster.subscribe(node, "t"));
    let _other = cluster.subscribe(2, "other");
    cluster.publish(0, "t", 1);
    drop(first);
    cluster.run_for(millis(50));
    cluster.publish(0, "t", 2);
    assert_eq!(unread(&mut second), [Ok(1), Ok(2)]);
    drop(second);
    cluster.wait_until_wanted(0, 1);
    cluster.publish(0, "t", 3);
    assert_eq!(cluster.topics(0).sent, 2);
    assert_eq!([0, 1, 2].map(|node| cluster.topics(node).received), [0, 2, 0]);
}

#[test]
fn what_is_published_the_moment_after_subscribe_returns_arrives() {
    for seed in 0..3 {
        let witness = Witness::default();
        let mut cluster = Cluster::empty(seed, 3, application(&witness, |_| {}));
        let nodes = [(); 3].map(|()| cluster.add());
        // One thread runs all nodes, so a task can publish on another with no time between.
        let topics = nodes.map(|node| cluster.on(node, async |node| node.topics().clone()));
        let mut subscriptions = cluster.on(1, async move |node| {
            node.ready(secs(60)).await.unwrap();
            let mut subscriptions = Vec::new();
            for name in ["x", "y", "x"] {
                subscriptions.push(node.topic::<u8>(name).subscribe().await.unwrap());
                topics.iter().for_each(|it| it.topic(name).publish_now(&7).unwrap());
            }
            subscriptions
        });
        cluster.run_for(millis(50));
        assert!(subscriptions.iter_mut().map(|it| unread(it).len()).eq([6, 3, 3]));
    }
}

#[test]
fn a_slow_subscriber_loses_the_oldest_is_told_how_many_and_holds_up_nobody() {
    let (mut cluster, _) = cluster(3, 2);
    let mut slow = cluster.subscribe(1, "t");
    let quick = cluster.subscribe(1, "t");
    let reading = cluster.spawn(1, async |_| quick.take(3000).collect::<Vec<_>>().await);
    cluster.on(0, async |node| {
        for batch in 0..6 {
            let start = Instant::now();
            for n in 0..500 {
                node.topic("t").publish(&(batch * 500 + n)).await.unwrap();
            }
            assert_eq!(start.elapsed(), Duration::ZERO);
            tokio::time::sleep(millis(20)).await;
        }
    });
    assert!(cluster.join(reading).into_iter().eq((0..3000).map(Ok)));
    let expected = [Err(Gap::Missed(1976))].into_iter().chain((1976..3000).map(Ok));
    assert!(unread(&mut slow).into_iter().eq(expected));
}

#[test]
fn on_a_full_link_publish_waits_and_publish_now_skips_and_says_so() {
    let (mut cluster, _) = cluster(4, 2);
    let topic = |node: &Node| node.topic::<(u64, Bytes)>("t");
    let message = |n| (n, Bytes::from(vec![0; 10_000]));
    let mut subscription = cluster.on(1, async move |node| topic(&node).subscribe().await.unwrap());
    let mut numbers = |cluster: &mut Cluster| -> Vec<_> {
        cluster.run_for(secs(1));
        unread(&mut subscription).into_iter().map(|it| it.map(|(n, _)| n)).collect()
    };
    cluster.on(0, async move |node| {
        for n in 0..300 {
            topic(&node).publish(&message(n)).await.unwrap();
        }
    });
    assert!(numbers(&mut cluster).into_iter().eq((0..300).map(Ok)));

    cluster.on(0, async move |node| {
        (0..300).for_each(|n| topic(&node).publish_now(&message(n)).unwrap());
    });
    let skipped = cluster.topics(0).skipped;
    let expected = (0..300 - skipped).map(Ok).chain([Err(Gap::Missed(skipped))]);
    assert!(numbers(&mut cluster).into_iter().eq(expected));
}

#[test]
fn a_topic_that_fills_a_link_costs_a_quiet_one_nothing() {
    let (mut cluster, _) = cluster(4, 2);
    let _flooded = cluster.subscribe(1, "flood");
    let mut quiet = cluster.subscribe(1, "quiet");
    cluster.on(0, async |node| {
        (0..3000_u64).for_each(|n| node.topic("quiet").publish_now(&n).unwrap())
    });
    cluster.run_for(secs(1));
    unread(&mut quiet);
    cluster.on(0, async |node| {
        let noise = Bytes::from(vec![0; 10_000]);
        for n in 0..5_u64 {
            (0..300).for_each(|_| node.topic("flood").publish_now(&noise).unwrap());
            node.topic("quiet").publish_now(&n).unwrap();
            tokio::time::sleep(millis(100)).await;
        }
    });
    assert!(cluster.topics(0).skipped > 500);
    assert_eq!(unread(&mut quiet), [0, 1, 2, 3, 4].map(Ok));
}

#[test]
fn a_node_behind_a_slow_link_does_not_hold_the_others_to_its_pace() {
    const COUNT: u64 = 1200;
    let (mut cluster, _) = cluster(4, 3);
    let topic = |node: &Node| node.topic::<(u64, Bytes)>("t");
    let [quick, slow] = [1, 2].map(|node| {
        let subscription =
            cluster.on(node, async move |node| topic(&node).subscribe().await.unwrap());
        cluster.spawn(node, async |_| {
            let mut numbers = subscription.map(|it| it.map(|(n, _)| n));
            let mut heard = 0;
            let mut missed = 0;
            while heard + missed < COUNT {
                match numbers.next().await.unwrap() {
                    Ok(_) => heard += 1,
                    Err(Gap::Missed(count)) => missed += count,
                    Err(gap) => panic!("{gap}"),
                }
            }
            missed
        })
    });
    cluster.delay(0, 2, millis(300));
    let waited = cluster.on(0, async move |node| {
        let padding = Bytes::from(vec![0; 100_000]);
        let mut waited = Duration::ZERO;
        for n in 0..COUNT {
            let began = Instant::now();
            topic(&node).publish(&(n, padding.clone())).await.unwrap();
            waited += began.elapsed();
            tokio::time::sleep(millis(2)).await;
        }
        waited
    });
    assert!(waited <= secs(2), "{waited:?}");
    assert_eq!(cluster.join(quick), 0);
    assert!(cluster.join(slow) > 0);
}

#[test]
fn a_crashed_subscriber_is_forgotten_and_a_restarted_publisher_is_told_again() {
    let (mut cluster, _) = cluster(5, 3);
    let mut stays = cluster.subscribe(1, "t");
    let _dies = cluster.subscribe(2, "t");
    assert_eq!(cluster.topics(0).wanted, 2);
    cluster.crash(2);
    cluster.wait_until_wanted(0, 1);
    cluster.restart(2);
    cluster.wait_until_wanted(2, 1);
    cluster.publish(2, "t", 1);
    cluster.publish(0, "t", 2);
    assert_eq!(unread(&mut stays), [Err(Gap::Interrupted(name(2))), Ok(1), Ok(2)]);
    assert_eq!(cluster.topics(2).received, 0);
}

#[test]
fn a_node_that_joins_can_publish_and_subscribe() {
    let (mut cluster, _) = cluster(6, 2);
    let mut old = cluster.subscribe(0, "t");
    let joined = cluster.add();
    cluster.settle();
    let mut new = cluster.subscribe(joined, "t");
    cluster.publish(joined, "t", 1);
    cluster.publish(1, "t", 2);
    assert_eq!([unread(&mut old), unread(&mut new)], [[Ok(1), Ok(2)], [Ok(1), Ok(2)]]);
}

#[test]
fn both_halves_of_a_partition_work_without_a_majority_and_interest_returns_on_heal() {
    let (mut cluster, _) = cluster(7, 4);
    let mut before = cluster.subscribe(0, "t");
    let dropped = cluster.subscribe(0, "dropped");
    [(0, 2), (0, 3), (1, 2), (1, 3)].into_iter().for_each(|(one, other)| cluster.cut(one, other));
    drop(dropped);
    let mut during = cluster.subscribe(3, "t");
    cluster.run_for(secs(3));
    assert!((0..4).all(|node| cluster.on(node, async |it| it.ready(secs(0)).await.is_err())));
    cluster.publish(1, "t", 1);
    cluster.publish(2, "t", 2);
    assert_eq!([1, 2].map(|node| cluster.topics(node).wanted), [1, 1]);
    cluster.heal();
    [1, 2].into_iter().for_each(|node| cluster.wait_until_wanted(node, 2));
    cluster.publish(1, "t", 3);
    cluster.publish(2, "t", 4);
    assert_eq!(heard(&mut before), [None, Some(1), None, Some(3), Some(4)]);
    assert!(heard(&mut during).ends_with(&[Some(2), None, Some(3), Some(4)]));
}

#[test]
fn a_live_node_that_cannot_be_reached_delays_only_the_first_subscription() {
    let (mut cluster, _) = cluster(8, 3);
    cluster.cut(0, 2);
    let start = cluster.now();
    let mut first = cluster.subscribe(0, "x");
    let between = cluster.now();
    let _second = cluster.subscribe(0, "y");
    assert!(between - start < secs(3) && cluster.now() - between < millis(50));
    cluster.publish(1, "x", 1);
    assert_eq!(unread(&mut first), [Err(Gap::Interrupted(name(2))), Ok(1)]);
}

#[test]
fn links_that_come_and_go_neither_repeat_nor_reorder_and_skip_only_at_a_gap() {
    let (mut cluster, _) = cluster(9, 2);
    let mut subscription = cluster.subscribe(1, "t");
    cluster.spawn(0, async |node| {
        for n in 0_u64.. {
            node.topic("t").publish(&n).await.unwrap();
            tokio::time::sleep(millis(5)).await;
        }
    });
    let mut next = 0;
    let mut may_skip = false;
    for _ in 0..3 {
        cluster.cut(0, 1);
        cluster.wait_until_wanted(0, 0);
        cluster.heal();
        cluster.wait_until_wanted(0, 1);
        cluster.run_for(millis(200));
        let numbers = unread(&mut subscription);
        assert!(numbers.len() > 30);
        for item in numbers {
            if let Ok(number) = item {
                assert!(number == next || (may_skip && number > next));
                next = number + 1;
            }
            may_skip = item.is_err();
        }
    }
}

/// With `None` for each gap.
fn heard(subscription: &mut Subscription<u64>) -> Vec<Option<u64>> {
    unread(subscription).into_iter().map(Result::ok).collect()
}

#[test]
fn a_broken_link_is_a_gap_at_once_and_again_when_it_is_back() {
    let (mut cluster, _) = cluster(15, 2);
    let mut subscription = cluster.subscribe(1, "t");
    let mut quiet = cluster.subscribe(1, "quiet");
    cluster.publish(0, "t", 1);
    cluster.cut(0, 1);
    cluster.publish(0, "t", 2);
    cluster.run_for(secs(6));
    assert_eq!([heard(&mut subscription), heard(&mut quiet)], [vec![Some(1), None], vec![None]]);
    cluster.publish(0, "t", 3);
    cluster.heal();
    cluster.wait_until_wanted(0, 2);
    cluster.publish(0, "t", 4);
    assert_eq!([heard(&mut subscription), heard(&mut quiet)], [vec![None, Some(4)], vec![]]);
}

#[test]
fn what_a_node_publishes_while_cut_off_is_a_gap_even_if_it_then_crashes() {
    let (mut cluster, _) = cluster(16, 3);
    cluster.isolate(0);
    cluster.run_for(secs(6));
    let mut subscription = cluster.subscribe(1, "t");
    cluster.publish(0, "t", 1);
    cluster.crash(0);
    cluster.heal();
    cluster.restart(0);
    cluster.wait_until_wanted(0, 1);
    cluster.publish(0, "t", 2);
    assert_eq!(heard(&mut subscription), [None, Some(2)]);
}

#[test]
fn what_a_new_node_publishes_before_it_knows_of_a_subscriber_is_a_gap() {
    let (mut cluster, _) = cluster(17, 2);
    let mut subscription = cluster.subscribe(0, "t");
    let mut quiet = cluster.subscribe(0, "quiet");
    let joined = cluster.add();
    cluster.on(joined, async |node| node.topic("t").publish_now(&1_u64).unwrap());
    cluster.wait_until_wanted(joined, 2);
    cluster.publish(joined, "t", 2);
    assert_eq!([heard(&mut subscription), heard(&mut quiet)], [vec![None, Some(2)], vec![]]);
}

#[test]
fn a_client_that_comes_and_goes_while_a_subscriber_is_cut_off_is_a_gap() {
    let mut cluster = Cluster::new(19, 3, |mut config| {
        config.cluster.shards = 2;
        config.node.client = number(&config.node.name) == 3;
        Node::builder(config)
    });
    let mut subscription = cluster.subscribe(0, "t");
    cluster.isolate(0);
    cluster.run_for(secs(6));
    assert_eq!(heard(&mut subscription), [None]);
    let client = cluster.add();
    cluster.cut(0, client);
    cluster.on(client, async |node| node.ready(secs(30)).await.unwrap());
    cluster.publish(client, "t", 1);
    cluster.shutdown(client);
    cluster.heal();
    cluster.run_for(secs(5));
    assert_eq!(unread(&mut subscription), [Err(Gap::Interrupted(name(client)))]);
}

#[test]
fn a_node_that_shuts_down_delivers_its_last_publications_and_leaves_no_gap() {
    let (mut cluster, _) = cluster(18, 3);
    let topic = |node: &Node| node.topic::<Bytes>("t");
    let mut subscription = cluster.on(1, async move |node| topic(&node).subscribe().await.unwrap());
    cluster.spawn(0, async move |node| {
        let publish = async || topic(&node).publish(&vec![0; 20_000].into()).await;
        // It has always just published.
        while publish().await.is_ok() {
            tokio::time::sleep(millis(1)).await;
        }
    });
    let publisher = cluster.on(0, async |node| node.topics().clone());
    let reading = cluster.spawn(1, async move |_| {
        let mut received = 0;
        while let Ok(item) = tokio::time::timeout(secs(20), subscription.recv()).await {
            item.unwrap().unwrap();
            received += 1;
        }
        received
    });
    cluster.run_for(millis(50));
    cluster.shutdown(0);
    cluster.restart(0);
    assert_eq!(cluster.join(reading), publisher.status().sent);
}

/// Adds 1 to each tally whose address is published.
struct Listener(Topic<TallyAddress>);

impl Actor for Listener {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let subscribing = self.0.subscribe().into_actor(self);
        ctx.wait(subscribing.map(|it, _, ctx| _ = ctx.add_stream(it.unwrap())));
    }
}

impl StreamHandler<Result<TallyAddress, Gap>> for Listener {
    fn handle(&mut self, tally: Result<TallyAddress, Gap>, _: &mut Context<Self>) {
        tally.unwrap().try_tell(Add(1)).unwrap();
    }
}

#[test]
fn an_actor_takes_a_subscription_as_a_stream_until_it_stops() {
    let (mut cluster, witness) = cluster(10, 2);
    let listener = cluster.on(1, async |node| {
        let topic = node.topic("t");
        node.actors().spawn(Spec::new("listener", move || Listener(topic.clone()))).await.unwrap()
    });
    cluster.wait_until_wanted(0, 1);
    cluster.on(0, async |node| node.topic("t").publish(&tally(&node, "k")).await.unwrap());
    cluster.wait("the address is used", |_| witness.of("k").added == [1]);
    cluster.on(1, async move |_| listener.stop());
    cluster.wait_until_wanted(0, 0);
}

#[test]
fn a_message_of_another_type_or_a_decoder_that_panics_costs_one_message() {
    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(from = "u64")]
    struct Touchy;

    impl From<u64> for Touchy {
        fn from(number: u64) -> Self {
            if number == 13 {
                crate::sim::inject_panic()
            }
            Self
        }
    }

    let (mut cluster, _) = cluster(11, 2);
    let mut subscription =
        cluster.on(1, async |node| node.topic::<Touchy>("t").subscribe().await.unwrap());
    cluster.on(0, async |node| node.topic("t").publish(&"text").await.unwrap());
    cluster.publish(0, "t", 13);
    cluster.publish(0, "t", 1);
    let items = unread(&mut subscription);
    assert!(
        matches!(&items[..], [Err(Gap::Undecodable(one)), Err(Gap::Undecodable(other)), Ok(Touchy)]
            if one.contains("expected u64") && other.contains("panicked")),
        "{items:?}"
    );
}

#[test]
fn limits_are_errors_and_what_is_just_within_them_works() {
    const MIB: usize = 1024 * 1024;
    let (mut cluster, _) = cluster(12, 2);
    let topic = |node: &Node| node.topic::<Bytes>(&"n".repeat(256));
    let mut subscription = cluster.on(1, async move |node| topic(&node).subscribe().await.unwrap());
    cluster.on(0, async move |node| {
        for bytes in [0, 257] {
            let topic = node.topic::<u8>(&"n".repeat(bytes));
            assert_eq!(topic.publish(&1).await, Err(Error::Name { bytes }));
            assert_eq!(topic.subscribe().await.err(), Some(Error::Name { bytes }));
        }
        for capacity in [0, MIB + 1] {
            let refused = topic(&node).subscribe_with_capacity(capacity).await.err();
            assert_eq!(refused, Some(Error::Capacity { capacity }));
        }
        let before_1970 = std::time::UNIX_EPOCH - secs(1);
        assert!(matches!(node.topic("t").publish_now(&before_1970), Err(Error::Encoding(_))));
        // One byte names the encoding, and five say how many follow.
        let [largest, over] = [MIB - 6, MIB - 5].map(|bytes| Bytes::from(vec![0; bytes]));
        assert_eq!(topic(&node).publish(&over).await, Err(Error::TooLarge { bytes: MIB + 1 }));
        topic(&node).publish(&largest).await.unwrap();
    });
    let first = cluster.on(1, async move |_| subscription.recv().await);
    assert_eq!(first.unwrap().unwrap().len(), MIB - 6);
}

#[test]
fn giving_up_on_subscribe_ends_the_interest_and_a_stopping_node_ends_everything() {
    let (mut cluster, _) = cluster(13, 2);
    let mut subscription = cluster.subscribe(1, "t");
    let topic = cluster.on(1, async |node| {
        assert!(node.topic::<u8>("abandoned").subscribe().now_or_never().is_none());
        assert_eq!(node.topics().status().topics, 1);
        node.topic::<u64>("t")
    });
    cluster.publish(0, "t", 1);
    cluster.shutdown(1);
    assert_eq!(subscription.recv().now_or_never(), Some(Some(Ok(1))));
    assert_eq!(subscription.recv().now_or_never(), Some(None));
    assert_eq!(topic.publish_now(&2), Err(Error::Stopped));
    assert_eq!(topic.subscribe().now_or_never().unwrap().err(), Some(Error::Stopped));
    cluster.wait_until_wanted(0, 0);
}

/// "Bulky gossip", for topics.
#[test]
fn two_hundred_thousand_topics_stay_out_of_gossip_and_survive_a_restart() {
    const TOPICS: usize = 200_000;
    let topic = |node: &Node, n: usize| node.topic::<usize>(&format!("topic-{n}"));
    let (mut cluster, _) = cluster(14, 2);
    let gossiped = |cluster: &mut Cluster| -> usize {
        let view = cluster.on(0, async |node| node.view());
        view.members[&name(1)].values.iter().map(|(key, value)| key.len() + value.len()).sum()
    };
    // The shards' claims reach gossip a moment after the cluster has settled.
    cluster.run_for(secs(2));
    let before = gossiped(&mut cluster);
    let mut subscriptions: Vec<_> = cluster.on(1, async move |node| {
        let all = stream::iter(0..TOPICS).map(|n| topic(&node, n).subscribe());
        all.buffered(2000).map(Result::unwrap).collect().await
    });
    assert_eq!(cluster.topics(0).wanted, TOPICS);
    cluster.run_for(secs(1));
    assert!(gossiped(&mut cluster) < before + 1000);

    cluster.crash(0);
    cluster.restart(0);
    cluster.wait_until_wanted(0, TOPICS);
    cluster.on(0, async move |node| {
        for n in 0..TOPICS {
            topic(&node, n).publish(&n).await.unwrap();
        }
    });
    cluster.wait("all arrive", |cluster| cluster.topics(1).received == TOPICS as u64);
    assert!(
        subscriptions
            .iter_mut()
            .enumerate()
            .all(|(n, it)| unread(it) == [Err(Gap::Interrupted(name(0))), Ok(n)])
    );
    drop(subscriptions);
    cluster.wait_until_wanted(0, 0);
}
