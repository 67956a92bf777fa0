//! Shuts out new incarnations while there are too many, so that a node that restarts in a loop
//! cannot end its healthy peers' gossip.

use crate::{collections::VecSet, ids::Generation, transport::is_client};

/// chitchat panics once its list of dead incarnations leaves under 16 KiB of a message, which
/// takes over 700 entries.
pub(super) const INCARNATIONS_MAX: usize = 600;

/// From this many on, no new client is heard, so that clients never crowd out a host that restarts.
const CLIENT_INCARNATIONS_MAX: usize = 450;

/// Who is heard while there are many incarnations.
pub(super) struct IncarnationFilter {
    known: VecSet<Generation>,
    has_room_for_hosts: bool,
}

impl IncarnationFilter {
    pub(super) fn among(listed: usize, known: impl FnOnce() -> VecSet<Generation>) -> Option<Self> {
        (listed >= CLIENT_INCARNATIONS_MAX)
            .then(|| Self { known: known(), has_room_for_hosts: listed < INCARNATIONS_MAX })
    }

    pub(super) fn contains(&self, generation: &Generation) -> bool {
        self.known.contains(generation) || (self.has_room_for_hosts && !is_client(*generation))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::membership::client_generation;

    #[test]
    fn new_clients_are_shut_out_before_new_hosts_are() {
        let host = Generation(1);
        let [known, new] = [2, 3].map(Generation).map(client_generation);
        let heard = |listed| {
            let filter = IncarnationFilter::among(listed, || [known].into());
            [host, known, new].map(|it| filter.as_ref().is_none_or(|all| all.contains(&it)))
        };
        assert_eq!(heard(CLIENT_INCARNATIONS_MAX - 1), [true, true, true]);
        assert_eq!(heard(CLIENT_INCARNATIONS_MAX), [true, true, false]);
        assert_eq!(heard(INCARNATIONS_MAX), [false, true, false]);
    }
}
