//! The state of the network between the nodes, and what it does to a packet.

use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::sim::{
    names::Link,
    plan::{ActiveFaults, FaultEffect},
    scenario::Topology,
};

/// Loopback and the proxy take about this long by themselves, and timers are no finer.
const OWN_ROUND_TRIP: Duration = Duration::from_millis(2);

/// Linux's shortest retransmission timeout. It doubles with each further loss.
const RETRANSMISSION: Duration = Duration::from_millis(200);

/// After this many losses in a row a segment arrives, 12.6 s late.
const LOSSES_MAX: u32 = 6;

pub(super) struct Links {
    topology: Topology,
    pub(super) active: watch::Sender<ActiveFaults>,
    rng: Mutex<Rng>,
}

impl Links {
    pub(super) fn new(topology: Topology, seed: u64) -> Self {
        let rng = Mutex::new(Rng::with_seed(seed));
        Self { topology, active: watch::Sender::default(), rng }
    }

    /// Returns once `link` is not cut.
    pub(super) async fn open(&self, link: Link) {
        let _ = self.active.subscribe().wait_for(|active| !is_cut(active, link)).await;
    }

    /// How long a datagram takes, unless it is lost.
    pub(super) fn datagram(&self, link: Link) -> Option<Duration> {
        let is_cut = is_cut(&self.active.borrow(), link);
        (!is_cut && !self.loses(link)).then(|| self.delay(link))
    }

    /// How long a piece of a stream takes. TCP turns a loss into a delay.
    pub(super) fn segment(&self, link: Link) -> Duration {
        let losses = (0..LOSSES_MAX).take_while(|_| self.loses(link)).count();
        self.delay(link) + RETRANSMISSION * ((1 << losses) - 1)
    }

    /// A cut is no loss: it holds a stream's bytes until it ends, and no longer.
    fn loses(&self, link: Link) -> bool {
        let active = self.active.borrow();
        let loss = active.links.get(&link).map_or(0.0, |fault| fault.loss);
        !is_cut(&active, link) && self.rng.lock().f64() < loss
    }

    fn delay(&self, link @ (from, to): Link) -> Duration {
        let distance = self.topology.round_trip(from, to).saturating_sub(OWN_ROUND_TRIP) / 2;
        let fault = self.active.borrow().links.get(&link).copied().unwrap_or_default();
        distance + fault.delay + fault.reorder.mul_f64(self.rng.lock().f64())
    }
}

/// A machine without power does not even close its connections.
fn is_cut(active: &ActiveFaults, link: Link) -> bool {
    active.iter().any(|fault| match fault.effect {
        FaultEffect::Cut => fault.links.contains(&link),
        FaultEffect::PowerLoss => fault.nodes.contains(&link.0) || fault.nodes.contains(&link.1),
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::sim::{
        Scenario,
        plan::{Fault, FaultEdge, RunPlan},
    };

    fn under(fault: &str) -> (Links, Fault) {
        let text = format!("duration = '9s'\nfault = [{{at = '1s', nodes = ['a'], {fault}}}]");
        let fault = RunPlan::new(&Scenario::parse("test", &text, &[]).unwrap(), 1).faults.remove(0);
        let links = Links::new(Topology::default(), 1);
        links.active.send_modify(|active| active.apply(0, &fault, FaultEdge::Begin));
        (links, fault)
    }

    #[test]
    fn a_cut_stops_gossip_and_streams_on_its_own_links_until_it_ends() {
        for (fault, open) in [
            ("kind = 'partition'", [false, false, false, true]),
            ("kind = 'power_loss'", [false, false, false, true]),
            ("kind = 'one_way'", [false, true, false, true]),
            ("kind = 'cut_link', to = ['b']", [false, false, true, true]),
        ] {
            let (links, fault) = under(fault);
            let pairs = [(0, 1), (1, 0), (0, 2), (1, 2)];
            assert_eq!(pairs.map(|link| links.datagram(link).is_some()), open, "{fault}");
            assert_eq!(pairs.map(|link| links.open(link).now_or_never().is_some()), open);
            links.active.send_modify(|active| active.apply(0, &fault, FaultEdge::End));
            assert_eq!(pairs.map(|link| links.datagram(link)), [Some(Duration::ZERO); 4]);
        }
    }

    #[test]
    fn loss_drops_gossip_and_delays_streams() {
        let (links, _) = under("kind = 'loss', percent = 25");
        let lost = (0..1000).filter(|_| links.datagram((0, 1)).is_none()).count();
        let late = (0..1000).filter(|_| links.segment((0, 1)) >= RETRANSMISSION).count();
        assert!((200..300).contains(&lost) && (200..300).contains(&late), "{lost} {late}");
        let (links, _) = under("kind = 'delay', by = '70ms'");
        assert_eq!([(1, 0), (1, 2)].map(|link| links.segment(link).as_millis()), [70, 0]);
    }
}
