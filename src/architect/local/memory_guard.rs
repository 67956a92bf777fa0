//! Holds a node's activations to its memory limit. A flood fills memory in less time than the gate
//! takes to be sure of it, so this runs apart from the rules, and at the pace of the calls.

use std::{sync::Arc, time::Duration};

use bytesize::ByteSize;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    architect::{Action, Config, Mode},
    entity::MemoryLimits,
    env::Env,
    status::ObservedLayers,
};

/// Between turns while calls ask for room…
const TURN_GAP: Duration = Duration::from_millis(10);

/// …while memory is short, and between two questions to the system, which reads several files…
const SHORT_INTERVAL: Duration = Duration::from_millis(100);

/// …and while it is ample. Activations measure the process themselves as they start.
const AMPLE_INTERVAL: Duration = Duration::from_secs(1);

/// Giving memory back holds the allocator's locks. It is done at most this often…
const RELEASE_GAP: Duration = Duration::from_millis(500);

/// …and for at most a twentieth of the time.
const REST_PER_RELEASE: u32 = 20;

const LOG_GAP: Duration = Duration::from_secs(10);

/// The limits of a process that has `used` bytes. `None` if none is known.
pub(super) fn memory_limits(env: &dyn Env, config: &Config, used: u64) -> Option<MemoryLimits> {
    let system = env.spare_memory_bytes().map(|spare| used + spare);
    let available = system.into_iter().chain([config.memory_limit]).filter(|&it| it > 0).min()?;
    // Above the rule's own threshold, so that slow growth meets the rule's steps first.
    let share = config.memory + (1.0 - config.memory) / 4.0;
    Some(MemoryLimits { available, system, share })
}

/// Never ends, unless there can be no limit.
pub(crate) async fn guard_memory(node: Arc<ObservedLayers>, config: Config) {
    let env = &**node.actors.env();
    if config.memory_limit == 0 && env.is_simulated() {
        return;
    }
    let budget = node.entities.memory_budget();
    let mut shedder = node.entities.shedder(config.mode_of(Action::PassivateActors) == Mode::Apply);
    let mut log = ShortageLog::default();
    let mut limits = None;
    let mut next_question = Instant::now();
    let mut next_release = Instant::now();
    loop {
        let now = Instant::now();
        if now >= next_question {
            next_question = now + SHORT_INTERVAL;
            if env.memory_bytes() == 0 {
                budget.set_known_bytes(known_bytes(&node));
            }
            limits = memory_limits(env, &config, budget.used()).or(limits);
        }
        let mut interval = AMPLE_INTERVAL;
        if let Some(limits) = limits {
            if budget.used() as f64 > limits.available as f64 * config.memory {
                interval = SHORT_INTERVAL;
                if now >= next_release {
                    env.release_free_memory();
                    next_release = now + RELEASE_GAP.max(now.elapsed() * REST_PER_RELEASE);
                }
            }
            budget.set_limits(limits);
            shedder.step().await;
            log.write(&node, limits.available);
        }
        sleep(TURN_GAP).await;
        let _ = timeout(interval - TURN_GAP, budget.room_wanted()).await;
    }
}

/// What actors have reported, and what the caches hold.
fn known_bytes(node: &ObservedLayers) -> u64 {
    let reported: usize = node.actors.reported_sizes().iter().map(|it| it.bytes).sum();
    (reported + node.cache.status().bytes + node.cache.near_status().bytes) as u64
}

/// Writes what a shortage has cost since the last line.
#[derive(Default)]
struct ShortageLog {
    dropped: u64,
    refused: u64,
    written: Option<Instant>,
}

impl ShortageLog {
    fn write(&mut self, node: &ObservedLayers, available: u64) {
        let dropped = node.entities.dropped_states() - self.dropped;
        let refused = node.entities.refused_activations() - self.refused;
        if dropped + refused == 0 || self.written.is_some_and(|at| at.elapsed() < LOG_GAP) {
            return;
        }
        self.dropped += dropped;
        self.refused += refused;
        self.written = Some(Instant::now());
        tracing::warn!(
            dropped_states = dropped,
            refused_activations = refused,
            used = %ByteSize(node.entities.memory_budget().used()),
            available = %ByteSize(available),
            "memory is short: idle actors are stopped early and lose their states, or new ones are \
             refused; give the node more memory, or add a node"
        );
    }
}
