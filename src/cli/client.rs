//! Reaches a node's HTTP API, for the commands that operate a cluster.

mod download;
mod target;
mod trust;

use std::{error::Error, path::PathBuf, time::Duration};

use axum::http::{
    Method, Request, Response, StatusCode,
    header::{AUTHORIZATION, HOST, HeaderName},
};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use self::target::Target;
use super::{Failure, logs};
use crate::{codec::units::duration, http::repeats::KEY_IGNORED};

type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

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
    /// A file with the node's token [default: $GREENROOM_HTTP_TOKEN, or else the configuration's]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The PEM certificates to trust for https [default: $GREENROOM_CA_FILE, or else the system's]
    #[arg(long, global = true, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// How long to wait for the answer
    #[arg(long, global = true, default_value = "30s", value_parser = duration::parse)]
    pub(super) timeout: Duration,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    pub(super) json: bool,
}

pub(super) struct Client {
    target: Target,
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
        Ok(Self { target: Target::new(options)?, timeout: options.timeout })
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        self.decode(&self.ask(Method::GET, path).await?)
    }

    /// For a request without a body.
    pub(super) async fn ask(&self, method: Method, path: &str) -> Result<Bytes, Failure> {
        Ok(self.send(method, path, None, Bytes::new()).await?.into_body())
    }

    /// Under an idempotency key, if there is one.
    pub(super) async fn post(
        &self,
        path: &str,
        key: Option<String>,
        body: Bytes,
    ) -> Result<Bytes, Failure> {
        let key = key.map(|key| (HeaderName::from_static("idempotency-key"), key));
        let answer = self.send(Method::POST, path, key, body).await?;
        if answer.headers().contains_key(KEY_IGNORED) {
            let cause =
                "--key had no effect: pools and sharded actors run every call that they get";
            logs::note(tracing::Level::WARN, "warning: ", cause);
        }
        Ok(answer.into_body())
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
        let request = self.request(method, path, header, body)?;

        let address = &self.target.address;
        let stream = self.connect().await?;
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

    fn request(
        &self,
        method: Method,
        path: &str,
        header: Option<(HeaderName, String)>,
        body: Bytes,
    ) -> Result<Request<Full<Bytes>>, Failure> {
        let Target { address, prefix, authorization, .. } = &self.target;
        let request = Request::builder().method(method).uri(format!("{prefix}{path}"));
        let request = request.header(HOST, address);
        let request =
            authorization.iter().fold(request, |it, value| it.header(AUTHORIZATION, value));
        let request = header.into_iter().fold(request, |it, (name, value)| it.header(name, value));
        request
            .body(Full::new(body))
            .map_err(|error| Failure::Usage(format!("the arguments make no request: {error}")))
    }

    async fn connect(&self) -> Result<Stream, Failure> {
        let Target { address, tls, .. } = &self.target;
        let limit = CONNECT_TIMEOUT.min(self.timeout);
        let connected = timeout(limit, TcpStream::connect(address)).await;
        let stream = connected.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| {
            let scheme = if tls.is_some() { "https" } else { "http" };
            Failure::failed(format!(
                "cannot reach a node at {scheme}://{address}: {error}\n  help: start one with the \
                 `node` command, or name another with --url or --config"
            ))
        })?;
        let Some((connector, name)) = tls else { return Ok(Either::Left(stream)) };
        let shaken = timeout(limit, connector.connect(name.clone(), stream)).await;
        match shaken.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(stream) => Ok(Either::Right(Box::new(stream))),
            Err(error) => Err(Failure::failed(format!(
                "cannot speak TLS with {address}: {error}\n  help: {}",
                trust::advice(&error)
            ))),
        }
    }

    fn refusal(&self, status: StatusCode, body: &[u8]) -> Failure {
        let Ok(Problem { code, detail }) = serde_json::from_slice(body) else {
            return self.no_node(&status.to_string());
        };
        match status {
            StatusCode::UNAUTHORIZED => {
                let problem = match self.target.authorization {
                    Some(_) => "does not accept this token",
                    None => "asks for a token, and none was given",
                };
                Failure::failed(format!(
                    "{} {problem} ({code})\n  help: give the node's http.token in \
                     GREENROOM_HTTP_TOKEN, or with --token-file or --config",
                    self.target.address
                ))
            }
            StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY => {
                Failure::Usage(format!("{detail} ({code})"))
            }
            _ => Failure::Failed(format!("{detail} ({code})")),
        }
    }

    pub(super) fn no_node(&self, evidence: &str) -> Failure {
        Failure::failed(format!(
            "{} does not answer as a node would: {evidence}",
            self.target.address
        ))
    }
}

/// Returns once the head of the answer has come.
async fn begin(stream: Stream, request: Request<Full<Bytes>>) -> hyper::Result<Response<Incoming>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    sender.send_request(request).await
}

async fn exchange(
    stream: Stream,
    request: Request<Full<Bytes>>,
) -> Result<Response<Bytes>, Box<dyn Error + Send + Sync>> {
    let (head, body) = begin(stream, request).await?.into_parts();
    let body = Limited::new(body, ANSWER_BYTES_MAX).collect().await?;
    Ok(Response::from_parts(head, body.to_bytes()))
}
