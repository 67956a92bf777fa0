//! The bytes of links, against `tests/fixtures/wire-*`.

use tokio::io::duplex;

use super::{calls::greet_on, *};
use crate::{
    codec::fixtures::Samples,
    env::Env,
    sim::Alteration,
    transport::{
        handshake::{RawHandshake, SEALED_MAGIC, Versions},
        request::RUNNING_MAX,
    },
};

#[test]
fn handshakes_and_frames_match_their_fixtures() {
    let mut samples = Samples::default();
    samples.bytes("preamble", handshake::encode(Versions { oldest: 1, newest: 2 }, &()));
    samples.cbor::<Hello>("hello").cbor::<HelloReply>("answer");
    for (name, frame) in [
        ("ping", Frame::Ping),
        ("whole/requests", Frame::Whole(LinkService::Requests, b"body")),
        ("whole/raft", Frame::Whole(LinkService::Raft, b"body")),
        ("whole/calls", Frame::Whole(LinkService::Calls, b"body")),
        ("whole/topics", Frame::Whole(LinkService::Topics, b"body")),
        ("begin", Frame::Begin { slot: 5, service: LinkService::Calls, length: 0x01_0203 }),
        ("chunk", Frame::Chunk { slot: 5, bytes: b"body" }),
        ("cluster", Frame::Cluster(ClusterId(0x0102_0304_0506_0708))),
    ] {
        samples.bytes(name, framed(&[frame]));
    }
    samples.check("wire", "links");
}

impl Puppet {
    /// Sends a request as `docs/wire.md` has it, with no help from the code under test.
    async fn request(&mut self, name: &str, body: &[u8]) {
        let id = [1, 2, 3, 4, 5, 6, 7, 8];
        let message = [&[0][..], &id, &[name.len() as u8], name.as_bytes(), body].concat();
        self.write(&framed(&[Frame::Whole(LinkService::Requests, &message)])).await;
    }

    async fn next_message(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        loop {
            bytes.push(self.0.read_u8().await.unwrap());
            match Frame::read(&bytes).unwrap() {
                Some((Frame::Whole(_, message), _)) => return message.into(),
                Some(_) => bytes.clear(),
                None => {}
            }
        }
    }
}

#[test]
fn the_answers_to_requests_match_their_fixtures() {
    on_one_host(async {
        let node = bind(identity("a", at(1))).await;
        let mut samples = Samples::default();
        let mut puppet = Puppet::linked(&node, 1).await;
        puppet.request("greet", &[1, 0]).await;
        samples.bytes("unhandled", puppet.next_message().await);
        node.handle(|_, _: calls::Greet| async { panic!("a handler's bug") });
        puppet.request("greet", &[1, 0]).await;
        samples.bytes("failed", puppet.next_message().await);
        greet_on(&node);
        puppet.request("greet", &[1, 0]).await;
        samples.bytes("reply", puppet.next_message().await);
        node.handle(|_, _: calls::Greet| std::future::pending());
        for _ in 0..=RUNNING_MAX {
            puppet.request("greet", &[1, 0]).await;
            sleep(ms(1)).await;
        }
        samples.bytes("busy", puppet.next_message().await);
        samples.check("wire", "answers");
    });
}

/// Every key that it draws consists of this byte.
struct FixedKeys(u8);

impl Alteration for FixedKeys {
    fn fill_key(&self, _: &dyn Env, key: &mut [u8]) -> io::Result<()> {
        key.fill(self.0);
        Ok(())
    }
}

#[tokio::test]
async fn sealed_links_match_their_fixtures() {
    let [dialer, listener] = [1, 2].map(|byte| FixedKeys(byte).over(SimEnv::new(0)));
    let keyring = Keyring::of("secret", &[]);
    let (near, far) = duplex(1024);
    let dial = async {
        let sealed = noise::dial(&dialer, keyring.current().unwrap(), Box::new(near)).await;
        let mut sealed = sealed.unwrap();
        for record in ["first", "second"] {
            sealed.write_all(record.as_bytes()).await.unwrap();
        }
        sealed.shutdown().await.unwrap();
    };
    let listen = async {
        let mut far = Box::new(far) as Box<dyn Stream>;
        let mut records = Vec::new();
        let first = RawHandshake::read(&mut far).await.unwrap();
        let answer = |keyring: &Keyring, to: &RawHandshake| noise::answer(&listener, keyring, to);
        let second = answer(&keyring, &first).unwrap().0;
        far.write_all(&second).await.unwrap();
        far.read_to_end(&mut records).await.unwrap();

        let preamble = handshake::preamble(SEALED_MAGIC, Versions { oldest: 9, newest: 9 }, 0);
        let later = RawHandshake { preamble, body: Vec::new() };
        Samples::default()
            .bytes("first", [&first.preamble[..], &first.body].concat())
            .bytes("second", second)
            .bytes("records", records)
            .bytes("wrong-secret", answer(&Keyring::of("other", &[]), &first).unwrap().0)
            .bytes("no-secret", answer(&Keyring::default(), &first).unwrap().0)
            .bytes("other-version", answer(&keyring, &later).unwrap().0)
            .check("wire", "sealed-links");
    };
    tokio::join!(dial, listen);
}
