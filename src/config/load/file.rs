//! Checks a TOML file, and finds the line of whatever is wrong in it.

use std::path::{Path, PathBuf};

use toml::{
    Spanned, Table,
    de::{DeString, DeTable, DeValue},
};

use super::{
    Settings,
    error::{ConfigError, Origin, is_invisible, is_secret},
    schema::Schema,
    text,
};

pub(super) struct File {
    pub(super) path: PathBuf,
    pub(super) text: String,
}

type Entry<'a> = (&'a Spanned<DeString<'a>>, &'a Spanned<DeValue<'a>>);

impl File {
    pub(super) fn read(path: &Path) -> Result<Self, ConfigError> {
        Ok(Self { path: path.into(), text: text::read(path)? })
    }

    /// The file's values, once its syntax, its names and its types are right.
    pub(super) fn table<T: Settings>(&self, schema: &Schema) -> Result<Table, ConfigError> {
        let document = DeTable::parse(&self.text).map_err(|error| self.bad_syntax(&error))?;
        let document = document.get_ref();
        self.check_names(document, schema)?;
        toml::from_str::<T>(&self.text).and_then(|_| self.text.parse()).map_err(|error| {
            let at = error.span().map_or(0, |span| span.start);
            let before = settings(document).filter(|(_, (key, _))| key.span().start <= at);
            match before.max_by_key(|(_, (key, _))| key.span().start) {
                Some((section, (key, _))) => {
                    schema.wrong_value(section, key.get_ref(), error.message())
                }
                None => ConfigError::new(error.message(), "correct it, or leave it out"),
            }
            .at(self.line_at(at))
        })
    }

    /// The line that sets a key, or just the file if the key has its default.
    pub(super) fn origin_of(&self, section: &str, key: &str) -> Origin {
        let (document, _) = DeTable::parse_recoverable(&self.text);
        let found = settings(document.get_ref())
            .find(|(home, (name, _))| *home == section && name.get_ref() == key);
        match found {
            Some((_, (name, _))) => self.line_at(name.span().start),
            None => Origin::File(self.path.clone()),
        }
    }

    fn check_names(&self, document: &DeTable<'_>, schema: &Schema) -> Result<(), ConfigError> {
        for (name, value) in in_file_order(document) {
            let at = name.span().start;
            let name = &**name.get_ref();
            let section = schema.sections().find(|section| section.name == name);
            let (section, table) = match (section, value.get_ref().as_table()) {
                (Some(section), Some(table)) => (section, table),
                (Some(_), None) => {
                    let suggestion = format!("write [{name}] once, on a line above its keys");
                    let error = ConfigError::new(format!("`{name}` is a section"), suggestion);
                    return Err(error.at(self.line_at(at)));
                }
                (None, table) => {
                    return Err(schema.unknown_section(name, table.is_some()).at(self.line_at(at)));
                }
            };
            for (key, _) in in_file_order(table) {
                if section.keys.is_some_and(|keys| !keys.contains(&&**key.get_ref())) {
                    let spell = |home: &str, key: &str| {
                        if home == name {
                            format!("`{key}`")
                        } else {
                            format!("`{key}` under [{home}]")
                        }
                    };
                    let error = schema.unknown_key(section, key.get_ref(), spell);
                    return Err(error.at(self.line_at(key.span().start)));
                }
            }
        }
        Ok(())
    }

    pub(super) fn bad_syntax(&self, error: &toml::de::Error) -> ConfigError {
        let at = error.span().map_or(0, |span| span.start);
        let (_, line) = line_around(&self.text, at);
        let code = line.split_once('#').map_or(line, |(code, _)| code);
        let message = error.message();
        let error = if let Some(quote) = code.chars().find(|c| "“”„‘’«»".contains(*c)) {
            let problem = format!("{quote} is a typographic quote, which TOML does not take");
            ConfigError::new(problem, r#"write plain quotes: "...""#)
        } else if code.trim_start().starts_with("```") {
            ConfigError::new("this line is Markdown, from around a pasted example", "delete it")
        } else if let Some(c) = code.chars().find(|&c| is_invisible(c)) {
            let problem = format!("the line has the invisible character U+{:04X}", u32::from(c));
            ConfigError::new(problem, "delete it, or type a plain space in its place")
        } else {
            let suggestion = match code.split_once('=').map(|(_, value)| value.trim()) {
                _ if message.contains("duplicate") => "give each section and each key only once",
                Some(value) if value.starts_with('"') && value.contains('\\') => {
                    r"put text with backslashes in single quotes, as in 'C:\data'"
                }
                Some(value) if value.starts_with(|c: char| !"\"'[{".contains(c)) => {
                    r#"put text, addresses, durations and sizes in quotes, as in "30s""#
                }
                _ => {
                    r#"a line is `[section]` or `key = value`; close each " and [, and part list items with commas"#
                }
            };
            ConfigError::new(format!("this is not TOML: {message}"), suggestion)
        };
        error.at(self.line_at(at))
    }

    pub(super) fn line_at(&self, offset: usize) -> Origin {
        line_at(&self.path, &self.text, offset)
    }
}

/// The line of a byte offset, as it may be shown: cut off where a secret's value would begin.
pub(super) fn line_at(file: &Path, text: &str, offset: usize) -> Origin {
    let (number, line) = line_around(text, offset);
    let line = if continues_secret(text, number) { "…" } else { line };
    let mut start = 0;
    let key_end = line.match_indices(['=', ':', ' ', '\t']).map(|(at, _)| at).find(|&at| {
        let word = &line[start..at];
        start = at;
        is_secret(word)
    });
    let text = key_end.map_or(line.into(), |end| format!("{} …", &line[..end]));
    Origin::Line { file: file.into(), number, text }
}

/// Whether this line goes on with a secret's value, as an item of a list does.
fn continues_secret(text: &str, number: usize) -> bool {
    let heads = text.lines().take(number).enumerate().filter_map(|(index, line)| {
        let line = line.trim();
        let (head, _) = match line.strip_prefix('[') {
            Some(section) => section.split_once(']')?,
            // Base64 may end in `=`.
            None => line.split_once('=').filter(|(key, value)| {
                is_secret(key) || !value.trim_matches(|c| "=\"',] ".contains(c)).is_empty()
            })?,
        };
        let is_name = head.trim().chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
        is_name.then_some((index + 1, head))
    });
    heads.last().is_some_and(|(at, head)| at < number && is_secret(head))
}

/// An offset past the last text counts as on its line.
fn line_around(text: &str, offset: usize) -> (usize, &str) {
    let before = &text.as_bytes()[..offset.min(text.trim_end().len())];
    let index = before.iter().filter(|&&byte| byte == b'\n').count();
    (index + 1, text.lines().nth(index).unwrap_or_default())
}

fn in_file_order<'a>(table: &'a DeTable<'a>) -> Vec<Entry<'a>> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    entries
}

/// Every key of every section, with the section's name.
fn settings<'a>(document: &'a DeTable<'a>) -> impl Iterator<Item = (&'a str, Entry<'a>)> {
    document.iter().flat_map(|(section, table)| {
        let entries = table.get_ref().as_table().into_iter().flatten();
        entries.map(|entry| (&**section.get_ref(), entry))
    })
}
