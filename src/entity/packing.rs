//! Packs the state that an actor hands over, with its version.
//!
//! Version 1 is the bare value. Any other has `MARK` and the version, in four big-endian bytes, first.

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::{Stored, durable::encode_old};
use crate::{
    actor::{Async, AsyncActor},
    codec::{self, BoxError, value},
};

/// No encoded value starts with it.
const MARK: u8 = 0xFF;

/// State that outlives a planned move, such as a live game or session. It does not outlive a
/// crash or passivation. Turn it on with [`ShardedSpec::hand_over`](super::ShardedSpec::hand_over).
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot hand over its state",
    note = "implement `HandOver` for the actor, or leave out `.hand_over()`"
)]
pub trait HandOver {
    /// What is passed on: it may be of any size, and hold addresses.
    type State: Serialize + DeserializeOwned;

    /// Passed on with the state. Raise it at every change of that type, even for a new field,
    /// which older code would lose. Moves to a node that knows only a lower one wait for its
    /// upgrade, unless [`HandOver::downgrade`] gives an older form.
    const VERSION: u32 = 1;

    /// Called after the last message and before the stop hooks. With `None` no successor is
    /// started until a message comes.
    fn hand_over(&mut self) -> Option<Self::State>;

    /// Called on the successor, fresh from the factory, before its start hook.
    fn take_over(&mut self, state: Self::State);

    /// Reads a state of an earlier version; by default as it is.
    ///
    /// # Errors
    /// If it cannot be read. That is counted as a lost state, and the successor starts afresh.
    fn upgrade(old: Stored<'_>) -> Result<Self::State, BoxError> {
        old.decode()
    }

    /// An earlier version, and the state in that version's form, to be passed on in its place.
    /// Nodes of the earlier release can then take it over, and that release can come back.
    ///
    /// Give `None` for a state that [`HandOver::upgrade`] would not get back from the old form.
    fn downgrade(_state: &Self::State) -> Option<(u32, impl Serialize)> {
        None::<(u32, ())>
    }
}

impl<T: AsyncActor + HandOver> HandOver for Async<T> {
    type State = T::State;

    const VERSION: u32 = T::VERSION;

    fn hand_over(&mut self) -> Option<T::State> {
        self.state_mut()?.hand_over()
    }

    fn take_over(&mut self, state: T::State) {
        if let Some(actor) = self.state_mut() {
            actor.take_over(state);
        }
    }

    fn upgrade(old: Stored<'_>) -> Result<Self::State, BoxError> {
        T::upgrade(old)
    }

    fn downgrade(state: &Self::State) -> Option<(u32, impl Serialize)> {
        T::downgrade(state)
    }
}

/// [`HandOver`], with the state's type erased.
pub(super) struct StateCodec<A> {
    pub(super) version: u32,
    pub(super) pack: fn(&mut A) -> Result<Option<Bytes>, codec::Error>,
    pub(super) unpack: fn(&mut A, &[u8]) -> Result<(), codec::Error>,
}

impl<A: HandOver> StateCodec<A> {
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
