//! Cuts text such as "1 minute, 30 seconds" into plain numbers and their units.

pub(super) struct Term<'a> {
    /// Digits, with at most a decimal point between them.
    pub(super) number: String,
    /// Empty if there is none.
    pub(super) unit: &'a str,
}

/// `form` describes what the text should have been.
pub(super) fn split<'a>(text: &'a str, form: &str) -> Result<Vec<Term<'a>>, String> {
    let mut rest = text.trim();
    let mut terms = Vec::new();
    loop {
        let (written, after) = rest.split_at(number_length(rest));
        let number = match readings(written) {
            [Some(one), Some(other)] => {
                return Err(format!("{written} can be read in two ways: write {one} or {other}"));
            }
            [one, other] => one.or(other).ok_or_else(|| format!("{text:?} is not {form}"))?,
        };
        let after = after.trim_start();
        let letters = after.find(|c: char| !c.is_alphabetic()).unwrap_or(after.len());
        let (unit, after) = after.split_at(letters);
        terms.push(Term { number, unit });
        if after.is_empty() {
            return Ok(terms);
        }
        rest = after.strip_prefix(',').unwrap_or(after).trim_start();
        rest = rest.strip_prefix("and").unwrap_or(rest).trim_start();
    }
}

/// A space belongs to a number only before a group of three digits.
fn number_length(text: &str) -> usize {
    let is_beyond = |&(at, c): &(usize, char)| match c {
        '0'..='9' | '.' | ',' | '_' => false,
        _ if c.is_whitespace() => {
            text[at + c.len_utf8()..].bytes().take_while(u8::is_ascii_digit).count() != 3
        }
        _ => true,
    };
    text.char_indices().find(is_beyond).map_or(text.len(), |(at, _)| at)
}

/// As a whole number in groups of thousands, and as a number with a fraction. A lone point is
/// always a decimal point, as it is in TOML.
fn readings(written: &str) -> [Option<String>; 2] {
    let digits: String = written.chars().filter(|c| *c != '_' && !c.is_whitespace()).collect();
    let groups: Vec<_> = digits.split(['.', ',']).collect();
    let are_thousands = (1..=3).contains(&groups[0].len())
        && !groups[0].starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3);
    let has_point = digits.contains('.');
    let has_comma = digits.contains(',');
    match groups[..] {
        [""] | [_, ""] => [None, None],
        [whole] => [Some(whole.to_owned()), None],
        [whole, fraction] => [
            (are_thousands && has_comma).then(|| groups.concat()),
            Some(format!("{whole:0>1}.{fraction}")),
        ],
        _ => [(are_thousands && has_point != has_comma).then(|| groups.concat()), None],
    }
}
