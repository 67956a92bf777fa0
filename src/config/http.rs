//! The settings of the HTTP API.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

use super::{
    check::{MIB, invalid, within},
    error::Invalid,
    node::host_and_port,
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
    /// The names, beyond loopback's, under which a node without a token answers. `"*"` is any.
    pub allowed_hosts: Vec<String>,
    /// A PEM file with the node's certificate and then its chain. It turns on TLS.
    pub tls_certificate_file: Option<PathBuf>,
    /// A PEM file with that certificate's private key.
    pub tls_key_file: Option<PathBuf>,
    /// The open connections: 4,096.
    pub connections_max: usize,
    /// The requests that are under way at once, to one pool or to one service of one node: 1,024.
    pub requests_max: usize,
    /// The memory of all large bodies, of requests and of answers: 64 MiB.
    #[serde(with = "crate::codec::units::size")]
    pub body_memory_limit: u64,
    /// The requests a second, from all clients together. 0, the default, is no limit.
    pub rate_limit: u32,
}

impl Default for HttpConfig {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 8101).into(),
            body_limit: 1024 * 1024,
            token: None,
            token_file: None,
            allow_insecure: false,
            allowed_hosts: Vec::new(),
            tls_certificate_file: None,
            tls_key_file: None,
            connections_max: 4096,
            requests_max: 1024,
            body_memory_limit: 64 * MIB,
            rate_limit: 0,
        }
    }
}

impl HttpConfig {
    /// The token in force.
    pub(crate) fn read_token(&self) -> Result<Option<Secret>, String> {
        match Secret::choose(self.token.as_ref(), self.token_file.as_deref()) {
            Ok(Some(token)) if !token.expose().is_ascii() => {
                Err("it is not all ASCII, which a header has to be".into())
            }
            chosen => chosen.map_err(|error| error.to_string()),
        }
    }

    pub(super) fn check(&self) -> Result<(), Invalid> {
        within("http.body_limit", self.body_limit, 1024..=8 * MIB)?;
        within("http.body_memory_limit", self.body_memory_limit, self.body_limit..=MIB * MIB)?;
        within("http.connections_max", self.connections_max, 1..=1_000_000)?;
        within("http.requests_max", self.requests_max, 1..=1_000_000)?;
        within("http.rate_limit", self.rate_limit, 0..=10_000_000)?;

        if let Some(host) = self.allowed_hosts.iter().find(|host| !is_host(host)) {
            let suggestion = r#"write it without scheme or port, such as "shop.example.com""#;
            return invalid("http.allowed_hosts", format!("{host:?} is no host"), suggestion);
        }
        if self.tls_certificate_file.is_some() != self.tls_key_file.is_some() {
            let key = match self.tls_key_file {
                Some(_) => "http.tls_key_file",
                None => "http.tls_certificate_file",
            };
            let suggestion = "set both http.tls_certificate_file and http.tls_key_file";
            return invalid(key, "TLS needs a certificate and its key", suggestion);
        }
        match self.read_token() {
            Err(problem) => {
                let key = if self.token_file.is_some() { "http.token_file" } else { "http.token" };
                let suggestion =
                    "give one token, in place or in a file; `openssl rand -hex 32` makes one";
                invalid(key, problem, suggestion)
            }
            Ok(None) if !self.listen.ip().is_loopback() && !self.allow_insecure => {
                let problem = format!("{} is beyond loopback, and there is no token", self.listen);
                let suggestion = "set http.token or http.token_file; on a network that you trust, \
                                  set http.allow_insecure = true";
                invalid("http.listen", problem, suggestion)
            }
            Ok(_) => Ok(()),
        }
    }
}

fn is_host(text: &str) -> bool {
    text == "*" || (text.is_ascii() && matches!(host_and_port(text), Some((_, None))))
}
