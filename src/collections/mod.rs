//! Ordered collections and sorts that are cheap to compile.
//!
//! Each `BTreeMap<K, V>` and each call of a slice's `sort*` makes the compiler optimise thousands of
//! lines of its own. Use those where the size grows with users' data or the code is hot, and these
//! elsewhere.

mod map;
mod set;
mod sort;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    map::VecMap,
    set::VecSet,
    sort::{sort_by, sort_by_key},
};
