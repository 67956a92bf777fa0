//! Servers behind one queue, with random arrivals and service times (M/M/c). Times are in seconds.

/// Work that arrives for some servers.
#[derive(Debug, Clone, Copy)]
pub(super) struct Demand {
    /// The servers that it keeps busy: the arrival rate times the service time.
    pub(super) load: f64,
    pub(super) service: f64,
}

impl Demand {
    /// The mean wait before service; infinite if the servers cannot keep up.
    pub(super) fn mean_wait(self, servers: usize) -> f64 {
        let chance = self.chances().nth(servers.saturating_sub(1)).map_or(1.0, |(_, it)| it);
        chance * self.service / (servers as f64 - self.load).max(0.0)
    }

    /// The wait after `span` seconds, from an empty queue. Near or over their capacity it is what
    /// the excess and chance have piled up by then.
    pub(super) fn wait_after(self, span: f64, servers: usize) -> f64 {
        let arrivals = self.load / self.service;
        let capacity = servers as f64 / self.service;
        let by_chance = (4.0 * arrivals * span / std::f64::consts::PI).sqrt();
        let queued = (arrivals - capacity).max(0.0) * span + by_chance;
        self.mean_wait(servers).min(queued / capacity)
    }

    /// The fewest servers, up to `most`, that are at most `occupancy` busy, and make only one job
    /// in twenty wait longer than `wait`.
    pub(super) fn servers(self, occupancy: f64, wait: f64, most: usize) -> usize {
        let is_enough = |&(servers, chance): &(usize, f64)| {
            let spare = servers as f64 - self.load;
            self.load <= servers as f64 * occupancy
                && chance * (-spare * wait / self.service).exp() <= 0.05
        };
        self.chances().take(most).find(is_enough).map_or(most, |(servers, _)| servers)
    }

    /// For one server and more, the chance that a job must wait: Erlang's C, by way of his B.
    fn chances(self) -> impl Iterator<Item = (usize, f64)> {
        (1..).scan(1.0, move |blocked: &mut f64, servers: usize| {
            *blocked = self.load * *blocked / (servers as f64 + self.load * *blocked);
            let occupancy = (self.load / servers as f64).min(1.0);
            Some((servers, *blocked / (1.0 - occupancy * (1.0 - *blocked))))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_agree_with_the_closed_forms_for_one_and_two_servers() {
        let wait = |load, servers| Demand { load, service: 2.0 }.mean_wait(servers);
        // S·ρ/(1 − ρ), and S·ρ²/(1 − ρ²).
        assert!((wait(0.8, 1) - 8.0).abs() < 1e-9 && (wait(1.0, 2) - 2.0 / 3.0).abs() < 1e-9);
        assert_eq!((wait(0.0, 1), wait(3.0, 3)), (0.0, f64::INFINITY));
    }

    #[test]
    fn small_pools_need_more_headroom_than_large_ones() {
        let servers = |load| Demand { load, service: 0.05 }.servers(0.9, 0.075, 10_000);
        assert_eq!([0.0, 1.0, 4.0, 900.0, 1e9].map(servers), [1, 3, 6, 1000, 10_000]);
    }
}
