//! The record layer, by itself.

use snow::HandshakeState;
use tokio::io::duplex;

use super::*;
use crate::transport::{
    encrypted::{CONTENT_BYTES_MAX, RECORDS_PER_KEY, seal},
    noise::begin,
};

/// Both ends of a finished handshake, the same at every call.
pub(in crate::transport) fn keys() -> (HandshakeState, HandshakeState) {
    let env = env();
    let keyring = Keyring::of("secret", &[]);
    let key = keyring.current().unwrap();
    let mut dialer = begin(&env, key, b"", |it| it.build_initiator());
    let mut listener = begin(&env, key, b"", |it| it.build_responder());
    let mut message = [0; 48];
    dialer.write_message(&[], &mut message).unwrap();
    listener.read_message(&message, &mut []).unwrap();
    listener.write_message(&[], &mut message).unwrap();
    dialer.read_message(&message, &mut []).unwrap();
    (dialer, listener)
}

/// What the dialer puts on the wire for these writes.
pub(in crate::transport) async fn sealed(writes: &[&[u8]]) -> Vec<u8> {
    let (near, mut far) = duplex(1 << 20);
    let mut stream = seal(near, keys().0);
    let mut wire = Vec::new();
    for bytes in writes {
        stream.write_all(bytes).await.unwrap();
    }
    stream.shutdown().await.unwrap();
    far.read_to_end(&mut wire).await.unwrap();
    wire
}

/// What the listener reads from `wire`, and whether that ended well.
pub(in crate::transport) async fn opened(wire: &[u8]) -> (Vec<u8>, bool) {
    let mut stream = seal(io::Cursor::new(wire.to_vec()), keys().1);
    let mut content = Vec::new();
    let is_clean = stream.read_to_end(&mut content).await.is_ok();
    (content, is_clean)
}

#[tokio::test]
async fn bytes_arrive_as_written_however_writes_reads_and_the_socket_cut_them() {
    let sizes = [1, 17, 1000, CONTENT_BYTES_MAX, CONTENT_BYTES_MAX + 16, 5 * CONTENT_BYTES_MAX];
    for (seed, socket) in [(1, 61), (2, 4096), (3, 1 << 20)] {
        let [mut writes, mut reads] = [seed, seed + 9].map(fastrand::Rng::with_seed);
        let mut sent = vec![0; 1 << 20];
        writes.fill(&mut sent);
        let (near, far) = duplex(socket);
        let (dialer, listener) = keys();
        let mut near = seal(near, dialer);
        let mut far = seal(far, listener);
        let write = async {
            let mut rest = &sent[..];
            while !rest.is_empty() {
                let size = writes.choice(sizes).unwrap().min(rest.len());
                rest = &rest[near.write(&rest[..size]).await.unwrap()..];
            }
            near.shutdown().await.unwrap();
        };
        let read = async {
            let mut arrived = Vec::<u8>::new();
            loop {
                let mut room = vec![0; reads.choice(sizes).unwrap()];
                match far.read(&mut room).await.unwrap() {
                    0 => return arrived,
                    size => arrived.extend(&room[..size]),
                }
            }
        };
        assert!(tokio::join!(write, read).1 == sent, "seed {seed}");
    }
}

#[tokio::test]
async fn a_batch_of_frames_is_one_record() {
    let batch = framed(&[Frame::Whole(LinkService::Calls, b"a small message")]).repeat(1000);
    assert_eq!(sealed(&[&batch]).await.len(), 2 + batch.len() + 16);
}

#[tokio::test]
async fn nothing_is_read_from_or_after_a_changed_repeated_dropped_or_swapped_record() {
    let wire = sealed(&[b"one", b"two", b"six"]).await;
    assert_eq!(opened(&wire).await, (b"onetwosix".into(), true));
    let [one, two, six] = [0, 1, 2].map(|at| &wire[at * 21..][..21]);
    for records in [[one, one, two], [one, six, two], [one, six, six]] {
        assert_eq!(opened(&records.concat()).await, (b"one".into(), false));
    }
    for position in 21..42 {
        let mut changed = wire.clone();
        changed[position] ^= 1;
        assert_eq!(opened(&changed).await.0, b"one", "changed at {position}");
    }
}

#[tokio::test]
async fn both_ends_change_keys_at_the_same_record() {
    let count = RECORDS_PER_KEY as usize + 1;
    let (near, mut far) = duplex(1 << 22);
    let (dialer, listener) = keys();
    let mut near = seal(near, dialer);
    let mut wire = Vec::new();
    for _ in 0..count {
        near.write_all(b"x").await.unwrap();
    }
    near.shutdown().await.unwrap();
    far.read_to_end(&mut wire).await.unwrap();
    assert!(opened(&wire).await == (vec![b'x'; count], true));
    let mut first_key = listener.into_stateless_transport_mode().unwrap();
    let last = &wire[wire.len() - 17..];
    assert!(first_key.read_message(RECORDS_PER_KEY, last, &mut [0; 17]).is_err());
    first_key.rekey_incoming();
    assert_eq!(first_key.read_message(RECORDS_PER_KEY, last, &mut [0; 17]).ok(), Some(1));
}
