//! The loader, on spoilt files and variables.

use super::{Config, load::load};
use crate::codec::fuzz::Target;

const BY_HAND: &str = "\u{feff}# A node\r\n[cluster]\r\nseeds = ['[::1]:7101', \"db.internal:7102\"]\r\n\
    lease = '1.5s'\nsecret = '''sixteen or more letters'''\naccepted_secrets = [\n  'another long secret',\n]\n\
    [node]\nname = 'é'\n[cache]\nmemory_limit = '1 GB'\n";

#[test]
fn files() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let utf16 = BY_HAND.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let samples =
        [toml::to_string(&Config::default()).unwrap().into_bytes(), BY_HAND.into(), utf16];
    let read = move |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        load::<Config>(Some(file.path()), []).map_err(|error| error.to_string()).is_ok()
    };
    Target::new("configurations", samples, read).fuzz(300);
}

/// Found by the fuzzer: the search for secrets in a faulty line took time by the square of its words.
#[test]
fn a_faulty_line_of_very_many_words_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let is_refused = move |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        load::<Config>(Some(file.path()), []).is_err()
    };
    Target::new("a long line", ["a ".repeat(50_000)], is_refused).fuzz(0);
}

#[test]
fn variables() {
    let samples = [
        "CLUSTER_SEEDS=[::1]:7101, a:2",
        "CLUSTER_SEEDS=[\"a:1\"]",
        "CLUSTER_LEASE=1s 500ms",
        "CLUSTER_SHARDS=12",
        "ARCHITECT_IDLE=0.25",
        "CACHE_MEMORY_LIMIT=64MiB",
    ];
    let read = |bytes: &[u8]| {
        let text = format!("GREENROOM_{}", String::from_utf8_lossy(bytes));
        let variable = text.split_once('=').map(|(name, value)| (name.into(), value.into()));
        load::<Config>(None, variable).map_err(|error| error.to_string()).is_ok()
    };
    Target::new("variables", samples, read).fuzz(500);
}
