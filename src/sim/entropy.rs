//! Takes over the randomness that does not pass through a node's own source: the order of hash
//! maps, and the choices of dependencies.

use std::{cell::Cell, fs::File, io::Read};

thread_local! {
    /// `None` on threads that run no simulation.
    static STATE: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Makes a binary's simulations replay exactly. Write it once, at the top of a simulator binary,
/// and never in a server.
///
/// It replaces the C library's `getrandom`, so that a simulation's thread draws from its seed.
/// Other threads still get the operating system's randomness. It does nothing except on Linux.
#[macro_export]
macro_rules! replayable {
    () => {
        #[cfg(target_os = "linux")]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, _flags: u32) -> isize {
            if length == 0 {
                return 0;
            }
            // SAFETY: by the contract of `getrandom`, `buffer` is `length` writable bytes that
            // nothing else uses during the call. They are initialised before they are lent.
            let buffer = unsafe {
                buffer.write_bytes(0, length);
                ::std::slice::from_raw_parts_mut(buffer, length)
            };
            if $crate::sim::fill_entropy(buffer) { length as isize } else { -1 }
        }
    };
}

// Or the order of a hash map, or gossip's choice of a peer, would give one seed's story several ends.
#[cfg(test)]
replayable!();

/// For [`replayable!`](crate::replayable) alone.
pub fn fill_entropy(buffer: &mut [u8]) -> bool {
    let Some(state) = STATE.get() else {
        return File::open("/dev/urandom").and_then(|mut it| it.read_exact(buffer)).is_ok();
    };
    let mut rng = fastrand::Rng::with_seed(state);
    rng.fill(buffer);
    STATE.set(Some(rng.get_seed()));
    true
}

/// Must come first on a new thread. Returns whether the binary is replayable.
pub(super) fn seed_thread(seed: u64) -> bool {
    STATE.set(Some(seed));
    // A thread's first hasher draws the keys of all later ones.
    let _ = std::hash::RandomState::new();
    STATE.get() != Some(seed)
}
