//! No example in the manual goes untested.

use std::{fs, path::Path};

#[test]
fn every_rust_example_in_the_manual_is_a_doctest() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let read = |file: &str| fs::read_to_string(root.join(file)).expect(file);
    let tested = read("src/manual.rs");
    let docs = fs::read_dir(root.join("docs")).unwrap();
    let docs = docs.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    for page in docs.filter(|file| file.ends_with(".md")).chain(["README.md".into()]) {
        let is_tested = tested.contains(&format!("include_str!(\"../{page}\")"));
        for fence in read(&page).lines().map(str::trim).filter(|it| it.starts_with("```rust")) {
            assert!(is_tested, "{page} has a Rust example: add the page to src/manual.rs");
            assert!(!fence.contains("ignore"), "{page} has an example that is not compiled");
        }
    }
}
