//! What opens, and what a recording is worth.

use super::*;
use crate::{
    codec::{fixtures::Samples, fuzz::Target},
    ids::{ClusterId, Generation},
    membership::{
        datagram::{Assembler, FRAGMENT_BYTES_MAX, Sender},
        record::NodeRecord,
    },
};

const START: Moment = Moment(0);

fn at(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

fn node(session: u8, current: &str, accepted: &[&str]) -> GossipCipher {
    GossipCipher::new(Keyring::of(current, accepted), [session; 16])
}

fn fragment() -> Vec<u8> {
    Sender::new("shop", None, Generation(1)).wrap(1, b"a rumour").next().unwrap()
}

/// A datagram from port 1 to port 2.
fn write(from: &mut GossipCipher, now: Moment) -> Vec<u8> {
    from.seal(at(2), vec![fragment()], now).remove(0)
}

fn reply(to: &mut GossipCipher, from: u16, datagram: &[u8], now: Moment) -> Vec<Vec<u8>> {
    match to.open(at(from), &mut datagram.to_vec(), now) {
        Ok(Opened::Reply(_, datagrams)) => datagrams,
        other => panic!("{other:?}"),
    }
}

/// Sends one message, with all that it takes. Returns the datagram that got through.
fn deliver(
    from: &mut GossipCipher,
    to: &mut GossipCipher,
    now: Moment,
) -> Result<Vec<u8>, DropReason> {
    let mut datagram = write(from, now);
    for _ in 0..2 {
        match to.open(at(1), &mut datagram.clone(), now)? {
            Opened::Gossip(bytes) => {
                assert_eq!(bytes, fragment());
                return Ok(datagram);
            }
            Opened::Reply(_, cookie) => datagram = reply(from, 2, &cookie[0], now).remove(0),
        }
    }
    panic!("a new ticket was refused")
}

#[test]
fn gossip_is_heard_if_its_secret_is_accepted_and_else_the_cause_is_named() {
    let cases: [(_, _, &[&str], _); 8] = [
        ("old", "old", &[], None),
        ("new", "old", &["other", "new"], None),
        ("new", "", &["new"], None),
        ("", "new", &[""], None),
        ("", "", &[], None),
        ("old", "new", &["other"], Some(DropReason::WrongSecret)),
        ("", "new", &[], Some(DropReason::Unsecured)),
        ("new", "", &[], Some(DropReason::Secured)),
    ];
    for (theirs, ours, accepted, expected) in cases {
        let outcome = deliver(&mut node(1, theirs, &[]), &mut node(2, ours, accepted), START);
        assert_eq!(outcome.err(), expected, "{theirs:?} to {ours:?}");
    }
}

#[test]
fn no_changed_or_shortened_datagram_is_opened_or_answered() {
    let mut a = node(1, "key", &[]);
    let mut b = node(2, "key", &["other"]);
    deliver(&mut a, &mut b, START).unwrap();
    let mut whole = write(&mut a, START);
    for position in 0..whole.len() {
        let mut changed = whole.clone();
        changed[position] ^= 1;
        assert!(b.open(at(1), &mut changed, START).is_err(), "changed at {position}");
        assert!(b.open(at(1), &mut whole[..position].to_vec(), START).is_err());
    }
    assert_eq!(b.open(at(1), &mut whole, START), Ok(Opened::Gossip(&fragment())));
}

#[test]
fn a_datagram_counts_once_even_out_of_order() {
    let mut a = node(1, "key", &[]);
    let mut b = node(2, "key", &[]);
    let mut heard = vec![deliver(&mut a, &mut b, START).unwrap()];
    for _ in 0..5 {
        let burst: Vec<_> = (0..REORDERED_MAX).map(|_| write(&mut a, START)).collect();
        for datagram in burst.into_iter().rev() {
            assert_eq!(
                b.open(at(1), &mut datagram.clone(), START),
                Ok(Opened::Gossip(&fragment()))
            );
            heard.push(datagram);
        }
    }
    let almost_out = START + (COOKIE_TTL - Duration::from_millis(1));
    for mut datagram in heard {
        assert_eq!(b.open(at(1), &mut datagram, almost_out), Err(DropReason::Repeated));
    }
}

#[test]
fn a_replay_that_is_late_or_elsewhere_or_from_a_forged_source_gets_only_a_shorter_answer() {
    let mut a = node(1, "key", &[]);
    let mut b = node(2, "key", &[]);
    deliver(&mut a, &mut b, START).unwrap();
    let held_back = write(&mut a, START);
    let later = START + COOKIE_TTL;
    let answers = [
        reply(&mut b, 9, &held_back, START),
        reply(&mut node(3, "key", &[]), 1, &held_back, START),
        reply(&mut b, 1, &held_back, later),
    ];
    assert!(b.heard.is_empty());
    for answer in answers {
        assert!(answer.len() == 1 && answer[0].len() < held_back.len());
        assert!(reply(&mut node(4, "key", &[]), 2, &answer[0], START).is_empty());
    }
    deliver(&mut a, &mut b, later).unwrap();
}

#[test]
fn a_cookie_is_taken_once_and_only_by_the_session_that_asked() {
    let mut a = node(1, "key", &[]);
    let mut b = node(2, "key", &[]);
    let cookie = reply(&mut b, 1, &write(&mut a, START), START).remove(0);
    let mut restarted = node(3, "key", &[]);
    write(&mut restarted, START);
    assert!(reply(&mut restarted, 2, &cookie, START).is_empty());
    assert_eq!(reply(&mut a, 2, &cookie, START).len(), 1);
    assert!(reply(&mut a, 2, &cookie, START).is_empty());
}

#[test]
fn equal_messages_never_look_alike_within_a_session_or_across_two() {
    let mut first = node(1, "key", &[]);
    let mut second = node(2, "key", &[]);
    let datagrams = [write(&mut first, START), write(&mut first, START), write(&mut second, START)];
    let contents = datagrams.iter().map(|it| &it[HEADER_BYTES..it.len() - TAG_BYTES]);
    assert_eq!(BTreeSet::from_iter(contents).len(), 3);
}

#[test]
fn fuzzed_datagrams_are_never_opened() {
    let mut a = node(1, "key", &[]);
    let mut b = node(2, "key", &["other"]);
    let cookie = reply(&mut node(3, "key", &[]), 1, &write(&mut a, START), START).remove(0);
    let samples = [write(&mut a, START), cookie];
    let authentic = samples.clone();
    let open = move |bytes: &[u8]| {
        let is_opened = b.open(at(1), &mut bytes.to_vec(), START).is_ok();
        assert_eq!(is_opened, authentic.iter().any(|it| it == bytes));
        is_opened
    };
    Target::new("sealed datagrams", samples, open).fuzz(3000);
}

/// What a holder of the secret could send: the kind, the cookie and the part are all fuzzed, and
/// then given a checksum and a tag that fit.
#[test]
fn fuzzed_contents_and_parts_are_survived() {
    let mut a = node(1, "key", &[]);
    let mut b = node(2, "key", &[]);
    let us = Sender::new("shop", None, Generation(1));
    b.seal(at(1), vec![fragment()], START);
    let lead = |kind: u8| {
        let numbers = [digest(at(1)), START.0].map(u64::to_le_bytes);
        [&[kind][..], &numbers[0], &b.session, &numbers[1], &numbers[0]].concat()
    };
    let fragments =
        us.wrap(1, &[7; 9000]).map(|fragment| [&lead(GOSSIP)[..], &fragment[..60]].concat());
    let mut samples: Vec<_> = fragments.collect();
    samples.push([&lead(COOKIE)[..], &b.session, &[0; 8]].concat());
    let mut assembler = Assembler::default();
    let open = move |content: &[u8]| {
        let checksum = xxhash_rust::xxh3::xxh3_64(content.get(PREFIX_BYTES..).unwrap_or_default());
        let counter = a.counter;
        let mut content = [content, &checksum.to_le_bytes()].concat();
        let header = write(&mut a, START)[..HEADER_BYTES].to_vec();
        a.keys[0]
            .seal_in_place_append_tag(nonce(counter), Aad::from(&header), &mut content)
            .unwrap();
        match b.open(at(1), &mut [header, content].concat(), START) {
            Ok(Opened::Gossip(bytes)) => us.open(bytes).map(|it| assembler.add(at(1), &it)).is_ok(),
            other => other.is_ok(),
        }
    };
    Target::new("datagrams' contents", samples, open).fuzz(3000);
}

#[test]
fn gossip_matches_its_fixtures() {
    let mut from = node(1, "secret", &[]);
    let mut to = node(2, "secret", &[]);
    let first = write(&mut from, START);
    let cookie = reply(&mut to, 1, &first, Moment(0x0102_0304)).remove(0);
    let again = reply(&mut from, 2, &cookie, START).remove(0);
    let member = Sender::new("shop", Some(ClusterId(0x0102)), Generation(0x0304));
    Samples::default()
        .bytes("fresh", fragment())
        .bytes("last-part", member.wrap(0x0506, &[7; 2 * FRAGMENT_BYTES_MAX + 3]).last().unwrap())
        .bytes("sealed", first)
        .bytes("ticket", cookie)
        .bytes("ticketed", again)
        .json::<NodeRecord>("node", NodeRecord::to_json)
        .check("wire", "gossip");
}
