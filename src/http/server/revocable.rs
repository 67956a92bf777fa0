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

/// Plain or TLS. As a trait object, so that hyper's connection is compiled once.
pub(super) trait Stream: AsyncRead + AsyncWrite + Send + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + 'static> Stream for S {}

pub(super) struct Revocable {
    stream: Pin<Box<dyn Stream>>,
    revoked: oneshot::Receiver<Infallible>,
}

impl Revocable {
    /// Reads and writes fail once the sender is dropped, and it is closed when the stream is dropped.
    pub(super) fn new(stream: impl Stream) -> (Self, oneshot::Sender<Infallible>) {
        let (grant, revoked) = oneshot::channel();
        (Self { stream: Box::pin(stream), revoked }, grant)
    }

    fn granted(&mut self) -> io::Result<Pin<&mut dyn Stream>> {
        match self.revoked.try_recv() {
            Err(TryRecvError::Empty) => Ok(self.stream.as_mut()),
            Err(TryRecvError::Closed) => Err(stopped()),
        }
    }
}

fn stopped() -> io::Error {
    io::Error::new(ErrorKind::ConnectionAborted, "the server has stopped")
}

impl AsyncRead for Revocable {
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

impl AsyncWrite for Revocable {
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
