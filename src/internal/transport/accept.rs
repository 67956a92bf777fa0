//! The listening side: takes connections and answers their handshakes.

use std::{
    cmp::Reverse,
    io,
    mem::discriminant,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use tokio::{
    io::AsyncWriteExt,
    task::{JoinHandle, spawn_local},
    time::timeout,
};

use super::{
    DialRefusal,
    connection::Connection,
    encrypted,
    handshake::{self, Hello, HelloReply, RawHandshake, VERSIONS},
    noise,
    state::{AcceptedLink, TransportState},
};
use crate::{
    actor::Backoff,
    collections::VecMap,
    env::{Listener, Stream, files},
};

/// Past this one is dropped, so that idle connections cannot lock real peers out.
pub(super) const HANDSHAKES_MAX: usize = 256;

/// Closes the transport when the listening task is dropped with its thread.
struct CloseOnDrop(Arc<TransportState>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

pub(super) fn run(
    transport: Arc<TransportState>,
    listener: Box<dyn Listener>,
) -> impl Future<Output = ()> {
    let guard = CloseOnDrop(transport);
    async move {
        let transport = &guard.0;
        let handshakes_max = match transport.env.is_simulated() {
            true => HANDSHAKES_MAX,
            false => HANDSHAKES_MAX.min(files::unadmitted_max()),
        };
        let mut handshakes = Vec::<(IpAddr, JoinHandle<()>)>::new();
        let mut retries = Backoff::BRIEF.retries(transport.env.random());
        while let Some(accepted) = transport.closed.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, from)) => {
                    retries.reset();
                    handshakes.retain(|(_, handshake)| !handshake.is_finished());
                    if handshakes.len() == handshakes_max {
                        let at = to_drop(handshakes.iter().map(|(machine, _)| *machine));
                        let (_, dropped) = handshakes.remove(at);
                        dropped.abort();
                        // Its descriptor is free only once its task has ended.
                        let _ = dropped.await;
                    }
                    handshakes
                        .push((from.ip(), spawn_local(greet(transport.clone(), stream, from))));
                }
                Err(cause) => {
                    if transport.log.allows("accept", transport.local_address.ip()) {
                        tracing::warn!(%cause, "cannot accept a peer's connection");
                    }
                    // When the process is out of file descriptors, accepting at once would spin.
                    retries.wait().await;
                }
            }
        }
        handshakes.iter().for_each(|(_, handshake)| handshake.abort());
    }
}

/// The oldest handshake of the machine that has the most, so that a flood from a few machines
/// pushes out only its own.
pub(super) fn to_drop(oldest_first: impl Iterator<Item = IpAddr>) -> usize {
    let mut machines = VecMap::new();
    for (at, machine) in oldest_first.enumerate() {
        let machine = match machine.to_canonical() {
            // One machine often has a whole /64.
            IpAddr::V6(address) => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
            v4 @ IpAddr::V4(_) => v4,
        };
        let (count, _oldest) = machines.entry(machine).or_insert((0, at));
        *count += 1;
    }
    machines
        .into_values()
        .min_by_key(|&(count, oldest)| (Reverse(count), oldest))
        .map_or(0, |(_, oldest)| oldest)
}

async fn greet(transport: Arc<TransportState>, stream: Box<dyn Stream>, from: SocketAddr) {
    // Health checks connect and hang up; only wrong bytes are worth a line.
    if let Ok(Err(cause)) = timeout(transport.silence, answer(&transport, stream, from)).await
        && cause.kind() == io::ErrorKind::InvalidData
        && transport.log.allows("malformed handshake", from.ip())
    {
        tracing::warn!(%from, %cause, "closing a connection");
    }
}

/// Everything between `accept` and the link.
async fn answer(
    transport: &Arc<TransportState>,
    mut stream: Box<dyn Stream>,
    from: SocketAddr,
) -> io::Result<()> {
    let mut first = RawHandshake::read(&mut stream).await?;
    let is_sealed = first.is_sealed();
    if is_sealed {
        let (reply, keys) = noise::answer(&transport.env, &transport.keyring, &first)?;
        let keys = keys.inspect_err(|cause| log_refusal(transport, from, cause));
        stream.write_all(&reply).await?;
        stream.flush().await?;
        let Ok(keys) = keys else { return Ok(()) };
        stream = Box::new(encrypted::seal(stream, keys));
        first = RawHandshake::read(&mut stream).await?;
    }
    let admission = if is_sealed || transport.keyring.accepts_unsecured() {
        match first.decode::<Hello>()? {
            Ok(hello) => transport.admit(hello),
            Err(dialer) => Err(DialRefusal::Version { dialer, listener: VERSIONS }),
        }
    } else {
        Err(DialRefusal::DialerUnsecured)
    };
    let answer: HelloReply =
        admission.as_ref().map(|_| transport.peer_info()).map_err(DialRefusal::clone);
    let greeting = handshake::encode(VERSIONS, &answer);
    match admission {
        Ok(Some(AcceptedLink { link, older })) => {
            let connection = Connection::new(transport.clone(), link, stream, greeting);
            spawn_local(async move {
                if let Some(older) = older {
                    older.ended().cancelled().await;
                }
                connection.run().await;
            });
            return Ok(());
        }
        Ok(None) | Err(DialRefusal::Superseded) => {}
        Err(cause) => log_refusal(transport, from, &cause),
    }
    stream.write_all(&greeting).await?;
    stream.flush().await
}

fn log_refusal(transport: &TransportState, from: SocketAddr, cause: &DialRefusal) {
    if transport.log.allows(discriminant(cause), from.ip()) {
        match cause {
            // Also a step of an ordinary join.
            DialRefusal::Unvouched(_) => tracing::info!(%from, %cause, "turned a dial away"),
            _ => tracing::error!(%from, %cause, "refused a node that dialed this one"),
        }
    }
}
