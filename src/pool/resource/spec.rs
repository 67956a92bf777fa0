//! The description of a resource pool.

use std::{fmt, time::Duration};

use super::Error;

/// A host has no more ports to connect from: a larger bound is a slip.
const SIZE_MAX: usize = 65_536;

/// As for an actor. Names are repeated in logs, decisions and metrics.
const NAME_BYTES_MAX: usize = 255;

/// Longer than any wait that is meant, and far from overflowing a clock.
const SPAN_MAX: Duration = Duration::from_secs(24 * 60 * 60);

/// An existing pool, with the sizes that it may have and how it is checked.
#[must_use]
pub struct ResourceSpec<S> {
    pub(super) source: S,
    pub(super) settings: ResourceSettings,
}

#[derive(Debug)]
pub(super) struct ResourceSettings {
    pub(super) name: String,
    pub(super) min: usize,
    pub(super) max: usize,
    pub(super) queue: usize,
    pub(super) timeout: Duration,
    pub(super) check_every: Duration,
    pub(super) check_timeout: Duration,
}

impl<S> ResourceSpec<S> {
    /// The name must be unique among the node's resource pools.
    pub fn new(name: impl AsRef<str>, source: S) -> Self {
        let settings = ResourceSettings {
            name: name.as_ref().into(),
            min: 1,
            max: 16,
            queue: 1024,
            timeout: Duration::from_secs(5),
            check_every: Duration::from_secs(1),
            check_timeout: Duration::from_secs(2),
        };
        Self { source, settings }
    }

    /// The bounds of its size: 1 to 16. It starts at `min`, whatever size the source had.
    pub fn size(mut self, min: usize, max: usize) -> Self {
        self.settings.min = min;
        self.settings.max = max;
        self
    }

    /// How many callers may wait for a resource: 1,024. More are refused at once.
    pub fn queue(mut self, callers: usize) -> Self {
        self.settings.queue = callers;
        self
    }

    /// How long a checkout may take, waiting and connecting together: 5 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// The time between two health checks: 1 s.
    pub fn check_every(mut self, interval: Duration) -> Self {
        self.settings.check_every = interval;
        self
    }

    /// How long a health check may take before it counts as failed: 2 s.
    pub fn check_timeout(mut self, timeout: Duration) -> Self {
        self.settings.check_timeout = timeout;
        self
    }
}

impl ResourceSettings {
    pub(super) fn check(&self) -> Result<(), Error> {
        let Self { min, max, .. } = *self;
        let spans = [
            ("timeout", self.timeout),
            ("check_every", self.check_every),
            ("check_timeout", self.check_timeout),
        ];
        let bad_span = spans.iter().find(|(_, span)| span.is_zero() || *span > SPAN_MAX);
        let rule = if !(1..=NAME_BYTES_MAX).contains(&self.name.len()) {
            format!("a name has 1 to {NAME_BYTES_MAX} bytes")
        } else if min < 1 || min > max || max > SIZE_MAX {
            format!("its sizes are {min} to {max}, and it needs 1 <= min <= max <= {SIZE_MAX}")
        } else if let Some((setting, _)) = bad_span {
            format!("`{setting}` must be more than zero, and at most a day")
        } else {
            return Ok(());
        };
        let name: String = self.name.chars().take(NAME_BYTES_MAX).collect();
        Err(Error::Invalid(format!("resource pool {name:?} cannot work: {rule}")))
    }
}

impl<S> fmt::Debug for ResourceSpec<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ResourceSpec").field(&self.settings).finish()
    }
}
