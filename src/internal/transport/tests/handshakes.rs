//! Who gets a link, and what the others are told.

use super::*;
use crate::transport::{accept::HANDSHAKES_MAX, handshake::Versions};

async fn refusal(from: &Transport, to: &Transport) -> DialRefusal {
    match from.probe(to.identity().address).await {
        Err(DialError::Refused(refusal)) => refusal,
        other => panic!("not refused: {other:?}"),
    }
}

#[test]
fn a_port_in_use_is_named_with_its_cause() {
    on_one_host(async {
        let _first = bind(identity("a", at(1))).await;
        let error =
            Transport::bind(env(), at(1), identity("b", at(1)), SILENCE, Keyring::default())
                .await
                .err();
        assert!(matches!(error, Some(Error::Listen { address, cause })
            if address == at(1) && cause.kind() == io::ErrorKind::AddrInUse));
    });
}

#[test]
fn another_cluster_is_refused_by_name_or_id_and_a_fresh_node_takes_only_one_that_it_trusts() {
    on_one_host(async {
        let (a, b) = pair().await;
        let bank = bind(Identity { cluster_name: "bank".into(), ..identity("x", at(3)) }).await;
        let names = DialRefusal::ClusterName { dialer: "bank".into(), listener: "shop".into() };
        assert_eq!(refusal(&bank, &a).await, names);
        a.set_cluster(ClusterId(1));
        assert_eq!(&b.probe(at(1)).await.unwrap().identity, a.identity());
        assert_eq!(refusal(&a, &b).await, DialRefusal::Unvouched(ClusterId(1)));
        b.trust().set_vouched(Some(ClusterId(1)));
        assert_eq!(&a.probe(at(2)).await.unwrap().identity, b.identity());
        b.set_cluster(ClusterId(2));
        let ids = DialRefusal::ClusterId { dialer: ClusterId(2), listener: ClusterId(1) };
        assert_eq!(refusal(&b, &a).await, ids);
    });
}

#[test]
fn a_link_between_fresh_nodes_lasts_only_if_they_join_one_cluster() {
    for (cluster_of_b, gap, lasts) in [(1, 0, true), (2, 0, false), (2, 100, false)] {
        on_one_host(async move {
            let (a, b) = pair().await;
            let link = linked(&a, "b").await;
            b.trust().set_promised(Some(ClusterId(1)));
            a.set_cluster(ClusterId(1));
            if gap > 0 {
                sleep(ms(gap)).await;
            }
            b.set_cluster(ClusterId(cluster_of_b));
            sleep(ms(1_000)).await;
            assert_eq!(link.is_open(), lasts);
            assert_eq!(a.link(&name("b"), Lane::Calls).is_some(), lasts);
        });
    }
}

#[test]
fn a_fresh_node_keeps_no_link_to_a_peer_that_joins_a_cluster_which_it_does_not_trust() {
    on_one_host(async {
        let (a, b) = pair().await;
        let links = [linked(&a, "b").await, linked(&b, "a").await];
        a.set_cluster(ClusterId(1));
        sleep(ms(1_000)).await;
        assert!(links.iter().all(|link| !link.is_open()));
        assert!(b.link(&name("a"), Lane::Calls).is_none());
        assert!(a.link(&name("b"), Lane::Calls).is_none());
    });
}

#[test]
fn a_name_is_held_by_its_live_node_and_free_once_that_is_not_live() {
    on_one_host(async {
        let (a, b) = pair().await;
        let twin = bind(identity("a", at(3))).await;
        let in_use = DialRefusal::NameInUse { name: name("a"), holder: at(1) };
        assert_eq!(refusal(&twin, &a).await, in_use);
        assert_eq!(refusal(&twin, &b).await, in_use);
        assert_eq!(&a.probe(at(1)).await.unwrap().identity, a.identity());
        let dead = Peer { address: at(1), generation: Generation(1), live: false };
        b.set_peers([(name("a"), dead)].into());
        twin.set_peers(book(&[b.identity()]));
        let link = linked(&twin, "b").await;
        b.set_peers(book(&[a.identity()]));
        assert!(until("the twin is shut out", || !link.is_open()).await < ms(50));
    });
}

