//! The manual's links lead somewhere, and its list of dependencies is whole.

use std::{
    fs,
    path::{Path, PathBuf},
};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn read(file: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(file)).unwrap()
}

/// As paths from the root.
fn pages() -> Vec<String> {
    let names = fs::read_dir(root().join("docs")).unwrap().map(|it| it.unwrap().file_name());
    let docs = names.map(|name| format!("docs/{}", name.display()));
    let top = ["README.md", "CHANGELOG.md"].map(String::from);
    top.into_iter().chain(docs.filter(|page| page.ends_with(".md"))).collect()
}

#[derive(Default)]
struct Page {
    anchors: Vec<String>,
    links: Vec<String>,
}

impl Page {
    fn of(text: &str) -> Self {
        let (mut page, mut is_code) = (Self::default(), false);
        for line in text.lines() {
            if line.trim_start().starts_with("```") {
                is_code = !is_code;
            } else if !is_code {
                let prose: String = line.split('`').step_by(2).collect();
                let targets = prose.split("](").skip(1).filter_map(|it| it.split(')').next());
                page.links.extend(targets.filter(|it| !it.contains("://")).map(String::from));
                page.anchors.extend(line.starts_with('#').then(|| anchor(line)));
            }
        }
        page
    }
}

/// As GitHub makes it.
fn anchor(heading: &str) -> String {
    let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    title.chars().filter(|&c| c.is_alphanumeric() || matches!(c, '-' | '_')).collect()
}

fn broken_links(page: &Path) -> Vec<String> {
    let resolves = |link: &String| {
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        let target: PathBuf = if file.is_empty() { page.into() } else { page.with_file_name(file) };
        let has_anchor = || Page::of(&read(&target)).anchors.iter().any(|it| it == anchor);
        target.exists() && (anchor.is_empty() || has_anchor())
    };
    Page::of(&read(page)).links.into_iter().filter(|link| !resolves(link)).collect()
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let broken = pages().into_iter().map(|page| (broken_links(&root().join(&page)), page));
    let broken: Vec<_> = broken.filter(|(links, _)| !links.is_empty()).collect();
    assert!(broken.is_empty(), "{broken:?}");
}

#[test]
fn the_check_finds_a_missing_file_and_a_missing_anchor_but_nothing_in_code() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("a.md");
    let text = "## The `[node]` key\n[1](#the-node-key) [`2`](b.md) [3](a.md#comment) `[4](c.md)`\n\
                ```sh\n# comment\n[5](d.md)\n```";
    fs::write(&page, text).unwrap();
    assert_eq!(broken_links(&page), ["b.md", "a.md#comment"]);
}

#[test]
fn every_direct_dependency_has_its_purpose_listed() {
    let manifest: toml::Table = read("Cargo.toml").parse().unwrap();
    let (page, unix) = (read("docs/dependencies.md"), &manifest["target"]["cfg(unix)"]);
    let tables = [&manifest["dependencies"], &manifest["dev-dependencies"], &unix["dependencies"]];
    let names = tables.into_iter().flat_map(|table| table.as_table().unwrap().keys());
    let missing: Vec<_> = names.filter(|name| !page.contains(&format!("`{name}`"))).collect();
    assert!(missing.is_empty(), "{missing:?}");
}
