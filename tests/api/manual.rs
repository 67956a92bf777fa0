//! No example in the manual goes untested.

use std::{fs, path::Path};

/// Its Rust is quoted from `examples/seats`.
const TUTORIAL: &str = "docs/tutorial.md";

#[test]
fn every_rust_example_in_the_manual_is_a_doctest() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let read = |file: &str| fs::read_to_string(root.join(file)).expect(file);
    let tested = read("src/manual.rs");
    let docs = fs::read_dir(root.join("docs")).unwrap();
    let docs = docs.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    for page in docs.filter(|file| file.ends_with(".md")).chain(["README.md".into()]) {
        let is_tested =
            page == TUTORIAL || tested.contains(&format!("include_str!(\"../{page}\")"));
        for fence in read(&page).lines().map(str::trim).filter(|it| it.starts_with("```rust")) {
            assert!(is_tested, "{page} has a Rust example: add the page to src/manual.rs");
            assert!(!fence.contains("ignore"), "{page} has an example that is not compiled");
        }
    }
}

#[test]
fn every_rust_block_of_the_tutorial_is_an_excerpt_of_its_example() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = fs::read_dir(root.join("examples/seats")).unwrap();
    let files: Vec<_> = files.map(|it| fs::read_to_string(it.unwrap().path()).unwrap()).collect();
    let page = fs::read_to_string(root.join(TUTORIAL)).unwrap();
    let blocks = page.split("```rust").skip(1).map(|rest| rest.split("```").next().unwrap().trim());
    let blocks: Vec<_> = blocks.collect();
    assert!(!blocks.is_empty());
    for block in blocks {
        assert!(files.iter().any(|file| file.contains(block)), "no file has this:\n{block}");
    }
}
