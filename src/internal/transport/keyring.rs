//! The keys that come from the cluster's secrets.

use ring::{
    aead::{AES_256_GCM, LessSafeKey},
    hkdf::{HKDF_SHA256, Prk, Salt},
};

use crate::codec::Secret;

/// Keeps these keys apart from whatever else the same text may be used for.
const SALT: &[u8] = b"greenroom cluster secret 1";

/// What a node seals with, and what it accepts. The default has no secret.
#[derive(Clone, Default)]
pub(crate) struct Keyring {
    /// The current one first, if there is one.
    keys: Vec<SecretKey>,
    has_current: bool,
    accept_unsecured: bool,
}

/// One secret. It has no `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub(crate) struct SecretKey(Prk);

impl Keyring {
    pub(crate) fn new(
        current: Option<&Secret>,
        accepted: &[Secret],
        accept_unsecured: bool,
    ) -> Self {
        let key =
            |it: &Secret| SecretKey(Salt::new(HKDF_SHA256, SALT).extract(it.expose().as_bytes()));
        let keys = current.into_iter().chain(accepted).map(key).collect();
        Self { keys, has_current: current.is_some(), accept_unsecured }
    }

    /// What this node dials and gossips with.
    pub(crate) fn current(&self) -> Option<&SecretKey> {
        self.keys.first().filter(|_| self.has_current)
    }

    /// What others may dial and gossip with, the current key first.
    pub(crate) fn accepted(&self) -> &[SecretKey] {
        &self.keys
    }

    pub(crate) fn accepts_unsecured(&self) -> bool {
        self.accept_unsecured || !self.has_current
    }
}

impl SecretKey {
    /// Noise's pre-shared key.
    pub(super) fn for_links(&self) -> [u8; 32] {
        let mut key = [0; 32];
        let filled = self.0.expand(&[b"links"], HKDF_SHA256).and_then(|it| it.fill(&mut key));
        filled.expect("HKDF gives 32 bytes");
        key
    }

    /// The key of one sender's datagrams.
    pub(crate) fn for_gossip(&self, session: &[u8; 16]) -> LessSafeKey {
        let info = [&b"gossip"[..], session];
        LessSafeKey::new(self.0.expand(&info, &AES_256_GCM).expect("HKDF gives 32 bytes").into())
    }
}

#[cfg(test)]
impl Keyring {
    /// An empty text stands for no secret.
    pub(crate) fn of(current: &str, accepted: &[&str]) -> Self {
        let secret = |text: &str| (!text.is_empty()).then(|| Secret::from(text));
        let others: Vec<_> = accepted.iter().copied().filter_map(secret).collect();
        Self::new(secret(current).as_ref(), &others, accepted.contains(&""))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A release that derived other keys could not join its predecessors.
    #[test]
    fn the_key_of_a_secret_never_changes() {
        let key = Keyring::of("correct horse battery staple", &[]).current().unwrap().for_links();
        assert_eq!(key[..8], [207, 17, 98, 179, 102, 250, 21, 200]);
    }
}
