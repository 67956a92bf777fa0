//! Trace context across actors and nodes.
