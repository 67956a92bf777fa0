//! A stream that the server can still count and end after an upgrade has given it to a handler.

use std::{
    convert::Infallible,
    io::{self, ErrorKind, IoSlice},
    pin::Pin,
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::oneshot::{self, error::TryRecvError},
};

pub(super) struct Revocable<S> {
    stream: Pin<Box<S>>,
    revoked: oneshot::Receiver<Infallible>,
}

/// Once this is dropped, the stream's reads and writes fail.
pub(super) struct Grant(oneshot::Sender<Infallible>);

impl Grant {
    /// Waits until the stream is dropped.
    pub(super) async fn released(&mut self) {
        self.0.closed().await;
    }
}

impl<S> Revocable<S> {
    pub(super) fn new(stream: S) -> (Self, Grant) {
        let (grant, revoked) = oneshot::channel();
        (Self { stream: Box::pin(stream), revoked }, Grant(grant))
    }

    fn granted(&mut self) -> io::Result<Pin<&mut S>> {
        match self.revoked.try_recv() {
            Err(TryRecvError::Empty) => Ok(self.stream.as_mut()),
            Err(TryRecvError::Closed) => Err(stopped()),
        }
    }
}

fn stopped() -> io::Error {
    io::Error::new(ErrorKind::ConnectionAborted, "the server has stopped")
}

impl<S: AsyncRead> AsyncRead for Revocable<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = self.granted()?.poll_read(cx, buffer);
        // Only a reader needs waking: a write that waits has a timeout.
        if read.is_pending() && Pin::new(&mut self.revoked).poll(cx).is_ready() {
            return Poll::Ready(Err(stopped()));
        }
        read
    }
}

impl<S: AsyncWrite> AsyncWrite for Revocable<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.granted()?.poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.granted()?.poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_shutdown(cx)
    }
}
