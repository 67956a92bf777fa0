//! Metrics, logs and the health check.
