//! Imports follow the layers.
//!
//! The check reads tokens, not a syntax tree, so that it also sees paths in macros' arguments. It
//! sees paths only: a crate-private method that `demo` calls on a public type gets past it.

use std::{collections::BTreeSet, fs, path::Path};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// A module imports only from the rows above it, and from its left.
const LAYERS: [&[&str]; 15] = [
    &["collections", "ids", "codec", "env", "trace"],
    &["actor"],
    &["storage", "transport", "placement"],
    &["membership", "remote"],
    &["shard", "runtime"],
    &["entity", "pool", "pipeline", "topic"],
    &["cache", "jobs", "routing"],
    &["workflow"],
    &["status", "capacity", "architect"],
    &["config"],
    &["node"],
    &["cluster", "backup", "prelude"],
    &["http"],
    &["sim"],
    &["demo", "cli"],
];

/// Written as an application would be, so it may name only what the crate exports.
const PUBLIC_API_ONLY: &str = "demo";

/// From the crate's root.
type ItemPath = Vec<String>;

/// What the library's source declares and mentions, outside test code.
#[derive(Default)]
struct Source {
    modules: BTreeSet<ItemPath>,
    public: BTreeSet<ItemPath>,
    /// File and line, the top-level module they are in, and the path they name.
    mentions: Vec<(String, String, ItemPath)>,
}

#[derive(Clone, Copy)]
struct Place<'a> {
    root: &'a Path,
    file: &'a str,
    module: &'a [String],
}

fn violations(root: &Path) -> Vec<String> {
    let mut source = Source::default();
    source.read(Place { root, file: "lib.rs", module: &[] });
    let rank = |module: &str| LAYERS.concat().iter().position(|known| *known == module);

    let unlisted = source.modules.iter().filter(|path| path.len() == 1 && rank(&path[0]).is_none());
    let unlisted = unlisted.map(|path| format!("`{}` is in no layer", path[0]));
    let forbidden = source.mentions.iter().filter_map(|(line, from, path)| {
        let why = match rank(&path[0]) {
            _ if path[0] == *from => return None,
            to if to > rank(from) => "is in a later layer",
            _ if from == PUBLIC_API_ONLY && source.is_exported(path) => return None,
            _ if from == PUBLIC_API_ONLY => "is not in the public API",
            None => "does not go through a layer's module",
            Some(_) => return None,
        };
        Some(format!("{line}: crate::{} {why}", path.join("::")))
    });
    unlisted.chain(forbidden).collect()
}

impl Source {
    fn is_exported(&self, path: &[String]) -> bool {
        let within_modules = |&len: &usize| len == 1 || self.modules.contains(&path[..len - 1]);
        (1..=path.len()).take_while(within_modules).all(|len| self.public.contains(&path[..len]))
    }

    fn read(&mut self, place: Place<'_>) {
        let text = fs::read_to_string(place.root.join(place.file)).expect(place.file);
        self.scan(text.parse().expect(place.file), place, true);
    }

    /// `items` if these tokens are a module's own, and not the inside of one of its items.
    fn scan(&mut self, tokens: TokenStream, place: Place<'_>, items: bool) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let mut rest = &tokens[..];
        while let [token, after @ ..] = rest {
            rest = match (word(rest).as_str(), token) {
                ("#", _) if is_test_attribute(after) => skip_item(&after[1..]),
                // `$crate` is resolved where a macro is used.
                ("$", _) if word(after) == "crate" => &after[1..],
                ("pub", _) if items => {
                    let names = declared_names(after).into_iter();
                    self.public.extend(names.map(|name| [place.module, &[name]].concat()));
                    after
                }
                ("mod", _) if matches!(after, [TokenTree::Ident(_), _, ..]) => {
                    self.enter(word(after), &after[1], place);
                    &after[2..]
                }
                ("crate" | "super" | "self", _) if after_colons(after).is_some() => {
                    let (paths, after) = paths(rest);
                    paths.iter().for_each(|path| self.mention(path, token, place));
                    after
                }
                (_, TokenTree::Group(group)) => {
                    self.scan(group.stream(), place, false);
                    after
                }
                _ => after,
            };
        }
    }

