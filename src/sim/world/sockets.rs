//! A process's handles to the simulated network.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    io::{self, ErrorKind},
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, Waker},
};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{
    Network,
    network::{Port, Queue},
    pipe::{PipeId, Segment, WINDOW},
};
use crate::env::{Datagrams, Listener, Stream};

/// The first port that the system hands out.
const EPHEMERAL: u16 = 49_152;

fn bind<T>(bound: &mut BTreeMap<Port, Queue<T>>, machine: usize, port: u16) -> io::Result<Port> {
    let wanted = if port == 0 { EPHEMERAL..=u16::MAX } else { port..=port };
    let free = wanted.map(|port| (machine, port)).find(|port| !bound.contains_key(port));
    let port = free.ok_or(ErrorKind::AddrInUse)?;
    bound.insert(port, Queue::new());
    Ok(port)
}

fn next<T>(bound: &mut BTreeMap<Port, Queue<T>>, port: Port, cx: &Context<'_>) -> Poll<T> {
    let queue = bound.get_mut(&port).expect("a socket keeps its port");
    let item = queue.items.pop_front();
    if item.is_none() {
        queue.reader = Some(cx.waker().clone());
    }
    item.map_or(Poll::Pending, Poll::Ready)
}

pub(super) struct SimDatagrams(Network, Port);

impl SimDatagrams {
    pub(super) fn bind(network: &Network, machine: usize, port: u16) -> io::Result<Self> {
        let port = bind(&mut network.lock().inboxes, machine, port)?;
        Ok(Self(network.clone(), port))
    }
}

#[async_trait]
impl Datagrams for SimDatagrams {
    async fn send_to(&self, datagram: &[u8], to: SocketAddr) -> io::Result<()> {
        let mut network = self.0.lock();
        if let Some(to) = network.port_of(to) {
            network.send_datagram(self.1, to, datagram);
        }
        Ok(())
    }

    async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let (bytes, from) = poll_fn(|cx| next(&mut self.0.lock().inboxes, self.1, cx)).await;
        let size = bytes.len().min(buffer.len());
        buffer[..size].copy_from_slice(&bytes[..size]);
        Ok((size, self.0.lock().address_of(from)))
    }
}

impl Drop for SimDatagrams {
    fn drop(&mut self) {
        self.0.lock().inboxes.remove(&self.1);
    }
}

pub(super) struct SimListener(Network, Port);

impl SimListener {
    pub(super) fn bind(network: &Network, machine: usize, port: u16) -> io::Result<Self> {
        let port = bind(&mut network.lock().listeners, machine, port)?;
        Ok(Self(network.clone(), port))
    }
}

#[async_trait]
impl Listener for SimListener {
    async fn accept(&self) -> io::Result<(Box<dyn Stream>, SocketAddr)> {
        let inbound = poll_fn(|cx| next(&mut self.0.lock().listeners, self.1, cx)).await;
        let from = (self.0.lock().pipe(inbound).from, EPHEMERAL | (inbound.0 / 2) as u16);
        let from = self.0.lock().address_of(from);
        Ok((Box::new(SimStream { network: self.0.clone(), inbound }), from))
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        Ok(self.0.lock().address_of(self.1))
    }
}

impl Drop for SimListener {
    fn drop(&mut self) {
        let mut network = self.0.lock();
        let waiting = network.listeners.remove(&self.1).into_iter().flat_map(|it| it.items);
        waiting.for_each(|inbound| network.close(inbound));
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
        pipe.writer.take().into_iter().for_each(Waker::wake);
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
        if !taken.is_empty() {
            network.send(self.inbound.back(), Segment::Data(Bytes::copy_from_slice(taken)));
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
