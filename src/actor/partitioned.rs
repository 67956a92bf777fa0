//! Partitioned supervisors.
