//! What one release of an application reads and writes, and how gossip carries that.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{Format, Versions};
use crate::collections::{VecMap, VecSet};

/// The key in gossip of the digest. The parts of the JSON text have this key and their number.
const KEY: &str = "reads";

/// Half of what one value of gossip may have.
const PART_BYTES: usize = 4 * 1024;

/// Some thousands of names. The roster has one such text for each release that runs.
const TEXT_BYTES_MAX: usize = 128 * 1024;

/// Formats that are named in one error.
const NAMED_MAX: usize = 8;

/// What other nodes need to know of a release.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FormatSupport {
    pub(super) reads: Versions,
    /// It lacks these on purpose, and so is not too old for them.
    dropped: VecSet<Format>,
}

/// The release that this node runs.
#[derive(Debug, Clone, Default)]
pub(crate) struct Release {
    pub(super) support: FormatSupport,
    /// The highest versions that it writes.
    pub(super) writes: Versions,
}

impl FormatSupport {
    pub(super) fn drops(&self, format: &Format) -> bool {
        self.dropped.contains(format) || format.whole().is_some_and(|it| self.dropped.contains(&it))
    }

    /// What of `stored` it neither reads nor has dropped, in words.
    pub(super) fn unreadable_of(&self, stored: &Versions) -> Option<String> {
        let is_lacking = |(format, version): &(&Format, &u32)| {
            self.reads.get(*format).is_none_or(|read| read < *version) && !self.drops(format)
        };
        let lacking: VecMap<_, _> = stored.iter().filter(is_lacking).collect();
        // Of a type that it lacks altogether, the parts go without saying.
        let is_implied =
            |whole: Format| lacking.contains_key(&whole) && !self.reads.contains_key(&whole);
        let named = lacking.iter().filter(|(format, _)| !format.whole().is_some_and(is_implied));
        let mut words: Vec<_> = named
            .map(|(format, version)| match self.reads.get(*format) {
                Some(read) => format!("version {version} of {format} (it reads up to {read})"),
                None => format.to_string(),
            })
            .collect();
        if words.len() > NAMED_MAX {
            let more = words.split_off(NAMED_MAX).len();
            words.push(format!("and {more} more"));
        }
        (!words.is_empty()).then(|| words.join(", "))
    }

    fn text(&self) -> String {
        serde_json::to_string(self).expect("it holds only plain data")
    }

    pub(super) fn digest(&self) -> u64 {
        xxh3_64(self.text().as_bytes())
    }

    pub(super) fn gossiped_digest(values: &BTreeMap<String, String>) -> Option<u64> {
        values.get(KEY)?.parse().ok()
    }

    /// `None` until all parts have arrived.
    pub(super) fn from_gossip(values: &BTreeMap<String, String>) -> Option<Self> {
        let parts = (0..).map_while(|part: usize| values.get(&format!("{KEY}:{part}")));
        serde_json::from_str(&parts.map(String::as_str).collect::<String>()).ok()
    }
}

impl Release {
    /// Adds a format that has no versions.
    pub(crate) fn has(&mut self, format: Format) {
        self.add(format, 1, Some(1));
    }

    pub(crate) fn add(&mut self, format: Format, reads: u32, writes: Option<u32>) {
        self.writes.extend(writes.map(|version| (format.clone(), version)));
        self.support.reads.insert(format, reads);
    }

    /// Completes the description with what the application has dropped, and checks it.
    pub(crate) fn finish(mut self, dropped: &[String]) -> Result<Self, String> {
        for text in dropped {
            let format = Format::parse(text)?;
            if self.support.reads.contains_key(&format) {
                return Err(format!("{format} is dropped, and the builder was given it too"));
            }
            self.support.dropped.insert(format);
        }
        match self.support.text().len() {
            ..=TEXT_BYTES_MAX => Ok(self),
            bytes => Err(format!(
                "the names of the application's types, messages and activities take {bytes} \
                 bytes; the limit is {TEXT_BYTES_MAX}"
            )),
        }
    }

    pub(crate) fn to_gossip(&self) -> BTreeMap<String, String> {
        let mut values = BTreeMap::from([(KEY.into(), self.support.digest().to_string())]);
        let text = self.support.text();
        let mut rest = &*text;
        while !rest.is_empty() {
            let (part, after) = rest.split_at(rest.floor_char_boundary(PART_BYTES));
            values.insert(format!("{KEY}:{}", values.len() - 1), part.into());
            rest = after;
        }
        values
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_repertoire_is_read_only_when_all_its_parts_have_come() {
        let mut release = Release::default();
        (0..900).for_each(|n| release.has(Format::activity(&format!("größe-{n}"))));
        let mut values = release.to_gossip();
        assert!(values.len() > 4 && values.values().all(|it| it.len() <= PART_BYTES));
        assert_eq!(FormatSupport::from_gossip(&values).as_ref(), Some(&release.support));
        values.remove("reads:2");
        assert_eq!(FormatSupport::from_gossip(&values), None);

        (0..9000).for_each(|n| release.has(Format::activity(&format!("more-{n}"))));
        assert!(release.finish(&[]).unwrap_err().contains("the limit is 131072"));
    }

    #[test]
    fn only_what_is_well_named_and_absent_can_be_dropped() {
        let mut release = Release::default();
        release.has(Format::queue("mail"));
        let finish = |name: &str| release.clone().finish(&[name.into()]);
        assert!(finish("account").unwrap_err().contains("like \"entity:account\""));
        assert!(finish("queue:mail").unwrap_err().contains("was given it too"));
        let stored = [(Format::entity("a"), 3), (Format::command("a", "b"), 1)].into();
        assert_eq!(release.support.unreadable_of(&stored).unwrap(), "entity:a");
        assert_eq!(finish("entity:a").unwrap().support.unreadable_of(&stored), None);
    }

    #[test]
    fn a_repertoire_matches_its_fixtures() {
        crate::codec::fixtures::Samples::default()
            .json::<FormatSupport>("repertoire", FormatSupport::text)
            .check("wire", "releases");
    }
}
