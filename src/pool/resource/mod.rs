//! Resource pools.
