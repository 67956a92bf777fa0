//! Nodes that host no shards.
