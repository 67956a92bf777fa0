//! Reaches a node's HTTP API, for the commands that operate a cluster.

mod endpoint;
mod http;
mod options;
pub(super) mod trust;

use std::time::Duration;

use axum::http::{
    Method, Request, Response, StatusCode,
    header::{AUTHORIZATION, HeaderName},
};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::{Instant, timeout};

use self::endpoint::Endpoint;
pub(super) use self::{
    http::{HttpClient, HttpError},
    options::Options,
};
use super::{failure::Failure, logs};
use crate::http::repeats::KEY_IGNORED;

/// Asks the one node that a command's options name, and puts every failure into words.
pub(super) struct Client {
    http: HttpClient,
    endpoint: Endpoint,
    timeout: Duration,
}

/// The body of an answer that is no success.
#[derive(Deserialize)]
struct ProblemBody {
    code: String,
    detail: String,
}

/// Makes any text one segment of a path, or one value of a query.
pub(super) fn escaped(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

impl Client {
    pub(super) fn new(options: &Options) -> Result<Self, Failure> {
        let endpoint = Endpoint::new(options)?;
        let http = HttpClient::new(&endpoint.trust).map_err(Failure::Usage)?;
        Ok(Self { http, endpoint, timeout: options.timeout })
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
        let response = self.http.send(request, self.timeout).await;
        let response = response.map_err(|error| self.unanswered(error, caveat))?;
        match response.status() {
            status if status.is_success() => Ok(response),
            status => Err(self.refusal(status, response.body())),
        }
    }

    /// Posts to `path`, for a body that [`next_chunk`](Self::next_chunk) reads as it comes. Any
    /// answer but a success is a failure.
    pub(super) async fn download(&self, path: &str) -> Result<Incoming, Failure> {
        let request = self.request(Method::POST, path, None, Bytes::new())?;
        let unanswered = |error| self.unanswered(error, "");
        let (head, body) =
            self.http.open(request, self.timeout).await.map_err(unanswered)?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let problem = http::read_to_end(body, Instant::now() + self.timeout).await;
        Err(self.refusal(head.status, &problem.map_err(unanswered)?))
    }

    /// `None` at the end. The timeout is for each silence, not for the whole body.
    pub(super) async fn next_chunk(&self, body: &mut Incoming) -> Result<Option<Bytes>, Failure> {
        let problem = match timeout(self.timeout, body.frame()).await.map(Option::transpose) {
            Ok(Ok(frame)) => return Ok(frame.map(|frame| frame.into_data().unwrap_or_default())),
            Ok(Err(error)) => format!("broke off its answer ({error}); see its log"),
            Err(_) => format!("was silent for {:?}", self.timeout),
        };
        Err(Failure::Failed(format!("{} {problem}", self.endpoint.address)))
    }

    fn request(
        &self,
        method: Method,
        path: &str,
        header: Option<(HeaderName, String)>,
        body: Bytes,
    ) -> Result<Request<Full<Bytes>>, Failure> {
        let Endpoint { scheme, address, prefix, authorization, .. } = &self.endpoint;
        let mut request =
            Request::builder().method(method).uri(format!("{scheme}://{address}{prefix}{path}"));
        if let Some(value) = authorization {
            request = request.header(AUTHORIZATION, value);
        }
        if let Some((name, value)) = header {
            request = request.header(name, value);
        }
        request
            .body(Full::new(body))
            .map_err(|error| Failure::Usage(format!("the arguments make no request: {error}")))
    }

    /// `caveat` ends the message if the request may have arrived.
    fn unanswered(&self, error: HttpError, caveat: &str) -> Failure {
        let Endpoint { scheme, address, .. } = &self.endpoint;
        Failure::Failed(match error {
            HttpError::Unreachable(cause) => format!(
                "cannot reach a node at {scheme}://{address}: {cause}\n  help: start one with the \
                 `node` command, or name another with --url or --config"
            ),
            HttpError::Handshake(cause) => format!(
                "cannot speak TLS with {address}: {cause}\n  help: give --ca-file the authority of \
                 the node's certificate, and --url a name that the certificate has; if the node \
                 has none, use http://"
            ),
            HttpError::Broken(cause) => format!(
                "{address} gave no answer in HTTP ({cause}): the node has stopped, or this is not \
                 its http.listen{caveat}"
            ),
            HttpError::TimedOut => {
                format!("{address} gave no answer within {:?}{caveat}", self.timeout)
            }
        })
    }

    fn refusal(&self, status: StatusCode, body: &[u8]) -> Failure {
        let Ok(ProblemBody { code, detail }) = serde_json::from_slice(body) else {
            return self.no_node(&status.to_string());
        };
        match status {
            StatusCode::UNAUTHORIZED => {
                let problem = match self.endpoint.authorization {
                    Some(_) => "does not accept this token",
                    None => "asks for a token, and none was given",
                };
                Failure::failed(format!(
                    "{} {problem} ({code})\n  help: give the node's http.token in \
                     GREENROOM_HTTP_TOKEN, or with --token-file or --config",
                    self.endpoint.address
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
            self.endpoint.address
        ))
    }
}
