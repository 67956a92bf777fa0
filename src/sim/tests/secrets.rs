//! The cluster secret, and its rotation.
