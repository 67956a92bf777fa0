//! Answers that are read as they come. The timeout is for each silence, not for the whole.

use axum::http::Method;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use tokio::time::timeout;

use super::{ANSWER_BYTES_MAX, Client, Failure, begin};

pub(in crate::cli) struct Download<'a> {
    client: &'a Client,
    body: Incoming,
}

impl Client {
    /// Posts to `path`. Any answer but a success is a failure.
    pub(in crate::cli) async fn download(&self, path: &str) -> Result<Download<'_>, Failure> {
        let request = self.request(Method::POST, path, None, Bytes::new())?;
        let answer = self.in_time(begin(self.connect().await?, request));
        let (head, body) = answer.await?.into_parts();
        if head.status.is_success() {
            return Ok(Download { client: self, body });
        }
        let problem = self.in_time(Limited::new(body, ANSWER_BYTES_MAX).collect()).await?;
        Err(self.refusal(head.status, &problem.to_bytes()))
    }

    async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, impl std::fmt::Display>>,
    ) -> Result<T, Failure> {
        let address = &self.target.address;
        let limit = self.timeout;
        match timeout(limit, work).await {
            Ok(outcome) => outcome.map_err(|error| {
                Failure::failed(format!("{address} broke off its answer ({error}); see its log"))
            }),
            Err(_) => Err(Failure::failed(format!("{address} was silent for {limit:?}"))),
        }
    }
}

impl Download<'_> {
    /// `None` at the end.
    pub(in crate::cli) async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        let frame = self.client.in_time(async { self.body.frame().await.transpose() }).await?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }
}
