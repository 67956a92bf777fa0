//! The bounds on names, messages and subscriptions.

/// As much as a mailbox of the default size.
pub(super) const CAPACITY_DEFAULT: usize = 1024;

/// Bounds the bookkeeping of tiny messages, which [`QUEUE_BYTES_MAX`] hardly does.
pub(super) const CAPACITY_MAX: usize = 1024 * 1024;

/// What a subscriber that never reads can pin, whatever the size of the messages.
pub(super) const QUEUE_BYTES_MAX: usize = 16 * 1024 * 1024;

/// A name travels with every publication, and every node keeps the names that its peers want.
pub(super) const NAME_BYTES_MAX: usize = 256;

/// A subscription's queue holds at least sixteen of the largest messages.
pub(super) const MESSAGE_BYTES_MAX: usize = QUEUE_BYTES_MAX / 16;

/// On one node. This also bounds the names that each peer keeps for it.
pub(super) const SUBSCRIPTIONS_MAX: usize = 1_000_000;
