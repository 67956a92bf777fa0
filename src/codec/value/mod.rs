//! Users' values: states, events, messages, replies, jobs and all that workflows record.
//!
//! A value's first bytes name its encoding:
//!
//! | Encoding | Starts with | Used for |
//! |---|---|---|
//! | Readable | `READABLE_MARK` | Nearly all. CBOR of the forms that types have in JSON, which are the only ones that serde can read within a tagged, untagged or flattened value. |
//! | JSON | `JSON_MARK` | What came over HTTP, and types that write themselves only to JSON |
//! | Compact | No mark | What format 1 stored, and types that read only that: CBOR of their binary forms |
//!
//! `FINGERPRINT_MARK` and the [`fingerprint`] of the readable form may come before either of the
//! last two, since they do not tell sets from sequences.

mod changes;
mod codes;
mod compare;
mod decode;
mod encode;
mod path;
mod read;
mod read_log;
mod show;
#[cfg(test)]
mod tests;
mod write;

pub(crate) use self::{
    codes::{from_json, is_readable},
    compare::{differs_only_in_order, fingerprint, is_same},
    decode::{Decode, decode},
    encode::{
        describe_compact, encode, encode_for, encode_transient, encode_unchecked,
        encode_unchecked_within, encode_within, to_compact,
    },
    show::to_json,
};
