//! Real sockets and threads.

use tokio::{runtime, task::LocalSet};

use super::{
    calls::{Greet, greet_on},
    *,
};
use crate::env::Real;

/// Long enough that a busy machine's stall is not taken for a fault.
const PATIENCE: Duration = Duration::from_secs(60);

async fn bind_real(node: &str) -> Transport {
    Transport::bind(
        Arc::new(Real::new()),
        at(0),
        identity(node, at(0)),
        PATIENCE,
        Keyring::of("a secret", &[]),
    )
    .await
    .unwrap()
}

#[tokio::test]
async fn other_threads_send_through_a_full_link_in_order() {
    const EACH: usize = 3_000;
    let numbered = |flow: u8, n: usize| {
        let padding = if n.is_multiple_of(100) { 200_000 } else { 1_000 };
        Bytes::from([&[flow][..], &n.to_le_bytes(), &vec![0; padding]].concat())
    };
    let story = async {
        let a = bind_real("a").await;
        let b = bind_real("b").await;
        a.set_peers(book(&[b.identity()]));
        let at_b = Recorder::on(&b);
        greet_on(&b);
        let senders = [0, 1, 2].map(|flow| {
            let a = a.clone();
            tokio::task::spawn_blocking(move || {
                runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(
                    async {
                        assert_eq!(a.call(&name("b"), &Greet(2, 0), PATIENCE).await.unwrap(), "aa");
                        let link = a.link(&name("b"), Lane::Calls).unwrap();
                        for n in 0..EACH {
                            send(&link, flow.into(), numbered(flow, n)).await;
                        }
                    },
                );
            })
        });
        for sender in senders {
            sender.await.unwrap();
        }
        let mut arrived = at_b.received(3 * EACH).await;
        arrived.sort_by_key(|payload| payload[0]);
        let sent = (0..3).flat_map(|flow| (0..EACH).map(move |n| numbered(flow, n)));
        assert!(arrived.into_iter().eq(sent));
    };
    LocalSet::new().run_until(story).await;
}

#[tokio::test]
async fn a_receiver_that_panics_costs_one_link_and_is_told_of_its_close() {
    let story = async {
        let a = bind_real("a").await;
        let b = bind_real("b").await;
        a.set_peers(book(&[b.identity()]));
        let at_a = Recorder::on(&a);
        let at_b = Recorder::on(&b);
        let first = linked(&a, "b").await;
        until("b has the link", || !at_b.links.lock().is_empty()).await;
        at_b.links.lock()[0].answer(LinkService::Calls, 0, "panic".into());
        until("a has dialed again", || at_a.events().len() == 3).await;
        let second = linked(&a, "b").await;
        let expected =
            [Event::Opened(first.id()), Event::Closed(first.id()), Event::Opened(second.id())];
        assert_eq!(at_a.events(), expected);
    };
    LocalSet::new().run_until(story).await;
}
