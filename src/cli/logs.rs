//! Log lines, on standard error.

use std::io;

use tracing_subscriber::{filter::Targets, fmt, layer::SubscriberExt, registry};

use super::output;

/// `RUST_LOG` replaces the `default` filter, unless it is empty or cannot be read.
pub(super) fn install(default: &str) {
    let wanted = std::env::var("RUST_LOG").ok().filter(|it| !it.trim().is_empty());
    let wanted = wanted.and_then(|it| {
        let complain = |why: &_| {
            output::note(&format!(
                "ignoring RUST_LOG: {why}; write it like \"info,greenroom=debug\""
            ));
        };
        it.trim().parse::<Targets>().inspect_err(complain).ok()
    });
    let filter = wanted.unwrap_or_else(|| default.parse().expect("the default is valid"));
    // Its report of a failed write would panic when standard error is closed. Colour is turned off
    // by name, since any other crate can turn on the feature that makes it the default.
    let lines = fmt::layer().with_writer(io::stderr).log_internal_errors(false).with_ansi(false);
    // An application's own subscriber stays.
    let _ = tracing::subscriber::set_global_default(registry().with(lines).with(filter));
}
