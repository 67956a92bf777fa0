//! Turns a link's bytes back into messages.

use bytes::Bytes;

use super::{
    MESSAGE_BYTES_MAX, Service,
    frame::{CHUNK_BYTES_MAX, Frame, REASSEMBLY_BYTES_MAX, SLOTS},
};
use crate::{codec::Error, ids::ClusterId};

/// One read takes a thousand small messages, and an unfinished frame leaves room for the next.
const BUFFER_BYTES: usize = 2 * CHUNK_BYTES_MAX;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Incoming {
    Message(Service, Bytes),
    Cluster(ClusterId),
}

pub(super) struct ReceiveBuffer {
    buffer: Box<[u8]>,
    /// `buffer[start..end]` has arrived and is not yet taken.
    start: usize,
    end: usize,
    slots: [Option<PartialMessage>; SLOTS],
}

struct PartialMessage {
    service: Service,
    length: usize,
    bytes: Vec<u8>,
}

impl ReceiveBuffer {
    pub(super) fn new() -> Self {
        Self { buffer: vec![0; BUFFER_BYTES].into(), start: 0, end: 0, slots: Default::default() }
    }

    /// Where to read to. Never empty once [`Self::next`] has returned `None`.
    pub(super) fn space(&mut self) -> &mut [u8] {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        &mut self.buffer[self.end..]
    }

    pub(super) fn filled(&mut self, bytes: usize) {
        self.end += bytes;
    }

    pub(super) fn next(&mut self) -> Result<Option<Incoming>, Error> {
        while let Some((frame, size)) = Frame::read(&self.buffer[self.start..self.end])? {
            self.start += size;
            let incoming = match frame {
                Frame::Ping => None,
                Frame::Cluster(cluster) => Some(Incoming::Cluster(cluster)),
                // A copy, because a slice that a receiver kept would pin the whole buffer.
                Frame::Whole(service, bytes) => {
                    Some(Incoming::Message(service, crate::codec::passing(bytes)))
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
    service: Service,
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
