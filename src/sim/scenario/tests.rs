//! Mistakes in a scenario file are named, and the built-in files have none.

use super::*;

#[test]
fn a_mistake_is_reported_with_its_line_and_a_fix() {
    let fault = "[[fault]]\nat = '1s'\n";
    let load = "[[workload]]\nrate = 5\n";
    for (text, line, hint) in [
        ("[cluster]\nnode = 3".to_owned(), 3, "did you mean `nodes`?"),
        ("[cluster]\nnodes = 'three'".into(), 3, "expected usize"),
        ("[cluster]\nnodes = 0".into(), 3, "use 1 to 100"),
        ("[expect]\nrecovery = 5s".into(), 3, "in quotes"),
        ("[expect]\nrecovery = 5".into(), 3, "has no unit"),
        ("[expect]\nlevel_after = '9s'".into(), 3, "out of range"),
        ("[settings.cluster]\n\nshards = 0".into(), 4, "use 1 to 512"),
        ("[settings.node]\nname = 'x'".into(), 2, "by the run"),
        (format!("{fault}kind = 'crush'"), 4, "did you mean `crash`?"),
        (format!("{fault}kind = 'crash'\n{fault}kind = 'crash'\nnodes = ['z9']"), 8, "a, b, c"),
        (format!("{fault}kind = 'crash'\npercent = 3"), 5, "its keys are at, for, nodes"),
        (format!("{fault}kind = 'zone_loss'"), 4, "set `zones`"),
        (format!("{fault}kind = 'loss'\npercent = nan"), 5, "out of range"),
        ("[[fault]]\nkind = 'crash'\nat = '9s'".into(), 4, "make it earlier"),
        (format!("{fault}kind = 'partition'\nnodes = ['a', 'b', 'c']"), 5, "for the other side"),
        (format!("{fault}kind = 'crash'\nfor = '0s'"), 5, "out of range"),
        ("[cluster]\nregion_round_trip = '150ms'".into(), 3, "set `regions`"),
        ("[random]\nkinds = ['zone_loss', 'drain']".into(), 3, "none of these can be drawn"),
        (format!("{fault}kind = 'slow_snapshots'"), 4, "set snapshot_rate"),
        (fault.into(), 2, "missing field `kind`"),
        (format!("{load}kind = 'countr'"), 4, "did you mean `counter`?"),
        (format!("{load}kind = 'jobs'\nshape = 'surge'"), 5, "needs a `peak`"),
    ] {
        let error = Scenario::parse("x", &format!("duration = '9s'\n{text}"), &[]).unwrap_err();
        let error = error.to_string();
        assert!(error.starts_with(&format!("x:{line}: ")) && error.contains(hint), "{error}");
    }
}

#[test]
fn an_applications_workload_that_a_built_in_one_would_hide_is_refused() {
    let text = "duration = '9s'\n[[workload]]\nkind = 'jobs'\nrate = 1";
    let error = Scenario::parse("x", text, &["jobs"]).unwrap_err().to_string();
    assert!(error.starts_with("x:3: ") && error.contains("another name"), "{error}");
}

#[test]
fn a_file_from_a_windows_editor_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("mine.toml");
    let text = "\u{feff}duration = '9s'\r\n[[workload]]\r\nkind = 'bank'\r\nrate = 1\r\n";
    std::fs::write(&file, text).unwrap();
    assert_eq!(Scenario::load(&file, &["bank"]).unwrap().name, "mine");
    assert!(Scenario::load(&file, &[]).unwrap_err().to_string().contains("mine.toml:3: "));
}

#[test]
fn every_file_in_simulations_is_built_in_and_valid() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/simulations")).unwrap();
    for file in files.map(|file| file.unwrap().path()).filter(|file| file.is_file()) {
        let scenario = Scenario::load(&file, &[]).unwrap();
        assert!(built_in().any(|(name, _)| name == scenario.name), "{file:?}");
    }
}
