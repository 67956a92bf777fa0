//! Nodes of two application versions in one cluster.
