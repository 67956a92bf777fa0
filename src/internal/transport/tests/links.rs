//! Sending, flow control, and the life of a link.

use futures_util::FutureExt;

use super::*;
use crate::transport::send_queue::{FRAMED_BYTES_SOFT, QUEUED_BYTES_HARD};

#[test]
fn a_reply_comes_back_on_the_link_of_its_call() {
    on_one_host(async {
        let (a, b) = pair().await;
        let at_a = Recorder::on(&a);
        let at_b = Recorder::on(&b);
        let link = linked(&a, "b").await;
        assert_eq!((link.peer(), link.is_outgoing()), (b.identity(), true));
        send(&link, 0, "echo").await;
        at_a.received(1).await;
        link.close();
        until("both ends know", || at_a.events().len() == 3 && at_b.events().len() == 3).await;
        let story = |id, text: &'static str| {
            [Event::Opened(id), Event::Message(id, text.into()), Event::Closed(id)]
        };
        assert_eq!(at_a.events(), story(link.id(), "echoed"));
        assert_eq!(at_b.events(), story(at_b.links.lock()[0].id(), "echo"));
        assert_eq!(link.try_send(LinkService::Calls, 0, "late".into()), Err(SendError::Closed));
    });
}

#[test]
fn small_messages_pass_a_large_one_unless_they_share_its_flow() {
    on_one_host(async {
        let (a, b) = pair().await;
        let at_b = Recorder::on(&b);
        let link = linked(&a, "b").await;
        let large: Bytes = b"0123456".repeat(MESSAGE_BYTES_MAX / 7).into();
        let medium = Bytes::from(vec![1; 100_000]);
        link.try_send(LinkService::Calls, 1, large.clone()).unwrap();
        link.try_send(LinkService::Calls, 2, medium.clone()).unwrap();
        link.try_send(LinkService::Calls, 3, "small".into()).unwrap();
        send(&link, 1, "behind").await;
        assert!(at_b.received(4).await == ["small".into(), medium, large, "behind".into()]);
    });
}

#[test]
fn a_full_link_makes_its_sender_wait_and_loses_nothing() {
    on_one_host(async {
        let (a, b) = pair().await;
        let at_b = Recorder::on(&b);
        let link = linked(&a, "b").await;
        let numbered = |n: usize| Bytes::from(format!("{n:01020}"));
        let taken = (0..).find(|&n| link.try_send(LinkService::Calls, 0, numbered(n)).is_err());
        assert_eq!(taken, Some(FRAMED_BYTES_SOFT / 1024));
        assert_eq!(link.room().now_or_never(), None);
        for n in taken.unwrap()..5_000 {
            send(&link, 0, numbered(n)).await;
        }
        assert!(at_b.received(5_000).await.into_iter().eq((0..5_000).map(numbered)));
    });
}

#[test]
fn large_messages_neither_take_the_room_of_small_ones_nor_make_their_sender_spin() {
    on_one_host(async {
        let (a, _b) = pair().await;
        let link = linked(&a, "b").await;
        let too_large = Bytes::from(vec![0; MESSAGE_BYTES_MAX + 1]);
        let send = |flow, payload| link.try_send(LinkService::Calls, flow, payload);
        assert_eq!(send(0, too_large.clone()), Err(SendError::TooLarge));
        let sent = [1, 2, 3].map(|flow| send(flow, too_large.slice(1..)));
        assert_eq!(sent, [Ok(()), Ok(()), Err(SendError::Full)]);
        assert_eq!(send(4, "small".into()), Ok(()));
        let mut room = std::pin::pin!(link.room());
        assert_eq!(room.as_mut().now_or_never(), None);
        link.close();
        assert_eq!(room.now_or_never(), Some(()));
    });
}

#[test]
fn replies_pass_the_soft_bound_until_the_hard_one_closes_the_link() {
    on_one_host(async {
        let (a, _b) = pair().await;
        let link = linked(&a, "b").await;
        let reply = Bytes::from(vec![0; 1024 * 1024]);
        let fatal = (1..1000).find(|_| {
            link.answer(LinkService::Calls, 0, reply.clone());
            !link.is_open()
        });
        assert_eq!(fatal, Some(QUEUED_BYTES_HARD / reply.len()));
    });
}

