//! Workflows.

fn main() {}
