//! Keeps the values of secrets out of errors, even in a file that is not valid TOML.

/// Line `number` of `text`, from 1, cut off where a secret's value would begin.
pub(super) fn line_to_show(text: &str, number: usize) -> String {
    if continues_secret(text, number) {
        return "…".into();
    }
    let line = text.lines().nth(number - 1).unwrap_or_default();
    let mut start = 0;
    for (end, _) in line.match_indices(['=', ':', ' ', '\t']) {
        if is_secret(&line[start..end]) {
            return format!("{} …", &line[..end]);
        }
        start = end;
    }
    line.into()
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

/// Whether a key, even a misspelt one, holds something that must stay out of logs.
pub(super) fn is_secret(key: &str) -> bool {
    key.to_lowercase().split(|c: char| !c.is_alphabetic()).any(|word| {
        let mut secrets = ["secret", "token", "password"].into_iter();
        secrets.any(|secret| strsim::osa_distance(word, secret) <= 1)
    })
}