    fn enter(&mut self, name: String, body: &TokenTree, place: Place<'_>) {
        let module = &[place.module, &[name]].concat();
        self.modules.insert(module.clone());
        if let TokenTree::Group(body) = body {
            self.scan(body.stream(), Place { module, ..place }, true);
        } else {
            let path = module.join("/");
            let files = ["", "internal/"]
                .map(|folder| [".rs", "/mod.rs"].map(|end| format!("{folder}{path}{end}")));
            let file = files.iter().flatten().find(|file| place.root.join(file).exists());
            let file = file.expect(&path);
            self.read(Place { file, module, ..place });
        }
    }

    fn mention(&mut self, written: &[String], token: &TokenTree, place: Place<'_>) {
        let mut path = place.module.to_vec();
        for segment in written {
            match segment.as_str() {
                "crate" => path.clear(),
                "super" => drop(path.pop()),
                "self" => {}
                _ => path.push(segment.clone()),
            }
        }
        if let Some(from) = place.module.first() {
            let line = format!("{}:{}", place.file, token.span().start().line);
            let path = if path.is_empty() { vec!["self".into()] } else { path };
            self.mentions.push((line, from.clone(), path));
        }
    }
}

/// The first token, if it is a name or a punctuation mark.
fn word(tokens: &[TokenTree]) -> String {
    match tokens.first() {
        Some(token @ (TokenTree::Ident(_) | TokenTree::Punct(_))) => token.to_string(),
        _ => String::new(),
    }
}

fn after_colons(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    (word(tokens) == ":" && word(&tokens[1..]) == ":").then(|| &tokens[2..])
}

/// The paths that the tokens begin with, `{…}` groups multiplied out, and the tokens that follow.
fn paths(tokens: &[TokenTree]) -> (Vec<ItemPath>, &[TokenTree]) {
    match tokens {
        [TokenTree::Group(group), after @ ..] if group.delimiter() == Delimiter::Brace => {
            (parts(group.stream()).iter().flat_map(|part| paths(part).0).collect(), after)
        }
        [first, after @ ..] if matches!(first, TokenTree::Ident(_)) || word(tokens) == "*" => {
            let (tails, after) = after_colons(after).map_or((vec![vec![]], after), paths);
            (tails.into_iter().map(|tail| [vec![word(tokens)], tail].concat()).collect(), after)
        }
        _ => (vec![vec![]], tokens),
    }
}

fn parts(list: TokenStream) -> Vec<Vec<TokenTree>> {
    let tokens: Vec<_> = list.into_iter().collect();
    let parts = tokens.split(|token| token.to_string() == ",");
    parts.filter(|part| !part.is_empty()).map(<[_]>::to_vec).collect()
}

/// The names that an item declares, given what follows its `pub`.
fn declared_names(tokens: &[TokenTree]) -> Vec<String> {
    match word(tokens).as_str() {
        "use" => {
            let tree = tokens.split(|token| token.to_string() == ";").next();
            imported_names(tree.unwrap_or_default())
        }
        "mod" | "struct" | "enum" | "trait" | "type" | "fn" | "const" | "static" | "async" => {
            let name = (1..tokens.len()).map(|at| word(&tokens[at..])).find(|word| word != "fn");
            name.into_iter().collect()
        }
        _ => Vec::new(),
    }
}

fn imported_names(tree: &[TokenTree]) -> Vec<String> {
    match tree.last() {
        Some(TokenTree::Group(group)) => {
            parts(group.stream()).iter().flat_map(|part| imported_names(part)).collect()
        }
        name => name.iter().map(ToString::to_string).collect(),
    }
}

fn is_test_attribute(tokens: &[TokenTree]) -> bool {
    let Some(TokenTree::Group(attribute)) = tokens.first() else { return false };
    let text = attribute.stream().to_string().replace(' ', "");
    let is_conjunction = text.starts_with("cfg(all(test,") || text.starts_with("cfg(all(doctest,");
    text == "test" || text == "cfg(test)" || is_conjunction
}

