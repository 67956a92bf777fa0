//! The record layer: a stream whose bytes travel sealed under the keys of a Noise handshake.
//!
//! A record is a 16-bit length and one Noise transport message. Each direction copies its bytes
//! once, into the buffer where they are then sealed or opened in place. Buffers grow with the
//! traffic up to a bound, and are used again.

use std::{
    io,
    ops::Range,
    pin::Pin,
    task::{Context, Poll, ready},
};

use snow::{HandshakeState, TransportState};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::receive_buffer::Buffer;
use crate::env::Stream;

const LENGTH_BYTES: usize = 2;
const TAG_BYTES: usize = 16;

/// With its tag this fits the room that a receive buffer always has, so a record is opened right there.
pub(super) const CONTENT_BYTES_MAX: usize = 31 * 1024;

const RECORD_BYTES_MAX: usize = LENGTH_BYTES + CONTENT_BYTES_MAX + TAG_BYTES;

/// What one system call moves at most: about a connection's turn.
const RECORDS_AT_ONCE: usize = 3;

/// Enough for a handshake, and for a link that only pings.
const FIRST_READ_BYTES: usize = 1024;

/// A key seals at most 2 GiB, far less than AES-GCM can bear.
pub(super) const RECORDS_PER_KEY: u64 = 1 << 16;

/// What is written leaves at the next write or flush.
pub(super) struct EncryptedStream<S> {
    stream: S,
    noise: TransportState,
    /// Records from the stream.
    incoming: Buffer,
    /// Content that was opened for a reader with too little room.
    opened: Buffer,
    /// Records for the stream.
    outgoing: Buffer,
}

pub(super) fn seal<S: Stream>(stream: S, noise: HandshakeState) -> EncryptedStream<S> {
    EncryptedStream {
        stream,
        noise: noise.into_transport_mode().expect("both messages have passed"),
        incoming: Buffer::default(),
        opened: Buffer::default(),
        outgoing: Buffer::default(),
    }
}

impl<S: Stream> EncryptedStream<S> {
    /// Where the next record's message is in `incoming`, once it is whole. `None` at the end.
    fn poll_record(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Range<usize>>>> {
        loop {
            let incoming = &mut self.incoming;
            if let Some((&length, rest)) = incoming.held().split_first_chunk() {
                let length = usize::from(u16::from_le_bytes(length));
                if !(TAG_BYTES + 1..=TAG_BYTES + CONTENT_BYTES_MAX).contains(&length) {
                    return Poll::Ready(Err(forged()));
                }
                if rest.len() >= length {
                    let start = incoming.held.start + LENGTH_BYTES;
                    incoming.held.start = start + length;
                    return Poll::Ready(Ok(Some(start..start + length)));
                }
            }
            // Grows only when the last read filled it, so a length alone claims no memory.
            let size = match incoming.bytes.len() {
                size if incoming.held.end < size => size,
                size => (size * 2).clamp(FIRST_READ_BYTES, RECORDS_AT_ONCE * RECORD_BYTES_MAX),
            };
            let wanted = size - incoming.held.len();
            let mut room = ReadBuf::new(incoming.room(wanted));
            ready!(Pin::new(&mut self.stream).poll_read(cx, &mut room))?;
            match room.filled().len() {
                0 => return Poll::Ready(Ok(None)),
                read => incoming.held.end += read,
            }
        }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.outgoing.held.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, self.outgoing.held()))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.outgoing.held.start += written,
            }
        }
        Poll::Ready(Ok(()))
    }
}

/// `to` must have room for the tag as well, or snow allocates.
fn open(noise: &mut TransportState, message: &[u8], to: &mut [u8]) -> io::Result<usize> {
    let length = noise.read_message(message, to).map_err(|_| forged())?;
    if noise.receiving_nonce().is_multiple_of(RECORDS_PER_KEY) {
        noise.rekey_incoming();
    }
    Ok(length)
}

fn forged() -> io::Error {
    let cause = "a record is not authentic: it was damaged, forged or replayed on its way";
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

impl<S: Stream> AsyncRead for EncryptedStream<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        to: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.opened.held.is_empty() {
            let Some(at) = ready!(this.poll_record(cx))? else { return Poll::Ready(Ok(())) };
            let message = &this.incoming.bytes[at];
            if to.remaining() >= message.len() {
                let room = to.initialize_unfilled_to(message.len());
                let length = open(&mut this.noise, message, room)?;
                to.advance(length);
                return Poll::Ready(Ok(()));
            }
            let length = open(&mut this.noise, message, this.opened.room(message.len()))?;
            this.opened.held.end += length;
        }
        let length = this.opened.held.len().min(to.remaining());
        to.put_slice(&this.opened.held()[..length]);
        this.opened.held.start += length;
        Poll::Ready(Ok(()))
    }
}

impl<S: Stream> AsyncWrite for EncryptedStream<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        ready!(this.poll_send(cx))?;
        let taken = bytes.len().min(RECORDS_AT_ONCE * CONTENT_BYTES_MAX);
        for content in bytes[..taken].chunks(CONTENT_BYTES_MAX) {
            let room = this.outgoing.room(LENGTH_BYTES + content.len() + TAG_BYTES);
            let (header, message) = room.split_at_mut(LENGTH_BYTES);
            let length = this.noise.write_message(content, message).map_err(io::Error::other)?;
            header.copy_from_slice(&(length as u16).to_le_bytes());
            this.outgoing.held.end += LENGTH_BYTES + length;
            if this.noise.sending_nonce().is_multiple_of(RECORDS_PER_KEY) {
                this.noise.rekey_outgoing();
            }
        }
        Poll::Ready(Ok(taken))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        ready!(this.poll_send(cx))?;
        Pin::new(&mut this.stream).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        ready!(this.poll_send(cx))?;
        Pin::new(&mut this.stream).poll_shutdown(cx)
    }
}
