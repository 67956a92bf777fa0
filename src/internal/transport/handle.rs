//! The handle of a node's transport: how it starts, and requests to peers.

use std::{io, net::SocketAddr, ops::Deref, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::Instant;

use super::{
    DialError, Identity, Keyring, Lane, LinkService, PeerInfo, PeerRequest, RequestError, accept,
    dial, request, state::TransportState,
};
use crate::{codec::frame, env::SharedEnv, ids::NodeName};

/// A refusal quotes two cluster names, and must fit in a handshake.
const CLUSTER_NAME_BYTES_MAX: usize = 256;

/// Why a node cannot take connections from its peers.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// The TCP port is taken, or the address is not this machine's.
    #[error("cannot listen for peers on {address} (TCP): {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    /// The cluster's name has this many bytes, which is too many.
    #[error("the cluster's name has {0} bytes; use at most {CLUSTER_NAME_BYTES_MAX}")]
    ClusterNameTooLong(usize),
}

/// A node's connections to its peers.
#[derive(Clone)]
pub(crate) struct Transport {
    pub(super) state: Arc<TransportState>,
}

impl Transport {
    /// Listens on `listen`. If the advertised port is 0, it becomes the port that was bound.
    ///
    /// A link closes after `silence` without a byte, and a dial or a handshake gets as long.
    pub(crate) async fn bind(
        env: SharedEnv,
        listen: SocketAddr,
        mut identity: Identity,
        silence: Duration,
        keyring: Keyring,
    ) -> Result<Self, Error> {
        if identity.cluster_name.len() > CLUSTER_NAME_BYTES_MAX {
            return Err(Error::ClusterNameTooLong(identity.cluster_name.len()));
        }
        let failed = |cause| Error::Listen { address: listen, cause };
        let listener = env.listen(listen).await.map_err(failed)?;
        let local_address = listener.local_address().map_err(failed)?;
        if identity.address.port() == 0 {
            identity.address.set_port(local_address.port());
        }
        let (state, routes) = TransportState::new(env, identity, keyring, local_address, silence);
        state.serve(LinkService::Requests, state.requests.clone());
        tokio::task::spawn_local(accept::run(state.clone(), listener));
        tokio::task::spawn_local(dial::run(state.clone(), routes));
        Ok(Self { state })
    }

    /// Asks who listens at `address`, and whether it would have us, without opening a link.
    pub(crate) async fn probe(&self, address: SocketAddr) -> Result<PeerInfo, DialError> {
        dial::connect(self, address, None).await.map(|(_, peer)| peer)
    }

    /// Waits for a link, for room on it and for the reply, all within `timeout`. Fails at once if
    /// a dial is refused or the link closes. Calls are not ordered among each other.
    pub(crate) fn call<R: PeerRequest>(
        &self,
        peer: &NodeName,
        request: &R,
        timeout: Duration,
    ) -> impl Future<Output = Result<R::Reply, RequestError>> + Send + use<R> {
        const { assert!(R::NAME.len() <= u8::MAX as usize) };
        let transport = self.clone();
        let peer = peer.clone();
        let body = frame::encode(request);
        async move {
            let reply = transport.call_encoded(&peer, R::NAME, R::LANE, body, timeout).await?;
            frame::decode(&reply).map_err(|cause| {
                RequestError::OutcomeUnknown(format!("a malformed reply from {peer}: {cause}"))
            })
        }
    }

    async fn call_encoded(
        &self,
        peer: &NodeName,
        name: &str,
        lane: Lane,
        body: Bytes,
        timeout: Duration,
    ) -> Result<Bytes, RequestError> {
        let began = Instant::now();
        let sending = self.closed.run_until_cancelled(async {
            let route = self.with_route(peer, lane, Arc::clone).ok_or("no such node is known")?;
            self.requests.send(&route.linked().await?, self.next_number(), name, body).await
        });
        let mut sent = tokio::time::timeout(timeout, sending)
            .await
            .unwrap_or_else(|_| Some(Err(format!("{peer} was not reached in {timeout:?}"))))
            .unwrap_or_else(|| Err("this node is stopping".into()))
            .map_err(RequestError::NotDelivered)?;
        let left = timeout.saturating_sub(began.elapsed());
        let cause = match tokio::time::timeout(left, &mut sent.reply).await {
            Ok(Ok(reply)) => return request::read_reply(peer, name, reply),
            Ok(Err(_)) => format!("the link to {peer} closed"),
            Err(_) => format!("{peer} did not reply in {timeout:?}"),
        };
        Err(RequestError::OutcomeUnknown(cause))
    }

    /// Answers requests of type `R`, each in a task on the transport's thread. A handler runs to
    /// its end even if its caller has gone.
    pub(crate) fn handle<R, Fut>(
        &self,
        handler: impl Fn(Identity, R) -> Fut + Send + Sync + 'static,
    ) where
        R: PeerRequest,
        Fut: Future<Output = R::Reply> + Send + 'static,
    {
        #[cfg(test)]
        crate::codec::fixtures::offer(|samples| {
            let name = format!("{:?}/{}", R::LANE, R::NAME);
            samples.bincode::<R>(&name).bincode::<R::Reply>(&format!("{name}/reply"))
        });
        let handler = Arc::new(handler);
        let start = move |peer: &Identity, body: &[u8]| {
            let handler = handler.clone();
            let peer = peer.clone();
            let request = frame::decode(body)?;
            Ok(async move { frame::encode(&handler(peer, request).await) }.boxed())
        };
        self.requests.add_handler(R::NAME, Box::new(start), &self.closed);
    }
}

impl Deref for Transport {
    type Target = TransportState;

    fn deref(&self) -> &TransportState {
        &self.state
    }
}
