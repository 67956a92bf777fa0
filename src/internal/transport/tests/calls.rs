//! Requests and their replies.

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::*;
use crate::transport::request::RUNNING_MAX;

/// Replies with the caller's name, so many times, after so many milliseconds.
#[derive(Serialize, Deserialize)]
pub(super) struct Greet(pub(super) usize, pub(super) u64);

impl PeerRequest for Greet {
    const NAME: &'static str = "greet";
    const LANE: Lane = Lane::Calls;
    type Reply = String;
}

pub(super) fn greet_on(transport: &Transport) {
    transport.handle(|peer, Greet(times, delay)| async move {
        sleep(ms(delay)).await;
        peer.name.as_str().repeat(times)
    });
}

const TIMEOUT: Duration = ms(5_000);

/// The error's text, and how long the call took.
async fn failure(from: &Transport, to: &str, request: Greet) -> (String, Duration) {
    let began = Instant::now();
    let error = from.call(&name(to), &request, TIMEOUT).await.unwrap_err();
    (error.to_string(), began.elapsed())
}

#[test]
fn each_call_gets_its_own_reply_in_whatever_order_they_finish() {
    on_one_host(async {
        let (a, b) = pair().await;
        greet_on(&b);
        let calls = (0..100).map(|n| a.call(&name("b"), &Greet(n * 999, 100 - n as u64), TIMEOUT));
        let replies = join_all(calls).await;
        assert!(replies.into_iter().eq((0..100).map(|n| Ok("a".repeat(n * 999)))));
    });
}

#[test]
fn a_call_waits_for_its_peer_to_become_known_but_not_past_its_timeout() {
    on_one_host(async {
        let (a, b) = pair().await;
        greet_on(&b);
        a.set_peers(book(&[]));
        let (error, took) = failure(&a, "b", Greet(1, 0)).await;
        assert_eq!(error, "not delivered: b was not reached in 5s");
        assert!(took < TIMEOUT + ms(5));
        let (reply, ()) = tokio::join!(a.call(&name("b"), &Greet(1, 0), TIMEOUT), async {
            sleep(ms(1_000)).await;
            a.set_peers(book(&[b.identity()]));
        });
        assert_eq!(reply.unwrap(), "a");
        let (error, took) = failure(&a, "b", Greet(1, 60_000)).await;
        assert_eq!(error, "outcome unknown: b did not reply in 5s");
        assert!(took < TIMEOUT + ms(5));
    });
}

#[test]
fn a_call_fails_at_once_when_its_link_closes_or_its_dial_is_refused() {
    on_one_host(async {
        let (a, b) = pair().await;
        greet_on(&b);
        let ((error, took), ()) = tokio::join!(failure(&a, "b", Greet(1, 1_000)), async {
            sleep(ms(100)).await;
            b.close();
        });
        assert_eq!(error, "outcome unknown: the link to b closed");
        assert!(took < ms(150));
        for pause in [0, 3_000, 100] {
            sleep(ms(pause)).await;
            let (error, took) = failure(&a, "b", Greet(1, 0)).await;
            assert!(error.starts_with("not delivered") && took < ms(50), "{error} in {took:?}");
        }
        let _other = bind(identity("c", at(2))).await;
        let (error, _) = failure(&a, "b", Greet(1, 0)).await;
        assert!(error.contains(r#"the node at this address is "c", not "b""#), "{error}");
    });
}

#[test]
fn a_request_that_cannot_be_answered_gets_an_error_and_keeps_its_link() {
    on_one_host(async {
        let (a, b) = pair().await;
        let link = linked(&a, "b").await;
        assert_eq!(failure(&a, "b", Greet(1, 0)).await.0, "not delivered: b does not handle greet");
        b.handle(|_, _: Greet| async { panic!("a handler's bug") });
        assert!(failure(&a, "b", Greet(1, 0)).await.0.contains("the handler panicked"));
        greet_on(&b);
        assert!(failure(&a, "b", Greet(MESSAGE_BYTES_MAX, 0)).await.0.contains("too large"));

        let calls = (0..RUNNING_MAX + 5).map(|_| a.call(&name("b"), &Greet(1, 500), TIMEOUT));
        let errors: Vec<_> = join_all(calls).await.into_iter().filter_map(Result::err).collect();
        assert_eq!(errors, vec![RequestError::NotDelivered("b is busy with greet".into()); 5]);
        assert_eq!(a.call(&name("b"), &Greet(2, 0), TIMEOUT).await.unwrap(), "aa");
        assert!(link.is_open());
    });
}

#[test]
fn a_peer_that_has_all_places_of_a_request_leaves_another_its_own() {
    on_one_host(async {
        let (a, b) = pair().await;
        let c = bind(identity("c", at(3))).await;
        c.set_peers(book(&[b.identity()]));
        greet_on(&b);
        let flood = join_all((0..RUNNING_MAX).map(|_| a.call(&name("b"), &Greet(1, 500), TIMEOUT)));
        let (_, reply) = tokio::join!(flood, async {
            sleep(ms(200)).await;
            c.call(&name("b"), &Greet(1, 0), TIMEOUT).await
        });
        assert_eq!(reply.unwrap(), "c");
    });
}

#[test]
fn closing_drops_handlers_that_hold_the_transport_and_ends_waiting_calls() {
    on_one_host(async {
        let a = bind(identity("a", at(1))).await;
        let held = a.clone();
        let state = Arc::downgrade(&a.state);
        a.handle(move |_, _: Greet| std::future::ready(held.identity().name.to_string()));
        let ((error, took), ()) = tokio::join!(failure(&a, "nobody", Greet(1, 0)), async {
            sleep(ms(100)).await;
            a.close();
        });
        assert_eq!(error, "not delivered: this node is stopping");
        assert!(took < ms(110));
        drop(a);
        until("the transport is freed", || state.strong_count() == 0).await;
    });
}