#[test]
fn versions_are_agreed_or_both_ranges_are_named() {
    let range = |oldest, newest| Versions { oldest, newest };
    assert_eq!(range(1, 3).agree(range(2, 5)), Some(3));
    on_one_host(async move {
        let a = bind(identity("a", at(1))).await;
        let future = range(7, 9);
        let unreadable = handshake::encode(future, &"a later format");
        let mut puppet = Puppet::connect(&a).await;
        puppet.write(&unreadable).await;
        let answer = handshake::read::<HelloReply>(&mut puppet.0).await.unwrap().unwrap();
        assert_eq!(answer.err(), Some(DialRefusal::Version { dialer: future, listener: VERSIONS }));

        let listener = env().listen(at(2)).await.unwrap();
        let (probed, _puppet) = tokio::join!(a.probe(at(2)), async {
            let mut puppet = Puppet(listener.accept().await.unwrap().0);
            puppet.write(&unreadable).await;
            puppet
        });
        let error = probed.unwrap_err().to_string();
        assert!(error.contains("dialer speaks 2 to 2, the listener 7 to 9"), "{error}");
    });
}

#[test]
fn a_node_of_the_first_release_is_refused_with_the_way_to_upgrade() {
    on_one_host(async {
        let a = bind(identity("a", at(1))).await;
        let first = Versions { oldest: 1, newest: 1 };
        let from = PeerInfo { identity: identity("old", at(2)), cluster: None };
        let mut puppet = Puppet::connect(&a).await;
        puppet.write(&handshake::encode(first, &Hello { from, wants: None })).await;
        let answer = handshake::read::<HelloReply>(&mut puppet.0).await.unwrap().unwrap();
        let refusal = answer.expect_err("it is refused").to_string();
        assert!(refusal.contains("back up, stop all nodes, start the new release"), "{refusal}");
        assert!(refusal.contains("already upgraded") && refusal.contains("nothing is lost"));
    });
}

#[test]
fn a_newer_link_ends_the_older_one_even_if_their_handshakes_cross() {
    on_one_host(async {
        let b = bind(identity("b", at(2))).await;
        let at_b = Recorder::on(&b);
        let mut first = Puppet::linked(&b, 1).await;
        first.say("one").await;
        let mut second = Puppet::connect(&b).await;
        let mut third = Puppet::linked(&b, 3).await;
        // The link may be reset already.
        let _ = first.0.write_all(&framed(&[Frame::Whole(LinkService::Calls, b"stale")])).await;
        assert_eq!(second.greet(&b, 2).await.err(), Some(DialRefusal::Superseded));
        third.say("three").await;
        at_b.received(2).await;
        sleep(ms(100)).await;
        let [old, new] = [0, 1].map(|index| at_b.links.lock()[index].id());
        let expected = [
            Event::Opened(old),
            Event::Message(old, "one".into()),
            Event::Closed(old),
            Event::Opened(new),
            Event::Message(new, "three".into()),
        ];
        assert_eq!(at_b.events(), expected);
    });
}

#[test]
fn a_bad_handshake_is_hung_up_on() {
    on_one_host(async {
        let (a, b) = pair().await;
        let oversized = b"greenrm\0\x01\0\x01\0\xff\xff".to_vec();
        let no_hello = handshake::encode(VERSIONS, &42);
        for bytes in [b"GET / HTTP/1.1\r\n\r\n".to_vec(), oversized, no_hello] {
            let mut puppet = Puppet::connect(&b).await;
            puppet.write(&bytes).await;
            assert!(puppet.hangup().await < ms(50), "{bytes:?}");
        }
        linked(&a, "b").await;
    });
}

#[test]
fn connections_that_say_nothing_are_bounded_and_lock_nobody_out() {
    on_one_host(async {
        let (a, b) = pair().await;
        let mut oldest = Puppet::connect(&b).await;
        let idle = (0..HANDSHAKES_MAX).map(|_| Puppet::connect(&b));
        let mut idle = futures_util::future::join_all(idle).await;
        assert!(oldest.hangup().await < ms(50));
        assert!(until("a is in", || a.link(&name("b"), Lane::Raft).is_some()).await < ms(50));
        let took = idle.last_mut().unwrap().hangup().await;
        assert!((SILENCE - ms(200)..SILENCE + ms(50)).contains(&took), "{took:?}");
    });
}
