//! Records what happens while a value is read, even if the read succeeds.

use std::cell::RefCell;

use crate::codec::Error;

scoped_tls::scoped_thread_local!(static LOG: RefCell<ReadLog>);

#[derive(Default)]
pub(super) struct ReadLog {
    /// serde discards them where a flattened `Option` becomes `None`.
    pub(super) errors: Vec<Error>,
    /// serde_json's errors cannot be seen.
    pub(super) used_json: bool,
}

pub(super) fn record<T>(read: impl FnOnce() -> T) -> (T, ReadLog) {
    let log = RefCell::default();
    (LOG.set(&log, read), log.into_inner())
}

pub(super) fn note_error(error: &Error) {
    if LOG.is_set() {
        LOG.with(|log| log.borrow_mut().errors.push(error.clone()));
    }
}

pub(super) fn note_json() {
    if LOG.is_set() {
        LOG.with(|log| log.borrow_mut().used_json = true);
    }
}
