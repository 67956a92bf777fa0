//! Buffers that spare small messages the allocator. Its cost is highest for them, since they are
//! made on one thread and freed on another.

use std::cell::{Cell, RefCell};

use bytes::{Bytes, BytesMut};

/// What a kept slice can pin.
const BLOCK_BYTES: usize = 2048;

/// Longer ones get memory of their own.
const SHARED_BYTES_MAX: usize = BLOCK_BYTES / 4;

/// A buffer that has grown past this is handed over instead of copied, and so not kept.
const KEPT_BYTES_MAX: usize = 16 * 1024;

thread_local! {
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    static BLOCK: RefCell<BytesMut> = RefCell::default();
}

/// A copy that is about to be sent or handled. It may share its memory with others of that kind.
#[inline]
pub(crate) fn copy_transient(bytes: &[u8]) -> Bytes {
    let shared = |block: &RefCell<BytesMut>| {
        let block = &mut *block.borrow_mut();
        if block.capacity() < bytes.len() {
            *block = BytesMut::with_capacity(BLOCK_BYTES);
        }
        block.extend_from_slice(bytes);
        block.split().freeze()
    };
    // An answer may be sent while its thread ends.
    let shared = (bytes.len() <= SHARED_BYTES_MAX).then(|| BLOCK.try_with(shared).ok());
    shared.flatten().unwrap_or_else(|| Bytes::copy_from_slice(bytes))
}

/// An empty buffer to encode into, which [`finish`] takes back.
pub(super) fn buffer() -> Vec<u8> {
    SCRATCH.try_with(Cell::take).unwrap_or_default()
}

/// The content of `buffer`, as `copy` takes it out of there.
pub(super) fn finish(mut buffer: Vec<u8>, copy: CopyOut) -> Bytes {
    if buffer.len() > KEPT_BYTES_MAX {
        return buffer.into();
    }
    let bytes = copy(&buffer);
    buffer.clear();
    let _ = SCRATCH.try_with(|scratch| scratch.set(buffer));
    bytes
}

/// [`copy_transient`] for bytes that are soon dropped, and `Bytes::copy_from_slice` for others.
pub(super) type CopyOut = fn(&[u8]) -> Bytes;
