//! The names of the series in a history.

pub(super) const LOAD: &str = "load";
pub(super) const CPU: &str = "cpu";
pub(crate) const MEMORY: &str = "memory";
pub(super) const ACTORS: &str = "actors";

/// Each comes before a pool's name.
pub(super) const POOL: &str = "pool:";
pub(super) const RESOURCE: &str = "resource:";

/// Keeps a day's record within a few kilobytes, and a plan within seconds, even if an application
/// makes up names for its pools as it runs.
pub(super) const MEASURES_MAX: usize = 24;

pub(super) fn is_known(name: &str) -> bool {
    [LOAD, CPU, MEMORY, ACTORS].contains(&name) || is_pool(name)
}

pub(super) fn is_pool(name: &str) -> bool {
    name.starts_with(POOL) || name.starts_with(RESOURCE)
}

/// The share of a limit that a plan counts on: where the architect by default asks for more.
pub(super) fn usable_share(name: &str) -> f64 {
    match name {
        CPU => 0.85,
        MEMORY => 0.8,
        _ if is_pool(name) => 0.9,
        _ => 1.0,
    }
}
