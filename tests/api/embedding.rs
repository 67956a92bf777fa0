//! A node in a host application.