#[test]
fn an_idle_link_stays_open_and_a_silent_one_closes() {
    on_one_host(async {
        let (a, b) = pair().await;
        let link = linked(&a, "b").await;
        for _ in 0..100 {
            sleep(ms(70)).await;
            assert!(link.is_open() && link.silent_for() < ms(300), "{:?}", link.silent_for());
        }
        let took = Puppet::linked(&b, 1).await.hangup().await;
        assert!((SILENCE - ms(50)..SILENCE + ms(50)).contains(&took), "{took:?}");
    });
}

#[test]
fn a_pause_of_this_process_is_not_held_against_its_peers() {
    on_one_host(async {
        let (a, _b) = pair().await;
        let link = linked(&a, "b").await;
        sleep(ms(100)).await;
        tokio::time::advance(SILENCE * 5).await;
        assert!(link.silent_for() >= SILENCE * 5);
        sleep(SILENCE * 2).await;
        assert!(link.is_open());
    });
}

#[test]
fn a_link_comes_back_unasked_and_at_once_when_its_peer_shows_a_sign_of_life() {
    on_one_host(async {
        let (a, mut b) = pair().await;
        let at_a = Recorder::on(&a);
        linked(&a, "b").await;
        for round in 1..10 {
            b.close();
            sleep(ms(3_000 + 61 * round)).await;
            let links = at_a.links.lock().len();
            let generation = Generation(1 + round);
            b = bind(Identity { generation, ..b.identity().clone() }).await;
            let limit = match round % 3 {
                0 => ms(550),
                1 => b.probe(at(1)).await.map(|_| ms(50)).unwrap(),
                _ => {
                    a.set_peers(book(&[b.identity()]));
                    ms(50)
                }
            };
            let took = until("a has dialed again", || at_a.links.lock().len() > links).await;
            assert!(took < limit, "{took:?} in round {round}");
            assert_eq!(linked(&a, "b").await.peer().generation, generation);
        }
    });
}

#[test]
fn a_link_follows_the_address_book() {
    on_one_host(async {
        let (a, b) = pair().await;
        let at_a = Recorder::on(&a);
        let moved = bind(identity("b", at(3))).await;
        a.set_peers(book(&[]));
        assert!(a.link(&name("b"), Lane::Calls).is_none());
        sleep(ms(500)).await;
        for (count, peer) in [(1, &b), (2, &moved)] {
            a.set_peers(book(&[peer.identity()]));
            until("a has dialed", || at_a.links.lock().len() == count).await;
            assert_eq!(linked(&a, "b").await.peer(), peer.identity());
        }
        a.set_peers(book(&[]));
        sleep(ms(2_000)).await;
        assert_eq!(at_a.links.lock().iter().map(Link::is_open).collect::<Vec<_>>(), [false; 2]);
    });
}

#[test]
fn a_service_that_starts_late_costs_a_link_and_then_meets_the_open_ones() {
    on_one_host(async {
        let (a, b) = pair().await;
        let first = linked(&a, "b").await;
        send(&first, 0, "early").await;
        assert!(until("b hangs up", || !first.is_open()).await < ms(50));
        let second = linked(&a, "b").await;
        let at_b = Recorder::on(&b);
        assert!(until("it is told", || at_b.links.lock().len() == 1).await < ms(5));
        send(&second, 0, "again").await;
        assert_eq!(at_b.received(1).await, ["again"]);
    });
}

#[test]
fn the_end_of_its_thread_frees_the_port_and_the_receivers_and_closes_the_links() {
    on_one_host(async {
        let b = bind(identity("b", at(2))).await;
        let thread = tokio::task::LocalSet::new();
        let (_a, recorder, link) = thread
            .run_until(async {
                let a = bind(identity("a", at(1))).await;
                a.set_peers(book(&[b.identity()]));
                let recorder = Recorder::on(&a);
                let link = linked(&a, "b").await;
                (a, recorder, link)
            })
            .await;
        drop(thread);
        assert_eq!(recorder.events(), [Event::Opened(link.id()), Event::Closed(link.id())]);
        assert_eq!((link.is_open(), Arc::strong_count(&recorder)), (false, 1));
        bind(identity("a", at(1))).await;
    });
}
