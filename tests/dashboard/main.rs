//! The dashboard in headless Chromium: `cargo test --test dashboard`.

mod browser;
mod cluster;
#[path = "../processes/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the process tests use the rest")]
mod harness;
mod load;
mod nested;

use self::browser::Browser;

/// If a page ever took it for markup, it would add elements, run a script and make a request.
const MARKUP: &str = r#"<img src=x onerror="alert(1)"><blink>&amp;'"#;

/// Since the last call, the page has asked only for what is under `base`, and has logged nothing
/// but the failed requests that are `expected`.
#[track_caller]
fn assert_clean(browser: &Browser, base: &str, expected: &[&str]) {
    let mut complaints = browser.complaints();
    complaints.retain(|it| !expected.iter().any(|expected| it.contains(expected)));
    assert_eq!(complaints, [""; 0]);
    let requests = browser.requests();
    assert!(requests.iter().any(|url| url.starts_with(base)), "{requests:?}");
    for url in requests {
        assert!(url.starts_with(base) || url.starts_with("data:"), "{url}");
        assert!(!url.contains(cluster::TOKEN), "{url}");
    }
}

#[track_caller]
fn assert_is_text(browser: &Browser, selector: &str) {
    browser.shows(selector, &[MARKUP]);
    assert_eq!(browser.texts("blink, img[onerror]"), [""; 0]);
}

fn go_to(browser: &Browser, view: &str) {
    browser.click(&format!("nav a[href='#{view}']"));
    browser.wait("h1", |title| title.iter().any(|it| it.eq_ignore_ascii_case(view)));
}

/// It draws with the dashboard's charts.
#[cfg(feature = "sim")]
#[test]
fn the_simulators_report_draws_its_timeline() {
    let folder = tempfile::tempdir().unwrap();
    let (scenario, page) = (folder.path().join("calm.toml"), folder.path().join("report.html"));
    std::fs::write(&scenario, "duration = '1s'").unwrap();
    let mut simulator = std::process::Command::new(env!("CARGO_BIN_EXE_greenroom-sim"));
    let output = simulator.arg(&scenario).arg("--html").arg(&page).output().unwrap();
    assert!(output.status.success(), "{output:?}");

    let browser = Browser::start();
    browser.open(&format!("file://{}", page.display()));
    browser.shows("figcaption", &["Shards led", "peak"]);
    browser.screenshot("report");
    assert_clean(&browser, "file://", &[]);
}
