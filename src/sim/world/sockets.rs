//! A process's handles to the simulated network.

use std::{
    future::poll_fn,
    io::{self, ErrorKind},
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll},
};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{
    network::{Network, Port, SocketQueue, wake},
    pipe::{PipeId, Segment, WINDOW},
};
use crate::{
    collections::VecMap,
    env::{Datagrams, Listener, Stream},
};

/// The first port that the system hands out.
const EPHEMERAL: u16 = 49_152;

const NARROW_SEGMENT_BYTES: usize = 16 * 1024;

fn bind<T>(
    bound: &mut VecMap<Port, SocketQueue<T>>,
    machine: usize,
    port: u16,
) -> io::Result<Port> {
    let wanted = if port == 0 { EPHEMERAL..=u16::MAX } else { port..=port };
    let free = wanted.map(|port| (machine, port)).find(|port| !bound.contains_key(port));
    let port = free.ok_or(ErrorKind::AddrInUse)?;
    bound.insert(port, SocketQueue::new());
    Ok(port)
}

fn next<T>(bound: &mut VecMap<Port, SocketQueue<T>>, port: Port, cx: &Context<'_>) -> Poll<T> {
    let queue = bound.get_mut(&port).expect("a socket keeps its port");
    let item = queue.items.pop_front();
    if item.is_none() {
        queue.reader = Some(cx.waker().clone());
    }
    item.map_or(Poll::Pending, Poll::Ready)
}

pub(super) struct SimDatagrams {
    network: Network,
    port: Port,
}

impl SimDatagrams {
    pub(super) fn bind(network: &Network, machine: usize, port: u16) -> io::Result<Self> {
        let port = bind(&mut network.lock().datagram_sockets, machine, port)?;
        Ok(Self { network: network.clone(), port })
    }
}

#[async_trait]
impl Datagrams for SimDatagrams {
    async fn send_to(&self, datagram: &[u8], to: SocketAddr) -> io::Result<()> {
        let mut network = self.network.lock();
        if let Some(to) = network.port_of(to) {
            network.send_datagram(self.port, to, datagram);
        }
        Ok(())
    }

    async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let (bytes, from) =
            poll_fn(|cx| next(&mut self.network.lock().datagram_sockets, self.port, cx)).await;
        let size = bytes.len().min(buffer.len());
        buffer[..size].copy_from_slice(&bytes[..size]);
        Ok((size, self.network.lock().address_of(from)))
    }
}

impl Drop for SimDatagrams {
    fn drop(&mut self) {
        self.network.lock().datagram_sockets.remove(&self.port);
    }
}

pub(super) struct SimListener {
    network: Network,
    port: Port,
}

impl SimListener {
    pub(super) fn bind(network: &Network, machine: usize, port: u16) -> io::Result<Self> {
        let port = bind(&mut network.lock().listeners, machine, port)?;
        Ok(Self { network: network.clone(), port })
    }
}

#[async_trait]
impl Listener for SimListener {
    async fn accept(&self) -> io::Result<(Box<dyn Stream>, SocketAddr)> {
        let inbound = poll_fn(|cx| next(&mut self.network.lock().listeners, self.port, cx)).await;
        let from = (self.network.lock().pipe(inbound).from, EPHEMERAL | (inbound.0 / 2) as u16);
        let from = self.network.lock().address_of(from);
        Ok((Box::new(SimStream { network: self.network.clone(), inbound }), from))
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        Ok(self.network.lock().address_of(self.port))
    }
}

impl Drop for SimListener {
    fn drop(&mut self) {
        let mut network = self.network.lock();
        let waiting = network.listeners.remove(&self.port).into_iter().flat_map(|it| it.items);
        for inbound in waiting {
            network.close(inbound);
        }
    }
}

pub(super) struct SimStream {
    network: Network,
    inbound: PipeId,
}

impl SimStream {
    pub(super) async fn connect(
        network: &Network,
        from: usize,
        to: SocketAddr,
    ) -> io::Result<Self> {
        let to = network.lock().port_of(to).ok_or(ErrorKind::HostUnreachable)?;
        let inbound = network.lock().open(from, to);
        let stream = Self { network: network.clone(), inbound };
        let answer = poll_fn(|cx| {
            let mut network = network.lock();
            let pipe = network.pipe(inbound);
            if pipe.is_open || pipe.is_reset {
                return Poll::Ready(pipe.is_open);
            }
            pipe.reader = Some(cx.waker().clone());
            Poll::Pending
        });
        if answer.await { Ok(stream) } else { Err(ErrorKind::ConnectionRefused.into()) }
    }
}

impl AsyncRead for SimStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut network = self.network.lock();
        let pipe = network.pipe(self.inbound);
        if pipe.received.is_empty() && !pipe.is_finished {
            if pipe.is_reset {
                return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
            }
            pipe.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        while let Some(bytes) = pipe.received.front_mut().filter(|_| buffer.remaining() > 0) {
            let part = bytes.split_to(bytes.len().min(buffer.remaining()));
            buffer.put_slice(&part);
            pipe.unread_bytes -= part.len();
            pipe.received.pop_front_if(|bytes| bytes.is_empty());
        }
        wake(&mut pipe.writer);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for SimStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut network = self.network.lock();
        if network.pipe(self.inbound).is_reset {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        let pipe = network.pipe(self.inbound.back());
        if pipe.unread_bytes >= WINDOW {
            pipe.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let taken = &bytes[..bytes.len().min(WINDOW - pipe.unread_bytes)];
        let link = (pipe.from, pipe.to);
        // On a narrow link, the start of a long write arrives well before its end.
        let is_narrow = network.link_faults.get(&link).is_some_and(|it| it.rate.is_some());
        for segment in taken.chunks(if is_narrow { NARROW_SEGMENT_BYTES } else { WINDOW }) {
            network.send(self.inbound.back(), Segment::Data(Bytes::copy_from_slice(segment)));
        }
        Poll::Ready(Ok(taken.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.network.lock().send(self.inbound.back(), Segment::Finish);
        Poll::Ready(Ok(()))
    }
}

impl Drop for SimStream {
    fn drop(&mut self) {
        self.network.lock().close(self.inbound);
    }
}
