//! Shows up a workflow's use of tokio.
//!
//! Its code is polled in the context of a runtime that has no timers and no I/O, and never runs.
//! So a sleep or a socket panics at once, and a spawned task can be counted.

use std::cell::RefCell;

use tokio::runtime::{Builder, Runtime};

#[derive(Default)]
pub(in crate::workflow) struct Sandbox(RefCell<Option<Runtime>>);

impl Sandbox {
    /// Also says whether `code` spawned a task.
    pub(super) fn run<T>(&self, code: impl FnOnce() -> T) -> (T, bool) {
        let runtime = self.0.take().unwrap_or_else(|| {
            let built = Builder::new_current_thread().build();
            built.expect("a runtime without I/O needs nothing from the system")
        });
        let entered = runtime.enter();
        let output = code();
        drop(entered);
        let has_spawned = runtime.metrics().num_alive_tasks() > 0;
        match has_spawned {
            true => runtime.shutdown_background(),
            false => *self.0.borrow_mut() = Some(runtime),
        }
        (output, has_spawned)
    }

    /// What the code did, if `panic` is the sandbox's doing.
    pub(super) fn explain(panic: &str) -> Option<&'static str> {
        let signs = [
            ("timers are disabled", "it used a tokio timer"),
            ("IO is disabled", "it used tokio's I/O"),
            ("`spawn_local` called", "it spawned a local task"),
        ];
        signs.into_iter().find(|(sign, _)| panic.contains(sign)).map(|(_, what)| what)
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // An ordinary drop may block, which a scheduler does not allow.
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
