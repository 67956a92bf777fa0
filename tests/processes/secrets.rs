//! The cluster secret between real nodes.
