//! The Noise handshake, by which a dialer and a listener prove that they share a secret.
//!
//! Its two messages carry nothing. Who the dialer is, and what it wants, follows under keys that
//! depend on the listener's fresh key, so a replayed first message leads nowhere.

use std::io;

use snow::{
    Builder, HandshakeState,
    params::{CipherChoice, DHChoice, HashChoice},
    resolvers::{CryptoResolver, DefaultResolver, RingResolver},
    types::{Cipher, Dh, Hash, Random},
};
use tokio::io::AsyncWriteExt;

use super::{
    DialError, DialRefusal, Keyring,
    encrypted::seal,
    handshake::{self, RawHandshake, SEALED_MAGIC, Versions, invalid},
    keyring::SecretKey,
};
use crate::env::{SharedEnv, Stream};

const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

/// Of this handshake and of the records. What travels in them has versions of its own.
pub(super) const VERSIONS: Versions = Versions { oldest: 1, newest: 1 };

/// An ephemeral key and a tag.
const MESSAGE_BYTES: usize = 32 + 16;

// A listener that shares no key with the dialer can say why, but cannot prove it. One byte leaves
// the dialer nothing to decode.
const WRONG_SECRET: u8 = 1;
const NO_SECRET: u8 = 2;
const OTHER_VERSION: u8 = 3;

/// Secures a connection that this node opened. It never falls back to plain text.
pub(super) async fn dial(
    env: &SharedEnv,
    key: &SecretKey,
    mut stream: Box<dyn Stream>,
) -> Result<Box<dyn Stream>, DialError> {
    let preamble = handshake::preamble(SEALED_MAGIC, VERSIONS, MESSAGE_BYTES);
    let mut noise = begin(env, key, &preamble, |it| it.build_initiator());
    stream.write_all(&handshake_message(&mut noise)?).await?;
    stream.flush().await?;
    let reply = RawHandshake::read(&mut stream).await?;
    let refusal = match reply.body[..] {
        [WRONG_SECRET] => DialRefusal::WrongSecret,
        [NO_SECRET] => DialRefusal::ListenerUnsecured,
        [OTHER_VERSION] => DialRefusal::Version { dialer: VERSIONS, listener: reply.versions() },
        _ if reply.is_sealed() && noise.read_message(&reply.body, &mut []).is_ok() => {
            return Ok(Box::new(seal(stream, noise)));
        }
        _ => return Err(invalid("the listener did not prove that it has the secret").into()),
    };
    Err(refusal.into())
}

/// What to answer to a dialer's `first` message, and the keys for all that follows.
pub(super) fn answer(
    env: &SharedEnv,
    keyring: &Keyring,
    first: &RawHandshake,
) -> io::Result<(Vec<u8>, Result<HandshakeState, DialRefusal>)> {
    let refuse = |code, refusal| {
        Ok(([&handshake::preamble(SEALED_MAGIC, VERSIONS, 1)[..], &[code]].concat(), Err(refusal)))
    };
    let dialer = first.versions();
    if VERSIONS.agree(dialer).is_none() {
        return refuse(OTHER_VERSION, DialRefusal::Version { dialer, listener: VERSIONS });
    }
    if keyring.accepted().is_empty() {
        return refuse(NO_SECRET, DialRefusal::ListenerUnsecured);
    }
    // A wrong key costs a few hashes: the curve is used only after the tag has been checked.
    for key in keyring.accepted().iter().filter(|_| first.body.len() == MESSAGE_BYTES) {
        let mut noise = begin(env, key, &first.preamble, |it| it.build_responder());
        if noise.read_message(&first.body, &mut []).is_ok() {
            return Ok((handshake_message(&mut noise)?, Ok(noise)));
        }
    }
    refuse(WRONG_SECRET, DialRefusal::WrongSecret)
}

/// The dialer's preamble is the prologue, so nobody can change the versions that it offers.
pub(super) fn begin(
    env: &SharedEnv,
    key: &SecretKey,
    prologue: &[u8],
    build: impl FnOnce(Builder<'_>) -> Result<HandshakeState, snow::Error>,
) -> HandshakeState {
    let key = key.for_links();
    let primitives = Box::new(Primitives(env.clone()));
    let built = PATTERN.parse().and_then(|pattern| {
        build(Builder::with_resolver(pattern, primitives).psk(0, &key)?.prologue(prologue)?)
    });
    built.expect("snow is built with this pattern's primitives")
}

/// This end's message, with its preamble. It fails only if the system has no randomness.
fn handshake_message(noise: &mut HandshakeState) -> io::Result<Vec<u8>> {
    let mut message = [0; MESSAGE_BYTES];
    noise.write_message(&[], &mut message).map_err(io::Error::other)?;
    Ok([&handshake::preamble(SEALED_MAGIC, VERSIONS, MESSAGE_BYTES)[..], &message].concat())
}

/// snow's usual choice, but with the randomness of [`SharedEnv`], so that simulations replay.
struct Primitives(SharedEnv);

impl CryptoResolver for Primitives {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Self(self.0.clone())))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        DefaultResolver.resolve_dh(choice)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        RingResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        RingResolver.resolve_cipher(choice)
    }
}

impl Random for Primitives {
    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), snow::Error> {
        self.0.fill_key(bytes).map_err(|_| snow::Error::Rng)
    }
}
