//! What to do with a value that is read back as another.
//!
//! Many types do that by design: they skip fields, normalise, or take the first variant that fits.
//! So a change alone only has the other encodings tried. Two kinds of change refuse the value: a
//! loss that serde keeps quiet about, and a misreading that JSON would not have.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{
    codes::{MAP, NULL, from_json},
    compare::hash_cbor,
    path,
    read::{Item, Reader},
    read_log,
    show::to_json,
    write::{Source, Style},
};
use crate::{codec::Error, collections::VecSet};

/// Each probe reads the whole value again. Fields of one name are probed once.
const PROBES_MAX: usize = 32;

/// A map with `null` for a key, which next to no type takes.
const UNFIT: [u8; 3] = [MAP | 1, NULL, NULL];

/// Each change holds a path, and a key may be of any length.
const KEY_CHARS_MAX: usize = 64;

/// Decodes bytes as the type that will read them, and lends the result to a callback.
#[derive(Clone, Copy)]
pub(super) struct ReadBack<'a>(pub(super) &'a DecodeAndLend<'a>);

type DecodeAndLend<'a> = dyn Fn(&[u8], &mut dyn FnMut(&dyn Source)) -> Result<(), Error> + 'a;

impl ReadBack<'_> {
    pub(super) fn check(self, bytes: &[u8]) -> Result<(), Error> {
        (self.0)(bytes, &mut |_| {})
    }

    /// What `inspect` says of the value that is read from `bytes`.
    pub(super) fn inspect<T: Default>(
        self,
        bytes: &[u8],
        inspect: impl Fn(&dyn Source) -> T,
    ) -> Result<T, Error> {
        let mut result = T::default();
        (self.0)(bytes, &mut |value| result = inspect(value))?;
        Ok(result)
    }
}

/// By their paths.
type Changes<'a> = BTreeMap<String, Change<'a>>;

#[derive(Clone, Copy, PartialEq)]
enum Change<'a> {
    /// A struct with flattened fields came back without this field.
    Lost {
        key: &'a [u8],
        value: &'a [u8],
    },
    /// Bytes came back as text or a list, or a key that is no text as a struct's field.
    Misread,
    Other,
}

/// A value as it writes itself. Either form may hide what the other shows: a `Uuid` and its text
/// are alike in the readable one.
#[derive(Default)]
pub(super) struct Forms {
    readable: Bytes,
    compact: Bytes,
}

impl Forms {
    pub(super) fn of(value: &dyn Source) -> Self {
        let form = |style| value.write(style, Bytes::copy_from_slice).unwrap_or_default().bytes;
        Self { readable: form(Style::Readable), compact: form(Style::Compact) }
    }

    /// Those of the value that is read from `bytes`.
    pub(super) fn read(read: ReadBack<'_>, bytes: &[u8]) -> Result<Self, Error> {
        read.inspect(bytes, Self::of)
    }

    pub(super) fn is_kept_by(&self, back: &Self) -> bool {
        self.changes(back).is_empty()
    }

    pub(super) fn is_damaged_in(&self, back: &Self) -> bool {
        self.changes(back).values().any(|it| *it != Change::Other)
    }

    fn changes(&self, back: &Self) -> Changes<'_> {
        let mut found = Changes::new();
        compare(&self.compact, &back.compact, "", &mut found);
        for change in found.values_mut() {
            *change = Change::Other;
        }
        compare(self.readable_cbor(), back.readable_cbor(), "", &mut found);
        found
    }

    fn readable_cbor(&self) -> &[u8] {
        self.readable.get(1..).unwrap_or_default()
    }

    /// The readable form, with [`UNFIT`] in place of `part`, which is a slice of it.
    fn spoilt(&self, part: &[u8]) -> Vec<u8> {
        let start = part.as_ptr().addr() - self.readable.as_ptr().addr();
        [&self.readable[..start], &UNFIT, &self.readable[start + part.len()..]].concat()
    }
}

