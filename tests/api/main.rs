//! Tests of the public API, in one binary so that they link once.

mod actors;
mod embedding;
mod layers;
mod links;
mod mailbox_model;
mod manual;
mod sockets;
