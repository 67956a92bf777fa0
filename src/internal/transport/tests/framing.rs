//! Frames, well formed and not.

use super::*;
use crate::transport::{
    frame::{CHUNK_BYTES_MAX, SLOTS},
    receive_buffer::{Incoming, ReceiveBuffer},
    send_queue::SendQueue,
};

/// Feeds `bytes` to `received` in reads of random size.
fn feed(
    received: &mut ReceiveBuffer,
    mut bytes: &[u8],
    random: &mut fastrand::Rng,
) -> Result<Vec<Incoming>, codec::Error> {
    let mut arrivals = Vec::new();
    while !bytes.is_empty() {
        let space = received.space();
        let most = if random.bool() { 5 } else { space.len() };
        let (read, rest) = bytes.split_at(random.usize(1..=most).min(bytes.len()));
        space[..read.len()].copy_from_slice(read);
        received.filled(read.len());
        bytes = rest;
        while let Some(incoming) = received.next()? {
            arrivals.push(incoming);
        }
    }
    Ok(arrivals)
}

#[test]
fn every_flow_arrives_whole_and_in_order_however_writes_and_reads_fall() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut queue = SendQueue::default();
        let mut received = ReceiveBuffer::new();
        let mut sent = Vec::new();
        let mut arrived = Vec::new();
        while sent.len() < 300 || queue.queued_bytes() > 0 {
            if sent.len() < 300 && random.u8(..10) > 0 {
                let flow = random.u8(..2 * SLOTS as u8);
                let sizes = [2, 100, CHUNK_BYTES_MAX, CHUNK_BYTES_MAX + 1, 3 * CHUNK_BYTES_MAX];
                let mut payload = vec![sent.len() as u8; random.choice(sizes).unwrap()];
                payload[0] = flow;
                sent.push(Bytes::from(payload));
                queue.push(LinkService::Calls, flow.into(), sent.last().unwrap());
            } else {
                let mut batch = Vec::new();
                queue.take(&mut batch);
                for incoming in feed(&mut received, &batch, &mut random).unwrap() {
                    let Incoming::Message(LinkService::Calls, payload) = incoming else { panic!() };
                    arrived.push(payload);
                }
            }
        }
        sent.sort_by_key(|payload| payload[0]);
        arrived.sort_by_key(|payload| payload[0]);
        assert!(sent == arrived, "seed {seed}");
    }
}

#[test]
fn a_sender_keeps_within_what_its_peer_will_reassemble() {
    let mut queue = SendQueue::default();
    let mut received = ReceiveBuffer::new();
    let largest = Bytes::from(vec![0; MESSAGE_BYTES_MAX]);
    (0..4).for_each(|flow| queue.push(LinkService::Calls, flow, &largest));
    let mut arrived = 0;
    let mut random = fastrand::Rng::with_seed(1);
    while queue.queued_bytes() > 0 {
        let mut batch = Vec::new();
        queue.take(&mut batch);
        arrived += feed(&mut received, &batch, &mut random).unwrap().len();
    }
    assert_eq!(arrived, 4);
}

#[test]
fn a_bad_frame_closes_its_connection_at_once_and_no_other() {
    let largest = MESSAGE_BYTES_MAX as u32;
    let begin = |slot, length| Frame::Begin { slot, service: LinkService::Calls, length };
    let cases = [
        ("unknown kind", vec![200, 0, 0, 0]),
        ("oversized frame", vec![1, 2, 0xff, 0xff]),
        ("unknown service", vec![1, 200, 0, 0]),
        ("ping with a body", vec![0, 0, 1, 0, 0]),
        ("short cluster id", vec![4, 0, 1, 0, 0]),
        ("oversized message", framed(&[begin(0, largest + 1)])),
        ("too much to reassemble", framed(&[0, 1, 2, 3].map(|slot| begin(slot, largest)))),
        ("no such slot", framed(&[begin(SLOTS as u8, 9)])),
        ("slot in use", framed(&[begin(0, 9), begin(0, 9)])),
        ("stray chunk", framed(&[Frame::Chunk { slot: 0, bytes: b"x" }])),
        ("overlong message", framed(&[begin(0, 1), Frame::Chunk { slot: 0, bytes: b"xx" }])),
        ("short request", framed(&[Frame::Whole(LinkService::Requests, b"\0")])),
        ("rejected by its receiver", framed(&[Frame::Whole(LinkService::Calls, b"bad")])),
    ];
    on_one_host(async {
        let (a, b) = pair().await;
        let at_b = Recorder::on(&b);
        let bystander = linked(&a, "b").await;
        for (dial, (case, mut bytes)) in (1..).zip(cases) {
            let mut puppet = Puppet::linked(&b, dial).await;
            bytes.extend(framed(&[Frame::Whole(LinkService::Calls, b"after")]));
            puppet.write(&bytes).await;
            assert!(puppet.hangup().await < ms(50), "{case}");
        }
        send(&bystander, 0, "unharmed").await;
        assert_eq!(at_b.received(1).await, ["unharmed"]);
    });
}