/// The encoding of `value` that changes it least. `first` has been tried.
pub(super) fn least_changed(
    value: &dyn Source,
    read: ReadBack<'_>,
    first: Bytes,
) -> Result<Bytes, Error> {
    let forms = Forms::of(value);
    let (back_forms, log) = read_log::record(|| Forms::read(read, &first));
    let back_forms = back_forms?;
    let mut changes = forms.changes(&back_forms);
    let mut best = first;

    let attempt = |bytes: Bytes| Some((forms.changes(&Forms::read(read, &bytes).ok()?), bytes));
    let compact = value.to_compact().ok().and_then(attempt);
    let json = value.to_json().ok().and_then(|json| attempt(from_json(&json)));
    let changed_by_json = json.as_ref().map(|(changes, _)| changes.clone()).unwrap_or_default();
    for (fewer, other) in compact.into_iter().chain(json) {
        if fewer.len() < changes.len() && fewer.keys().all(|path| changes.contains_key(path)) {
            changes.retain(|path, _| fewer.contains_key(path));
            best = other;
        }
    }

    // A field that was skipped by design is never looked at, so spoiling it changes no error. One
    // that was read changes the result. In a part that failed quietly, only the error changes.
    let cause_of_loss = |field: &[u8]| {
        if log.used_json {
            return Some(Error::new("its type does not read it from JSON"));
        }
        let about_width = log.errors.iter().find(|it| it.is_about_width());
        about_width.cloned().or_else(|| {
            let (again, second) = read_log::record(|| Forms::read(read, &forms.spoilt(field)));
            again.ok().filter(|again| back_forms.is_kept_by(again))?;
            let mut pairs = log.errors.iter().zip(&second.errors);
            pairs.find(|(first, second)| first != second).map(|(first, _)| first.clone())
        })
    };
    let mut probed = VecSet::new();
    let fault = changes.iter().find_map(|(path, change)| {
        let fault = match *change {
            Change::Misread if !changed_by_json.contains_key(path) => {
                "it would come back as another type".into()
            }
            Change::Lost { key, value } if probed.len() < PROBES_MAX && probed.insert(key) => {
                format!("it would be lost with its flattened part: {}", cause_of_loss(value)?)
            }
            _ => return None,
        };
        Some(path::prefixed(path, fault).on_reading_back())
    });
    fault.map_or(Ok(best), Err)
}

impl Error {
    pub(super) fn on_reading_back(self) -> Self {
        Self(format!("the value could not be read back: {self}"))
    }

    pub(super) fn is_about_width(&self) -> bool {
        self.0.contains("128 is not supported")
    }
}

/// The writer has bounded the depth.
fn compare<'a>(written: &'a [u8], back: &[u8], path: &str, found: &mut Changes<'a>) {
    if written == back || hash_cbor(written).is_some_and(|it| Some(it) == hash_cbor(back)) {
        return;
    }
    let (Ok((head, parts)), Ok((back_head, back_parts))) =
        (Reader::split(written), Reader::split(back))
    else {
        found.insert(path.into(), Change::Other);
        return;
    };
    let change = match (head, back_head) {
        (Item::Map(length), Item::Map(_)) => {
            return compare_maps(&parts, &back_parts, length.is_none(), path, found);
        }
        (Item::Array(_), Item::Array(_)) if parts.len() == back_parts.len() => {
            // It may be a set that serde has passed on as a list.
            if sorted_hashes(&parts) != sorted_hashes(&back_parts) {
                for (index, (part, back)) in parts.iter().zip(back_parts).enumerate() {
                    compare(part, back, &format!("{path}[{index}]"), found);
                }
            }
            return;
        }
        (Item::Set(_), Item::Set(_)) => {
            // The members are paired by chance, so only their faults mean anything.
            let mut within = Changes::new();
            for (part, back) in unmatched(&parts, &back_parts).zip(unmatched(&back_parts, &parts)) {
                compare(part, back, &format!("{path}[]"), &mut within);
            }
            found.extend(within.into_iter().filter(|(_, it)| *it != Change::Other));
            Change::Other
        }
        (Item::Bytes(_), Item::Text(_) | Item::Array(_)) => Change::Misread,
        _ => Change::Other,
    };
    found.insert(path.into(), change);
}

/// Keys and values alternate. serde announces no length for a struct with flattened fields.
fn compare_maps<'a>(
    written: &[&'a [u8]],
    back: &[&[u8]],
    is_flattened: bool,
    path: &str,
    found: &mut Changes<'a>,
) {
    let is_text = |key: &[u8]| matches!(Reader::new(key, false).item(), Ok(Item::Text(_)));
    let path_of =
        |key: &[u8]| format!("{path}.{:.KEY_CHARS_MAX$}", to_json(key).get().trim_matches('"'));
    let mut left: BTreeMap<_, _> = back.chunks_exact(2).map(|it| (hash_cbor(it[0]), it)).collect();
    let mut missing = Vec::new();
    for pair in written.chunks_exact(2) {
        match left.remove(&hash_cbor(pair[0])) {
            Some(back) if back[1] == pair[1] => {}
            Some(back) => compare(pair[1], back[1], &path_of(pair[0]), found),
            None => missing.push((pair[0], pair[1])),
        }
    }
    let has_gained_field = left.values().any(|it| is_text(it[0]));
    found.extend(left.values().map(|it| (path_of(it[0]), Change::Other)));
    for (key, value) in missing {
        let change = match is_text(key) {
            false if has_gained_field => Change::Misread,
            _ if is_flattened => Change::Lost { key, value },
            _ => Change::Other,
        };
        found.insert(path_of(key), change);
    }
}

fn sorted_hashes(items: &[&[u8]]) -> Vec<Option<u64>> {
    let mut hashes = Vec::from_iter(items.iter().map(|it| hash_cbor(it)));
    hashes.sort_unstable();
    hashes
}

fn unmatched<'a>(items: &[&'a [u8]], others: &[&[u8]]) -> std::vec::IntoIter<&'a [u8]> {
    let others = sorted_hashes(others);
    let mut items = items.to_vec();
    items.retain(|it| others.binary_search(&hash_cbor(it)).is_err());
    items.into_iter()
}
