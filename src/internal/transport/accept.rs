//! The listening side: takes connections and answers their handshakes.

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::AsyncWriteExt,
    task::{JoinHandle, spawn_local},
    time::{sleep, timeout},
};

use super::{
    Refusal,
    connection::Connection,
    handshake::{self, Answer, Hello, RawHandshake, VERSIONS},
    hub::{Admitted, Hub},
    secure,
};
use crate::env::{Listener, Stream, files};

/// Past this one is dropped, so that idle connections cannot lock real peers out.
pub(super) const HANDSHAKES_MAX: usize = 256;

/// When the process is out of file descriptors, accepting again at once would spin.
const ERROR_PAUSE: Duration = Duration::from_millis(50);

/// Closes the transport when the listening task is dropped with its thread.
struct CloseOnDrop(Arc<Hub>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

pub(super) fn run(hub: Arc<Hub>, listener: Box<dyn Listener>) -> impl Future<Output = ()> {
    let guard = CloseOnDrop(hub);
    async move {
        let hub = &guard.0;
        let handshakes_max = match hub.env.is_simulated() {
            true => HANDSHAKES_MAX,
            false => HANDSHAKES_MAX.min(files::unadmitted_max()),
        };
        let mut handshakes = Vec::<(IpAddr, JoinHandle<()>)>::new();
        while let Some(accepted) = hub.closed.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, from)) => {
                    handshakes.retain(|(_, handshake)| !handshake.is_finished());
                    if handshakes.len() == handshakes_max {
                        let at = to_drop(handshakes.iter().map(|(machine, _)| *machine));
                        let (_, dropped) = handshakes.remove(at);
                        dropped.abort();
                        // Its descriptor is free only once its task has ended.
                        let _ = dropped.await;
                    }
                    handshakes.push((from.ip(), spawn_local(greet(hub.clone(), stream, from))));
                }
                Err(cause) => {
                    if hub.log.allows("accept", hub.local_address.ip()) {
                        tracing::warn!(%cause, "cannot accept a peer's connection");
                    }
                    sleep(ERROR_PAUSE).await;
                }
            }
        }
        handshakes.iter().for_each(|(_, handshake)| handshake.abort());
    }
}

/// The oldest handshake of the machine that has the most, so that a flood from a few machines
/// pushes out only its own.
pub(super) fn to_drop(oldest_first: impl Iterator<Item = IpAddr>) -> usize {
    let mut machines = BTreeMap::new();
    for (at, machine) in oldest_first.enumerate() {
        let machine = match machine.to_canonical() {
            // One machine often has a whole /64.
            IpAddr::V6(address) => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
            v4 @ IpAddr::V4(_) => v4,
        };
        machines.entry(machine).or_insert((0, at)).0 -= 1;
    }
    machines.into_values().min().map_or(0, |(_, oldest)| oldest)
}

async fn greet(hub: Arc<Hub>, stream: Box<dyn Stream>, from: SocketAddr) {
    // Health checks connect and hang up; only wrong bytes are worth a line.
    if let Ok(Err(cause)) = timeout(hub.silence, answer(&hub, stream, from)).await
        && cause.kind() == io::ErrorKind::InvalidData
        && hub.log.allows("malformed handshake", from.ip())
    {
        tracing::warn!(%from, %cause, "closing a connection");
    }
}

/// Everything between `accept` and the link.
async fn answer(hub: &Arc<Hub>, mut stream: Box<dyn Stream>, from: SocketAddr) -> io::Result<()> {
    let mut envelope = RawHandshake::read(&mut stream).await?;
    let is_sealed = envelope.is_sealed();
    if is_sealed {
        let (reply, keys) = secure::answer(&hub.env, &hub.keyring, &envelope)?;
        let keys = keys.inspect_err(|cause| log_refusal(hub, from, cause));
        stream.write_all(&reply).await?;
        stream.flush().await?;
        let Ok(keys) = keys else { return Ok(()) };
        stream = Box::new(secure::seal(stream, keys));
        envelope = RawHandshake::read(&mut stream).await?;
    }
    let verdict = if is_sealed || hub.keyring.accepts_unsecured() {
        match envelope.decode::<Hello>()? {
            Ok(hello) => hub.admit(hello),
            Err(dialer) => Err(Refusal::Version { dialer, listener: VERSIONS }),
        }
    } else {
        Err(Refusal::DialerUnsecured)
    };
    let answer: Answer = verdict.as_ref().map(|_| hub.party()).map_err(Refusal::clone);
    let greeting = handshake::encode(VERSIONS, &answer);
    match verdict {
        Ok(Some(Admitted { link, older })) => {
            let connection = Connection::new(hub.clone(), link, stream, greeting);
            spawn_local(async move {
                if let Some(older) = older {
                    older.ended().cancelled().await;
                }
                connection.run().await;
            });
            return Ok(());
        }
        Ok(None) | Err(Refusal::Superseded) => {}
        Err(cause) => log_refusal(hub, from, &cause),
    }
    stream.write_all(&greeting).await?;
    stream.flush().await
}

fn log_refusal(hub: &Hub, from: SocketAddr, cause: &Refusal) {
    if hub.log.allows(cause.kind(), from.ip()) {
        match cause {
            // Also a step of an ordinary join.
            Refusal::Unvouched(_) => tracing::info!(%from, %cause, "turned a dial away"),
            _ => tracing::error!(%from, %cause, "refused a node that dialed this one"),
        }
    }
}
