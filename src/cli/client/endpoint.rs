//! Finds the node, its token and whom to trust, from options, variables and the configuration.

use std::{
    env,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
};

use axum::http::{HeaderValue, Uri};
use tokio_rustls::rustls::pki_types::ServerName;

use super::{options::Options, trust::Trust};
use crate::{
    cli::failure::Failure,
    config::{Config, HttpConfig},
};

/// The node that a command asks.
pub(super) struct Endpoint {
    pub(super) scheme: &'static str,
    /// Host and port.
    pub(super) address: String,
    /// What a proxy or an application puts before the routes, without a final slash.
    pub(super) prefix: String,
    pub(super) authorization: Option<HeaderValue>,
    pub(super) trust: Trust,
}

#[derive(Debug, PartialEq)]
struct Url {
    is_https: bool,
    host: String,
    port: u16,
    prefix: String,
}

impl Endpoint {
    pub(super) fn new(options: &Options) -> Result<Self, Failure> {
        let url = variable("GREENROOM_URL").filter(|_| options.config.is_none());
        let (url, mut config) = match options.url.clone().or(url) {
            // The other variables describe a node on this machine, which need not be that one.
            Some(url) => (url, token_variables()),
            None => {
                let config = Config::load(options.config.as_deref())?.http;
                (own_url(&config), config)
            }
        };
        if let Some(file) = &options.token_file {
            config.token = None;
            config.token_file = Some(file.clone());
        }
        let refuse = |why: String| {
            let hint = "give --url one like http://127.0.0.1:8101";
            // Those parts may hold a token.
            let shown = if url.contains(['@', '?']) { "that".into() } else { format!("{url:?}") };
            Failure::Usage(format!("{shown} is no node's address: {why}; {hint}"))
        };
        let Url { is_https, host, port, prefix } = split(&url).map_err(refuse)?;

        let ca_file = options.ca_file.clone().or(variable("GREENROOM_CA_FILE").map(PathBuf::from));
        let trust = if is_https {
            ServerName::try_from(host.trim_matches(['[', ']']))
                .map_err(|error| refuse(error.to_string()))?;
            match (ca_file, &config.tls_certificate_file) {
                (Some(file), _) => Trust::Authorities(file),
                (None, Some(file)) => Trust::Exactly(file.clone()),
                // rustls-native-certs would read this file too, but not past a byte order mark.
                (None, None) => variable("SSL_CERT_FILE")
                    .map_or(Trust::System, |file| Trust::Authorities(file.into())),
            }
        } else if ca_file.is_some() {
            // Whoever gives it expects that the token travels encrypted.
            return Err(Failure::Usage(format!(
                "--ca-file needs https, as does GREENROOM_CA_FILE, and {url:?} is not"
            )));
        } else {
            Trust::Nobody
        };
        let authorization = authorization(&config)
            .map_err(|why| Failure::Usage(format!("the token cannot be used: {why}")))?;
        let scheme = if is_https { "https" } else { "http" };
        Ok(Self { scheme, address: format!("{host}:{port}"), prefix, authorization, trust })
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|it| !it.is_empty())
}

fn token_variables() -> HttpConfig {
    HttpConfig {
        token: variable("GREENROOM_HTTP_TOKEN").map(Into::into),
        token_file: variable("GREENROOM_HTTP_TOKEN_FILE").map(Into::into),
        ..HttpConfig::default()
    }
}

fn own_url(config: &HttpConfig) -> String {
    let mut address = config.listen;
    match address {
        _ if !address.ip().is_unspecified() => {}
        SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
    }
    let scheme = if config.tls_certificate_file.is_some() { "https" } else { "http" };
    format!("{scheme}://{address}")
}

fn authorization(config: &HttpConfig) -> Result<Option<HeaderValue>, String> {
    let Some(token) = config.read_token()? else { return Ok(None) };
    let value = HeaderValue::try_from(format!("Bearer {}", token.expose()));
    let mut value = value.map_err(|error| error.to_string())?;
    value.set_sensitive(true);
    Ok(Some(value))
}

fn split(url: &str) -> Result<Url, String> {
    let url =
        if url.contains("://") { url.trim().into() } else { format!("http://{}", url.trim()) };
    let uri = url.parse::<Uri>().map_err(|error| error.to_string())?;
    let authority = uri.authority().ok_or("it has no host")?;
    let (is_https, usual_port) = match uri.scheme_str() {
        Some("http") => (false, 80),
        Some("https") => (true, 443),
        _ => return Err("nodes speak only http and https".into()),
    };
    let port = match authority.port_u16() {
        _ if authority.as_str().contains('@') || uri.query().is_some() => {
            return Err("it can have neither a user nor a query".into());
        }
        Some(0) => return Err("port 0 is picked anew at each start, and the node logs it".into()),
        Some(port) => port,
        None if authority.as_str() == authority.host() => usual_port,
        None => return Err("its port is no number up to 65535".into()),
    };
    let prefix = uri.path().trim_end_matches('/').into();
    Ok(Url { is_https, host: authority.host().into(), port, prefix })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_read_as_people_write_it() {
        for (url, is_https, host, port, prefix) in [
            ("127.0.0.1:8101", false, "127.0.0.1", 8101, ""),
            (" localhost:8101 ", false, "localhost", 8101, ""),
            ("HTTP://[::1]:8101/", false, "[::1]", 8101, ""),
            ("http://localhost/shop/", false, "localhost", 80, "/shop"),
            ("https://localhost", true, "localhost", 443, ""),
        ] {
            let host = host.into();
            let prefix = prefix.into();
            assert_eq!(split(url), Ok(Url { is_https, host, port, prefix }));
        }
        for bad in ["", "ftp://localhost", "localhost:0", "localhost:81010", "a b", "u@localhost"] {
            assert!(split(bad).is_err(), "{bad}");
        }
    }
}
