//! Reaches a node's HTTP API, for the commands that operate a cluster.

mod download;

use std::{path::PathBuf, time::Duration};

use axum::http::{
    Method, Request, Response, StatusCode, Uri,
    header::{HOST, HeaderName},
};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::{net::TcpStream, time::timeout};

use super::Failure;
use crate::{codec::units::duration, node::Config};

/// A node that is up accepts at once.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Four times the largest message between nodes, since JSON is wordier than CBOR.
const ANSWER_BYTES_MAX: usize = 64 * 1024 * 1024;

/// Where a command finds a node, and how it prints.
#[derive(clap::Args)]
#[command(next_help_heading = "Connection and output")]
pub(super) struct Options {
    /// Any node's HTTP address [default: $GREENROOM_URL, or else http://127.0.0.1:8101]
    #[arg(long, global = true, conflicts_with = "config")]
    url: Option<String>,
    /// Use the node that this file configures
    #[arg(short, long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How long to wait for the answer
    #[arg(long, global = true, default_value = "30s", value_parser = duration::parse)]
    timeout: Duration,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    pub(super) json: bool,
}

pub(super) struct Client {
    /// Host and port.
    address: String,
    /// What a proxy or an application puts before the routes, without a final slash.
    prefix: String,
    timeout: Duration,
}

#[derive(Deserialize)]
struct Problem {
    code: String,
    detail: String,
}

/// Makes any text one segment of a path, or one value of a query.
pub(super) fn escaped(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

impl Client {
    pub(super) fn new(options: &Options) -> Result<Self, Failure> {
        let variable = std::env::var("GREENROOM_URL").ok().filter(|it| !it.is_empty());
        let url = match options.url.clone().or(variable.filter(|_| options.config.is_none())) {
            Some(url) => url,
            None => Config::load(options.config.as_deref())?.http.listen.to_string(),
        };
        let (address, prefix) = split(&url).map_err(|why| {
            let hint = "give --url one like http://127.0.0.1:8101";
            Failure::Usage(format!("{url:?} is no node's address: {why}; {hint}"))
        })?;
        Ok(Self { address, prefix, timeout: options.timeout })
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        self.decode(self.send(Method::GET, path, None, Bytes::new()).await?.body())
    }

    pub(super) fn decode<T: DeserializeOwned>(&self, json: &[u8]) -> Result<T, Failure> {
        serde_json::from_slice(json).map_err(|error| self.no_node(&error.to_string()))
    }

    /// Any answer but a success is a failure.
    pub(super) async fn send(
        &self,
        method: Method,
        path: &str,
        header: Option<(HeaderName, String)>,
        body: Bytes,
    ) -> Result<Response<Bytes>, Failure> {
        let caveat = if method.is_safe() { "" } else { "; the request may have been applied" };
        let request = Request::builder().method(method).uri(format!("{}{path}", self.prefix));
        let headers = header.into_iter().chain([(HOST, self.address.clone())]);
        let request = headers.fold(request, |request, (name, value)| request.header(name, value));
        let request = request
            .body(Full::new(body))
            .map_err(|error| Failure::Usage(format!("the arguments make no request: {error}")))?;

        let (address, stream) = (&self.address, self.connect().await?);
        let response = match timeout(self.timeout, exchange(stream, request)).await {
            Ok(Ok(response)) => Ok(response),
            Ok(Err(error)) => Err(format!(
                "{address} gave no answer in HTTP ({error}): the node has stopped, or this is not \
                 its http.listen{caveat}"
            )),
            Err(_) => Err(format!("{address} gave no answer within {:?}{caveat}", self.timeout)),
        };
        let response = response.map_err(Failure::Failed)?;
        match response.status() {
            status if status.is_success() => Ok(response),
            status => Err(self.refusal(status, response.body())),
        }
    }

    async fn connect(&self) -> Result<TcpStream, Failure> {
        let connecting = TcpStream::connect(&self.address);
        let connected = timeout(CONNECT_TIMEOUT.min(self.timeout), connecting).await;
        connected.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| {
            Failure::failed(format!(
                "cannot reach a node at http://{}: {error}\n  help: start one with the `node` \
                 command, or name another with --url or --config",
                self.address
            ))
        })
    }

    fn refusal(&self, status: StatusCode, body: &[u8]) -> Failure {
        let Ok(Problem { code, detail }) = serde_json::from_slice(body) else {
            return self.no_node(&status.to_string());
        };
        match status {
            StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY => {
                Failure::Usage(format!("{detail} ({code})"))
            }
            _ => Failure::Failed(format!("{detail} ({code})")),
        }
    }

    pub(super) fn no_node(&self, evidence: &str) -> Failure {
        Failure::failed(format!("{} does not answer as a node would: {evidence}", self.address))
    }
}

/// The host and port, and the path.
fn split(url: &str) -> Result<(String, String), String> {
    let url =
        if url.contains("://") { url.trim().into() } else { format!("http://{}", url.trim()) };
    let uri = url.parse::<Uri>().map_err(|error| error.to_string())?;
    let authority = uri.authority().ok_or("it has no host")?;
    let port = match authority.port_u16() {
        _ if uri.scheme_str() != Some("http") => return Err("nodes speak only http".into()),
        _ if authority.as_str().contains('@') || uri.query().is_some() => {
            return Err("it can have neither a user nor a query".into());
        }
        Some(0) => return Err("port 0 is picked anew at each start, and the node logs it".into()),
        Some(port) => port,
        None if authority.as_str() == authority.host() => 80,
        None => return Err("its port is no number up to 65535".into()),
    };
    Ok((format!("{}:{port}", authority.host()), uri.path().trim_end_matches('/').into()))
}

async fn exchange(
    stream: TcpStream,
    request: Request<Full<Bytes>>,
) -> Result<Response<Bytes>, Box<dyn std::error::Error + Send + Sync>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = Limited::new(body, ANSWER_BYTES_MAX).collect().await?;
    Ok(Response::from_parts(head, body.to_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_read_as_people_write_it() {
        for (url, address, prefix) in [
            ("127.0.0.1:8101", "127.0.0.1:8101", ""),
            (" localhost:8101 ", "localhost:8101", ""),
            ("HTTP://[::1]:8101/", "[::1]:8101", ""),
            ("http://localhost/shop/", "localhost:80", "/shop"),
        ] {
            assert_eq!(split(url), Ok((address.into(), prefix.into())));
        }
        for bad in ["", "https://localhost", "localhost:0", "localhost:81010", "a b", "u@localhost"]
        {
            assert!(split(bad).is_err(), "{bad}");
        }
    }
}