/// An item ends with `;` or a block. A field or a variant also ends with a comma.
fn skip_item(tokens: &[TokenTree]) -> &[TokenTree] {
    let mut is_item = false;
    for (at, token) in tokens.iter().enumerate() {
        match (word(&tokens[at..]).as_str(), token) {
            ("fn" | "impl" | "struct" | "enum" | "trait" | "type" | "const" | "let", _) => {
                is_item = true;
            }
            (";", _) => return &tokens[at + 1..],
            (",", _) if !is_item => return &tokens[at + 1..],
            (_, TokenTree::Group(group)) if group.delimiter() == Delimiter::Brace => {
                return &tokens[at + 1..];
            }
            _ => {}
        }
    }
    &[]
}

#[test]
fn imports_follow_the_layers() {
    let found = violations(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

/// The violations of a small crate whose `module` has `code` in its file `inner.rs`.
fn violations_of(module: &str, code: &str) -> Vec<String> {
    let root = tempfile::tempdir().unwrap();
    let library = format!(
        "mod ids {{ pub struct Name; }}
         pub mod actor {{ pub struct Addr; pub(crate) struct Pump; mod cell {{ pub struct Cell; }} }}
         pub use ids::{{Name as NodeName}};
         mod {module};"
    );
    fs::create_dir(root.path().join(module)).unwrap();
    fs::write(root.path().join("lib.rs"), library).unwrap();
    fs::write(root.path().join(module).join("mod.rs"), "mod inner;").unwrap();
    fs::write(root.path().join(module).join("inner.rs"), code).unwrap();
    violations(root.path())
}

#[test]
fn the_check_catches_a_later_layer_however_it_is_named() {
    for code in [
        "use crate::placement::Site;",
        "use crate::{ids::Name, placement::{Site as Place}};",
        "use {crate::placement::Site, std::fmt};",
        "use super::super::placement::Site;",
        "use super::{super::placement::Site, Sibling};",
        "mod deep { type A = super::super::super::placement::Site; }",
        "fn f() { assert!(crate::placement::Site::<u8>::new()); }",
        "#[cfg(any(test, feature = \"sim\"))] use crate::placement::Site;",
        "#[cfg(test)] use std::fmt; use crate::placement::Site;",
        "struct A { #[cfg(test)] a: u8, b: crate::placement::Site }",
    ] {
        let expected = "transport/inner.rs:2: crate::placement::Site is in a later layer";
        assert_eq!(violations_of("transport", &format!("\n{code}")), [expected], "{code}");
    }
}

#[test]
fn the_check_catches_a_way_round_the_layers() {
    assert_eq!(violations_of("misc", ""), ["`misc` is in no layer"]);
    for code in ["use crate::NodeName;", "use super::super::*;", "use crate::{self as root};"] {
        assert!(violations_of("shard", code)[0].ends_with("a layer's module"), "{code}");
    }
}

#[test]
fn the_check_allows_earlier_layers_comments_and_test_code() {
    let code = r#"
        use crate::{actor::Pump, storage::Store, transport::Peer};
        /// See [`crate::node`].
        pub(crate) const TEXT: &str = "crate::node"; // crate::node
        #[cfg(test)] mod tests;
        #[cfg(test)] fn helper<A, B>() -> crate::sim::Disk { crate::sim::disk() }
    "#;
    assert_eq!(violations_of("transport", code), [""; 0]);
}

#[test]
fn the_check_holds_the_demo_to_the_public_api() {
    let public = "use crate::{NodeName, actor::{self, Addr}, demo::Own}; fn f() { crate::actor::Addr::new(); }";
    assert_eq!(violations_of("demo", public), [""; 0]);
    for path in ["ids::Name", "actor::Pump", "actor::cell::Cell", "actor::*"] {
        let expected = format!("demo/inner.rs:1: crate::{path} is not in the public API");
        assert_eq!(violations_of("demo", &format!("use crate::{path};")), [expected]);
    }
}
