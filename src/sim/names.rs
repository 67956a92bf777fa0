//! Runners number their nodes from 0. Scenario files and reports call them `a`, `b`, `c` and so on.

use crate::ids::NodeName;

/// From one node to another, in that direction only.
pub(crate) type Link = (usize, usize);

/// `a` to `z`, then `aa`, `ab` and so on.
pub(crate) fn node_name(node: usize) -> NodeName {
    let letter = |n: usize| char::from(b'a' + (n % 26) as u8);
    let letters = (node / 26).checked_sub(1).map(letter).into_iter().chain([letter(node)]);
    letters.collect::<String>().parse().expect("letters are a name")
}

/// The inverse of [`node_name`].
pub(crate) fn node_number(name: &str) -> usize {
    name.bytes().fold(0, |sum, letter| sum * 26 + usize::from(letter - b'a') + 1) - 1
}
