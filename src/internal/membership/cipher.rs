//! Encrypts gossip under the cluster's secret, and lets no datagram count twice or late.
//!
//! Each start of a node draws a *session*. The secret and the session give a key that nobody else
//! seals with, and a counter gives the nonces, so nothing has to be stored.
//!
//! A recording of a dead node would look alive to anyone who has not heard it before, and clocks
//! cannot be trusted to tell. So a datagram counts only with a recent *cookie* of its receiver, for
//! the address that it came from. Without one it is answered with a cookie and no more, and its
//! sender repeats it. While a cookie lasts, the receiver remembers the counters that it has seen.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use bytes::{Buf, BufMut};
use ring::aead::{Aad, LessSafeKey, Nonce};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::datagram::{DropReason, FRAGMENTS_MAX, OVERHEAD_BYTES};
use crate::{collections::VecMap, env::Moment, transport::Keyring};

const MAGIC: [u8; 4] = *b"grgx";
const VERSION: u8 = 1;

/// Magic, version, session and counter.
const HEADER_BYTES: usize = 4 + 1 + 16 + 8;
/// Kind, destination and cookie.
const PREFIX_BYTES: usize = 1 + 8 + 32;
const TAG_BYTES: usize = 16;
const _: () = assert!(OVERHEAD_BYTES == HEADER_BYTES + PREFIX_BYTES + TAG_BYTES);

const GOSSIP: u8 = 0;
/// Its rest is the session and the counter of the datagram that it answers.
const COOKIE: u8 = 1;
const ANSWERED_BYTES: usize = 16 + 8;

/// The longest that a datagram can be held back. Renewing costs one round trip in this time.
const COOKIE_TTL: Duration = Duration::from_secs(10);

/// A datagram that was overtaken by more than these of its sender is taken for a replay. The
/// largest messages of one exchange may mix.
const REORDERED_MAX: usize = 3 * FRAGMENTS_MAX;

/// Of sessions heard, and of addresses written to, in a cookie's life. Far above any cluster that
/// we expect, and only holders of a secret can add to them.
const PEERS_MAX: usize = 4096;

pub(super) type Session = [u8; 16];

pub(super) struct GossipCipher {
    keyring: Keyring,
    session: Session,
    /// This session's key under each accepted secret.
    keys: Vec<LessSafeKey>,
    /// The next nonce.
    counter: u64,
    /// By [`digest`] of the address.
    destinations: VecMap<u64, Destination>,
    heard: VecMap<Session, ReplayWindow>,
    swept: Moment,
}

/// What to do with a datagram that arrived.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Opened<'a> {
    Gossip(&'a [u8]),
    /// Send these, if there are any.
    Reply(SocketAddr, Vec<Vec<u8>>),
}

/// Proves that its holder has lately received a datagram at its address, as in DTLS.
#[derive(Clone, Copy, Default)]
struct Cookie {
    issuer: Session,
    issued: Moment,
    /// The [`digest`] of the address that it was sent to.
    holder: u64,
}

struct Destination {
    address: SocketAddr,
    cookie: Cookie,
    /// The first counter that went with this cookie. Answers to earlier ones are out of date.
    since: u64,
    /// The latest message, to be repeated if its cookie is refused.
    fragments: Vec<Vec<u8>>,
    written: Moment,
}

/// The counters that have been seen of one session.
#[derive(Default)]
struct ReplayWindow {
    /// No lower counter is taken.
    floor: u64,
    counters: BTreeSet<u64>,
    latest: Moment,
}

impl GossipCipher {
    /// `session` must be fresh from [`crate::env::Env::fill_key`].
    pub(super) fn new(keyring: Keyring, session: Session) -> Self {
        let keys = keyring.accepted().iter().map(|key| key.for_gossip(&session)).collect();
        Self {
            keyring,
            session,
            keys,
            counter: 0,
            destinations: VecMap::new(),
            heard: VecMap::new(),
            swept: Moment::default(),
        }
    }

    /// The datagrams for the fragments of one message. Without a current secret, these unchanged.
    pub(super) fn seal(
        &mut self,
        to: SocketAddr,
        fragments: Vec<Vec<u8>>,
        now: Moment,
    ) -> Vec<Vec<u8>> {
        if self.keyring.current().is_none() {
            return fragments;
        }
        self.sweep(now);
        let destination_id = digest(to);
        let known =
            self.destinations.remove(&destination_id).map(|known| (known.cookie, known.since));
        let (cookie, since) = known.unwrap_or((Cookie::default(), self.counter));
        let sealed = fragments
            .iter()
            .map(|fragment| self.wrap(0, GOSSIP, destination_id, cookie, fragment))
            .collect();
        if self.destinations.len() < PEERS_MAX {
            let destination = Destination { address: to, cookie, since, fragments, written: now };
            self.destinations.insert(destination_id, destination);
        }
        sealed
    }

