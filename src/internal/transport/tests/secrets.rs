//! Who gets a link when there are secrets, and what someone in between can do.

use std::net::IpAddr;

use tokio::task::spawn_local;

use super::*;
use crate::transport::accept::to_drop;

/// `a` on port 1, which believes `b` to be on port 3, and `b`, which is on port 2.
async fn pair_with_a_gap() -> (Transport, Transport) {
    let a = bind_with(identity("a", at(1)), Keyring::of("secret", &[])).await;
    a.set_peers(book(&[&identity("b", at(3))]));
    (a, bind_with(identity("b", at(2)), Keyring::of("secret", &[])).await)
}

/// Relays one connection from port 3 to port 2, and changes the dialer's byte at `flip`. Returns
/// what the dialer sends.
async fn relay(flip: Option<usize>) -> Arc<Mutex<Vec<u8>>> {
    let listener = env().listen(at(3)).await.unwrap();
    let tape = Arc::<Mutex<Vec<u8>>>::default();
    let recorded = tape.clone();
    spawn_local(async move {
        let (mut dialer, mut to_dialer) = tokio::io::split(listener.accept().await.unwrap().0);
        let (mut far, mut to_far) = tokio::io::split(env().connect(at(2)).await.unwrap());
        let forward = async {
            while let Ok(byte) = dialer.read_u8().await {
                let is_changed = flip == Some(tape.lock().len());
                tape.lock().push(byte);
                if to_far.write_u8(byte ^ (u8::from(is_changed) * 2)).await.is_err() {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            () = forward => {}
            _ = tokio::io::copy(&mut far, &mut to_dialer) => {}
        }
    });
    recorded
}

#[test]
fn a_dialer_gets_in_if_its_secret_is_accepted_and_else_is_told_why() {
    let cases: [(_, _, &[&str], _); 9] = [
        ("old", "old", &[], None),
        ("old", "new", &["other", "old"], None),
        ("new", "", &["new"], None),
        ("", "", &["new"], None),
        ("", "new", &[""], None),
        ("old", "new", &["other"], Some(DialRefusal::WrongSecret)),
        ("old", "new", &[""], Some(DialRefusal::WrongSecret)),
        ("", "new", &[], Some(DialRefusal::DialerUnsecured)),
        ("new", "", &[], Some(DialRefusal::ListenerUnsecured)),
    ];
    for (dialer, listener, accepted, expected) in cases {
        on_one_host(async move {
            // What the dialer accepts has no bearing on how it dials.
            let a = bind_with(identity("a", at(1)), Keyring::of(dialer, &[listener])).await;
            let b = bind_with(identity("b", at(2)), Keyring::of(listener, accepted)).await;
            match (a.probe(at(2)).await, expected) {
                (Ok(found), None) => assert_eq!(&found.identity, b.identity()),
                (Err(DialError::Refused(cause)), Some(expected)) => assert_eq!(cause, expected),
                other => panic!("{dialer:?} to {listener:?}: {other:?}"),
            }
        });
    }
}

#[test]
fn a_handshake_without_the_secret_is_refused_undecoded() {
    on_one_host(async {
        let (_a, b) = pair_with_a_gap().await;
        let mut puppet = Puppet::connect(&b).await;
        puppet.write(&handshake::encode(VERSIONS, &"no hello, as decoding would find")).await;
        let answer = handshake::read::<HelloReply>(&mut puppet.0).await.unwrap().unwrap();
        assert_eq!(answer.err(), Some(DialRefusal::DialerUnsecured));
    });
}

#[test]
fn a_listener_that_answers_without_the_secret_is_not_believed() {
    on_one_host(async {
        let (a, _b) = pair_with_a_gap().await;
        let listener = env().listen(at(3)).await.unwrap();
        let welcome: HelloReply = Ok(PeerInfo { identity: identity("b", at(3)), cluster: None });
        // No answer stands for the dialer's own message, sent back.
        for answer in [Some(handshake::encode(VERSIONS, &welcome)), None] {
            let (probed, _puppet) = tokio::join!(a.probe(at(3)), async {
                let mut puppet = Puppet(listener.accept().await.unwrap().0);
                let mut first = [0; 62];
                puppet.0.read_exact(&mut first).await.unwrap();
                puppet.write(answer.as_deref().unwrap_or(&first)).await;
                puppet
            });
            assert!(probed.unwrap_err().to_string().contains("did not prove"));
        }
    });
}

#[test]
fn a_replayed_connection_delivers_nothing_and_leaves_the_real_link_open() {
    on_one_host(async {
        let (a, b) = pair_with_a_gap().await;
        let tape = relay(None).await;
        let at_b = Recorder::on(&b);
        let link = linked(&a, "b").await;
        send(&link, 0, "pay once").await;
        at_b.received(1).await;
        let mut puppet = Puppet::connect(&b).await;
        let recording = tape.lock().clone();
        puppet.write(&recording).await;
        assert!(puppet.hangup().await < ms(50));
        send(&link, 0, "still here").await;
        assert_eq!(at_b.received(2).await, ["pay once", "still here"]);
        assert_eq!(at_b.links.lock().len(), 1);
    });
}

#[test]
fn a_changed_byte_anywhere_ends_the_connection_before_anything_is_delivered() {
    // The newest version offered, which only the prologue protects; the key; its tag; the hello;
    // and the message.
    for flip in [10, 20, 55, 80, 400] {
        on_one_host(async move {
            let (a, b) = pair_with_a_gap().await;
            let tape = relay(Some(flip)).await;
            let at_b = Recorder::on(&b);
            let mut sent_on = None;
            until("the byte has passed", || {
                if let (None, Some(link)) = (&sent_on, a.link(&name("b"), Lane::Calls)) {
                    link.try_send(LinkService::Calls, 0, vec![7; 300].into()).unwrap();
                    sent_on = Some(link);
                }
                tape.lock().len() > flip
            })
            .await;
            sleep(ms(200)).await;
            assert_eq!(sent_on.map(|link| link.is_open()), (flip == 400).then_some(false));
            assert_eq!(at_b.messages().len(), 0, "changed at {flip}");
        });
    }
}

#[test]
fn a_flood_of_connections_pushes_out_only_those_of_its_own_machine() {
    let machines = |hosts: [u8; 5]| hosts.into_iter().map(|host| IpAddr::from([127, 0, 0, host]));
    assert_eq!(to_drop(machines([1, 2, 9, 9, 3])), 2);
    assert_eq!(to_drop(machines([5, 4, 3, 2, 1])), 0);
    let of_two_networks = [(1, 1), (1, 1), (2, 1), (2, 2), (2, 3)]
        .map(|(network, host)| IpAddr::from([0x2001, 0xdb8, 0, network, 0, 0, 0, host]));
    assert_eq!(to_drop(of_two_networks.into_iter()), 2);
}
