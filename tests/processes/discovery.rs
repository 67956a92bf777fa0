//! Finding other nodes by name.
