//! The stream of a node's events.
