//! Notes every panic on a simulation's thread. Supervisors and tokio catch most of them, and a
//! run would otherwise pass.

use std::{cell::RefCell, panic, sync::Once};

/// The first few say what is wrong.
const KEPT_MAX: usize = 100;

thread_local! {
    static SEEN: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// Panics on purpose. It unwinds like any panic, but prints nothing and fails no run.
pub fn inject_panic() -> ! {
    panic::resume_unwind(Box::new("an injected panic"))
}

/// From now on, on this thread. The hook is the process's, and passes everything on.
pub(super) fn watch() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let _ = SEEN.try_with(|seen| {
                if let Some(seen) = seen.borrow_mut().as_mut().filter(|it| it.len() < KEPT_MAX) {
                    seen.push(info.to_string().replace('\n', " "));
                }
            });
            earlier(info);
        }));
    });
    SEEN.with_borrow_mut(|seen| _ = seen.get_or_insert_default());
}

/// Those since the last call.
pub(super) fn take() -> Vec<String> {
    SEEN.with_borrow_mut(|seen| seen.as_mut().map(std::mem::take).unwrap_or_default())
}
