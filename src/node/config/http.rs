//! The settings of the HTTP API.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

use super::{
    check::{MIB, invalid, within},
    load::Invalid,
};
use crate::codec::Secret;

/// The `[http]` section.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct HttpConfig {
    /// Port 0 picks a free one.
    pub listen: SocketAddr,
    /// The largest request body: 1 MiB.
    #[serde(with = "crate::codec::units::size")]
    pub body_limit: u64,
    /// What clients must send as `Authorization: Bearer`.
    pub token: Option<Secret>,
    /// A file that holds the token.
    pub token_file: Option<PathBuf>,
    /// Lets `listen` be beyond loopback without a token.
    pub allow_insecure: bool,
}

impl Default for HttpConfig {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 8101).into(),
            body_limit: 1024 * 1024,
            token: None,
            token_file: None,
            allow_insecure: false,
        }
    }
}

impl HttpConfig {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        within("http.body_limit", self.body_limit, 1024..=8 * MIB)?;

        let has_token = self.token.is_some() || self.token_file.is_some();
        if !self.listen.ip().is_loopback() && !has_token && !self.allow_insecure {
            let problem = format!("{} is beyond loopback, and there is no token", self.listen);
            let suggestion = "set http.token or http.token_file; on a network that you trust, set http.allow_insecure = true";
            return invalid("http.listen", problem, suggestion);
        }
        Ok(())
    }
}
