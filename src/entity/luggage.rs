//! Packs the state that an actor hands over, with its version.
//!
//! Version 1 is the bare value. Any other has `MARK` and the version, in four big-endian bytes, first.

use bytes::Bytes;

use super::{HandOver, Stored, durable::encode_old};
use crate::codec::{self, value};

/// No encoded value starts with it.
const MARK: u8 = 0xFF;

/// [`HandOver`], with the state's type erased.
pub(super) struct Luggage<A> {
    pub(super) version: u32,
    pub(super) pack: fn(&mut A) -> Result<Option<Bytes>, codec::Error>,
    pub(super) unpack: fn(&mut A, &[u8]) -> Result<(), codec::Error>,
}

impl<A: HandOver> Luggage<A> {
    pub(super) fn new() -> Self {
        const { assert!(A::VERSION >= 1, "HandOver::VERSION starts at 1") };
        Self { version: A::VERSION, pack: pack::<A>, unpack: unpack::<A> }
    }
}

fn pack<A: HandOver>(actor: &mut A) -> Result<Option<Bytes>, codec::Error> {
    let Some(state) = actor.hand_over() else { return Ok(None) };
    let old = encode_old(A::downgrade(&state), A::VERSION, A::upgrade, usize::MAX)?;
    let (version, bytes) = match old {
        Some(old) => old,
        None => (A::VERSION, value::encode(&state)?),
    };
    if version == 1 {
        return Ok(Some(bytes));
    }
    let mut packed = vec![MARK];
    packed.extend_from_slice(&version.to_be_bytes());
    packed.extend_from_slice(&bytes);
    Ok(Some(packed.into()))
}

fn unpack<A: HandOver>(actor: &mut A, packed: &[u8]) -> Result<(), codec::Error> {
    let state = contents(packed).read(A::VERSION, A::upgrade).map_err(codec::Error::new)?;
    actor.take_over(state);
    Ok(())
}

pub(super) fn contents(packed: &[u8]) -> Stored<'_> {
    match packed {
        [MARK, a, b, c, d, bytes @ ..] => {
            Stored { version: u32::from_be_bytes([*a, *b, *c, *d]), bytes }
        }
        bytes => Stored { version: 1, bytes },
    }
}
