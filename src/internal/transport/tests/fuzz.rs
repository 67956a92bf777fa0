//! Spoilt bytes at each stage of a link.

use futures_util::FutureExt;

use super::{records, *};
use crate::{
    codec::{frame as bincode, fuzz::Target},
    transport::{handshake::RawHandshake, noise, receive_buffer::ReceiveBuffer},
};

fn state(keyring: Keyring) -> Arc<TransportState> {
    let state = TransportState::new(env(), identity("b", at(2)), keyring, at(2), SILENCE).0;
    state.trust.set_vouched(peer_info().cluster);
    state
}

fn peer_info() -> PeerInfo {
    PeerInfo { identity: identity("a", at(1)), cluster: Some(ClusterId(5)) }
}

fn envelope(bytes: &[u8]) -> Option<RawHandshake> {
    let mut stream: Box<dyn Stream> = Box::new(io::Cursor::new(bytes.to_vec()));
    RawHandshake::read(&mut stream).now_or_never().unwrap().ok()
}

#[test]
fn hellos_and_answers() {
    let wanted = LinkRequest { name: name("b"), lane: Lane::Raft, dial: 3 };
    let hellos = [None, Some(wanted)].map(|wants| Hello { from: peer_info(), wants });
    let admit = |bytes: &[u8]| match envelope(bytes).map(|it| it.decode()) {
        Some(Ok(Ok(hello))) => state(Keyring::default()).admit(hello).is_ok(),
        _ => false,
    };
    Target::new("hellos", hellos.map(|it| handshake::encode(VERSIONS, &it)), admit).fuzz(2000);

    let answers = [Ok(peer_info()), Err(DialRefusal::NameInUse { name: name("a"), holder: at(1) })];
    let read = |bytes: &[u8]| envelope(bytes).is_some_and(|it| it.decode::<HelloReply>().is_ok());
    Target::new("answers", answers.map(|it| handshake::encode(VERSIONS, &it)), read).fuzz(2000);
}

#[test]
fn key_exchanges() {
    let env = env();
    let keyring = Keyring::of("secret", &["another"]);
    let preamble = handshake::preamble(handshake::SEALED_MAGIC, noise::VERSIONS, 48);
    let key = keyring.current().unwrap();
    let mut message = [0; 48];
    let mut dialer = noise::begin(&env, key, &preamble, |it| it.build_initiator());
    dialer.write_message(&[], &mut message).unwrap();
    let first = [&preamble[..], &message].concat();
    let samples = [first.clone()];
    let answer = move |bytes: &[u8]| {
        let answer = envelope(bytes).map(|it| noise::answer(&env, &keyring, &it).unwrap());
        let is_accepted = matches!(answer, Some((_, Ok(_))));
        assert_eq!(is_accepted, bytes.starts_with(&first));
        is_accepted
    };
    Target::new("key exchanges", samples, answer).fuzz(500);
}

#[test]
fn sealed_records() {
    let writes: [&[u8]; 3] = [b"one", &[2; 300], b"three"];
    let wire = records::sealed(&writes).now_or_never().unwrap();
    let open = move |bytes: &[u8]| {
        let (content, is_clean) = records::opened(bytes).now_or_never().unwrap();
        assert!((0..=3).any(|whole| writes[..whole].concat() == content));
        is_clean
    };
    Target::new("records", [wire], open).fuzz(500);
}

#[test]
fn frames() {
    let sample = framed(&[
        Frame::Cluster(ClusterId(5)),
        Frame::Begin { slot: 1, service: LinkService::Raft, length: 6 },
        Frame::Chunk { slot: 1, bytes: b"abc" },
        Frame::Whole(LinkService::Calls, b"whole"),
        Frame::Ping,
        Frame::Chunk { slot: 1, bytes: b"def" },
    ]);
    let read = |bytes: &[u8]| {
        let mut received = ReceiveBuffer::new();
        bytes.chunks(7).all(|read| {
            received.space()[..read.len()].copy_from_slice(read);
            received.filled(read.len());
            std::iter::from_fn(|| received.next().transpose()).all(|incoming| incoming.is_ok())
        })
    };
    Target::new("frames", [sample], read).reserving(MESSAGE_BYTES_MAX).fuzz(3000);
}

#[test]
fn requests_and_replies() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Ask(String, Vec<u64>);

    impl PeerRequest for Ask {
        const NAME: &'static str = "ask";
        const LANE: Lane = Lane::Calls;
        type Reply = ();
    }

    let body = bincode::encode(&Ask("text".into(), vec![1, 1 << 40]));
    let request = [&[0; 9][..], b"\x03ask", &body].concat();
    let take = |bytes: &[u8]| {
        let tasks = tokio::task::LocalSet::new();
        let transport = Transport { state: state(<_>::default()) };
        let _within = tasks.enter();
        transport.handle(|_, _: Ask| async {});
        let link = transport.state.dialed(peer_info(), Lane::Calls);
        transport.state.requests.message(&link, Bytes::copy_from_slice(bytes)).is_ok()
    };
    Target::new("requests", [request, vec![1; 12], vec![4; 20]], take).fuzz(2000);
}