    /// Opens `datagram` in place.
    pub(super) fn open<'a>(
        &mut self,
        from: SocketAddr,
        datagram: &'a mut [u8],
        now: Moment,
    ) -> Result<Opened<'a>, DropReason> {
        match datagram.strip_prefix(&MAGIC) {
            None if self.keyring.accepts_unsecured() => return Ok(Opened::Gossip(datagram)),
            None if super::datagram::is_gossip(datagram) => return Err(DropReason::Unsecured),
            Some(&[version, ..]) if version != VERSION => return Err(DropReason::Version(version)),
            Some(_) if datagram.len() >= OVERHEAD_BYTES + ANSWERED_BYTES => {}
            _ => return Err(DropReason::Garbage),
        }
        let (header, sealed) = datagram.split_at_mut(HEADER_BYTES);
        let mut fields = &header[MAGIC.len() + 1..];
        let session = get_session(&mut fields);
        let counter = fields.get_u64_le();
        let key = self.authenticate(header, &session, counter, sealed)?;

        self.sweep(now);
        let sealed: &'a [u8] = sealed;
        let mut rest = &sealed[..sealed.len() - TAG_BYTES];
        let kind = rest.get_u8();
        let destination_id = rest.get_u64_le();
        let cookie = Cookie {
            issuer: get_session(&mut rest),
            issued: Moment(rest.get_u64_le()),
            holder: rest.get_u64_le(),
        };
        let is_valid = (cookie.issuer, cookie.holder) == (self.session, digest(from))
            && now.since(cookie.issued) < COOKIE_TTL;
        match kind {
            GOSSIP if is_valid => self.note(session, counter, now).map(|()| Opened::Gossip(rest)),
            // No longer than what it answers, so forging the source gains nothing.
            GOSSIP => {
                let cookie = Cookie { issuer: self.session, issued: now, holder: digest(from) };
                let answered = [&session[..], &counter.to_le_bytes()].concat();
                Ok(Opened::Reply(
                    from,
                    vec![self.wrap(key, COOKIE, destination_id, cookie, &answered)],
                ))
            }
            COOKIE => {
                let session = get_session(&mut rest);
                let counter = rest.get_u64_le();
                let awaits = |it: &&mut Destination| session == self.session && counter >= it.since;
                let Some(known) = self.destinations.get_mut(&destination_id).filter(awaits) else {
                    return Ok(Opened::Reply(from, Vec::new()));
                };
                known.cookie = cookie;
                known.since = self.counter;
                let to = known.address;
                let fragments = std::mem::take(&mut known.fragments);
                Ok(Opened::Reply(to, self.seal(to, fragments, now)))
            }
            _ => Err(DropReason::Garbage),
        }
    }

    /// Decrypts `sealed`, and says which key did it.
    fn authenticate(
        &self,
        header: &[u8],
        session: &Session,
        counter: u64,
        sealed: &mut [u8],
    ) -> Result<usize, DropReason> {
        let keys = self.keyring.accepted();
        // A failed attempt wipes the bytes.
        let original = (keys.len() > 1).then(|| sealed.to_vec());
        for (index, key) in keys.iter().enumerate() {
            let key = key.for_gossip(session);
            if key.open_in_place(nonce(counter), Aad::from(header), sealed).is_ok() {
                return Ok(index);
            }
            if let Some(original) = &original {
                sealed.copy_from_slice(original);
            }
        }
        Err(if keys.is_empty() { DropReason::Secured } else { DropReason::WrongSecret })
    }

    fn wrap(
        &mut self,
        key: usize,
        kind: u8,
        destination_id: u64,
        cookie: Cookie,
        rest: &[u8],
    ) -> Vec<u8> {
        let mut datagram = Vec::with_capacity(OVERHEAD_BYTES + rest.len());
        datagram.put_slice(&MAGIC);
        datagram.put_u8(VERSION);
        datagram.put_slice(&self.session);
        datagram.put_u64_le(self.counter);
        datagram.put_u8(kind);
        datagram.put_u64_le(destination_id);
        datagram.put_slice(&cookie.issuer);
        datagram.put_u64_le(cookie.issued.0);
        datagram.put_u64_le(cookie.holder);
        datagram.put_slice(rest);
        let (header, content) = datagram.split_at_mut(HEADER_BYTES);
        let tag = self.keys[key]
            .seal_in_place_separate_tag(nonce(self.counter), Aad::from(header), content)
            .expect("a datagram is far below AES-GCM's limit");
        self.counter += 1;
        datagram.put_slice(tag.as_ref());
        datagram
    }

    fn note(&mut self, session: Session, counter: u64, now: Moment) -> Result<(), DropReason> {
        if self.heard.len() >= PEERS_MAX && !self.heard.contains_key(&session) {
            return Err(DropReason::Crowded);
        }
        let heard = self.heard.entry(session).or_default();
        if counter < heard.floor || !heard.counters.insert(counter) {
            return Err(DropReason::Repeated);
        }
        heard.latest = now;
        if heard.counters.len() > REORDERED_MAX
            && let Some(lowest) = heard.counters.pop_first()
        {
            heard.floor = lowest + 1;
        }
        Ok(())
    }

    /// A session can be forgotten once every cookie that it was heard with has run out.
    fn sweep(&mut self, now: Moment) {
        if now.since(self.swept) >= COOKIE_TTL / 10 {
            self.swept = now;
            self.heard.retain(|_, heard| now.since(heard.latest) < COOKIE_TTL);
            self.destinations.retain(|_, known| now.since(known.written) < COOKIE_TTL);
        }
    }
}

fn get_session(bytes: &mut &[u8]) -> Session {
    bytes.get_u128().to_be_bytes()
}

fn nonce(counter: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}

/// Stands for an address in fewer bytes. Only the node that made it compares it.
fn digest(address: SocketAddr) -> u64 {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    xxh3_64_with_seed(&ip.octets(), address.port().into())
}

#[cfg(test)]
mod tests;
