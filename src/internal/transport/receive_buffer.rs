//! Turns a link's bytes back into messages.

use std::ops::Range;

use bytes::Bytes;

use super::{
    LinkService, MESSAGE_BYTES_MAX,
    frame::{CHUNK_BYTES_MAX, Frame, REASSEMBLY_BYTES_MAX, SLOTS},
};
use crate::{codec::Error, ids::ClusterId};

/// One read takes a thousand small messages, and an unfinished frame leaves room for the next.
const BUFFER_BYTES: usize = 2 * CHUNK_BYTES_MAX;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Incoming {
    Message(LinkService, Bytes),
    Cluster(ClusterId),
}

/// Bytes that are added at one end and taken from the other.
#[derive(Default)]
pub(super) struct Buffer {
    pub(super) bytes: Vec<u8>,
    /// The part that is yet to be passed on.
    pub(super) held: Range<usize>,
}

impl Buffer {
    pub(super) fn held(&self) -> &[u8] {
        &self.bytes[self.held.clone()]
    }

    /// All the room after what is held, and at least `bytes`.
    pub(super) fn room(&mut self, bytes: usize) -> &mut [u8] {
        if self.held.start > 0 {
            self.bytes.copy_within(self.held.clone(), 0);
            self.held = 0..self.held.len();
        }
        if self.bytes.len() < self.held.end + bytes {
            self.bytes.resize(self.held.end + bytes, 0);
        }
        &mut self.bytes[self.held.end..]
    }
}

pub(super) struct ReceiveBuffer {
    buffer: Buffer,
    slots: [Option<PartialMessage>; SLOTS],
}

struct PartialMessage {
    service: LinkService,
    length: usize,
    bytes: Vec<u8>,
}

impl ReceiveBuffer {
    pub(super) fn new() -> Self {
        let buffer = Buffer { bytes: vec![0; BUFFER_BYTES], held: 0..0 };
        Self { buffer, slots: Default::default() }
    }

    /// Where to read to. Never empty once [`Self::next`] has returned `None`.
    pub(super) fn space(&mut self) -> &mut [u8] {
        self.buffer.room(0)
    }

    pub(super) fn filled(&mut self, bytes: usize) {
        self.buffer.held.end += bytes;
    }

    pub(super) fn next(&mut self) -> Result<Option<Incoming>, Error> {
        let Buffer { bytes, held } = &mut self.buffer;
        while let Some((frame, size)) = Frame::read(&bytes[held.clone()])? {
            held.start += size;
            let incoming = match frame {
                Frame::Ping => None,
                Frame::Cluster(cluster) => Some(Incoming::Cluster(cluster)),
                // A copy, because a slice that a receiver kept would pin the whole buffer.
                Frame::Whole(service, bytes) => {
                    Some(Incoming::Message(service, crate::codec::copy_transient(bytes)))
                }
                Frame::Begin { slot, service, length } => {
                    begin(&mut self.slots, slot, service, length as usize)?;
                    None
                }
                Frame::Chunk { slot, bytes } => extend(&mut self.slots, slot, bytes)?,
            };
            if incoming.is_some() {
                return Ok(incoming);
            }
        }
        Ok(None)
    }
}

fn begin(
    slots: &mut [Option<PartialMessage>],
    slot: u8,
    service: LinkService,
    length: usize,
) -> Result<(), Error> {
    if length > MESSAGE_BYTES_MAX {
        return Err(Error::new(format!(
            "a message of {length} bytes, over the limit of {MESSAGE_BYTES_MAX}"
        )));
    }
    let reserved: usize = slots.iter().flatten().map(|partial| partial.length).sum();
    if reserved + length > REASSEMBLY_BYTES_MAX {
        return Err(Error::new(format!(
            "unfinished messages of over {REASSEMBLY_BYTES_MAX} bytes"
        )));
    }
    let Some(free @ None) = slots.get_mut(usize::from(slot)) else {
        return Err(Error::new(format!("a message begins in slot {slot}, which is not free")));
    };
    *free = Some(PartialMessage { service, length, bytes: Vec::with_capacity(length) });
    Ok(())
}

fn extend(
    slots: &mut [Option<PartialMessage>],
    slot: u8,
    chunk: &[u8],
) -> Result<Option<Incoming>, Error> {
    let slot = usize::from(slot);
    let Some(Some(partial)) = slots.get_mut(slot) else {
        return Err(Error::new(format!("a chunk for slot {slot}, where no message began")));
    };
    if partial.bytes.len() + chunk.len() > partial.length {
        return Err(Error::new("a message is longer than announced"));
    }
    partial.bytes.extend_from_slice(chunk);
    let whole = slots[slot].take_if(|partial| partial.bytes.len() == partial.length);
    Ok(whole.map(|whole| Incoming::Message(whole.service, whole.bytes.into())))
}
