use std::collections::{BTreeMap, BTreeSet};

use super::*;

#[test]
fn maps_and_sets_behave_and_serialize_as_the_standard_ones() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut map = VecMap::new();
    let mut standard_map = BTreeMap::new();
    let mut set = VecSet::new();
    let mut standard_set = BTreeSet::new();
    for value in 0..2000 {
        let key = random.u8(..40);
        match random.u8(..3) {
            0 => {
                assert_eq!(map.insert(key, value), standard_map.insert(key, value));
                assert_eq!(set.insert(key), standard_set.insert(key));
            }
            1 => {
                assert_eq!(map.remove(&key), standard_map.remove(&key));
                assert_eq!(set.remove(&key), standard_set.remove(&key));
            }
            _ => assert_eq!(map.entry(key).or_default(), standard_map.entry(key).or_default()),
        }
    }
    let ours = (map, set);
    let standard = (standard_map, standard_set);
    assert_eq!(format!("{ours:?}"), format!("{standard:?}"));
    let bytes = crate::codec::cbor::encode(&standard).unwrap();
    assert_eq!(crate::codec::cbor::encode(&ours).unwrap(), bytes);
    assert_eq!(crate::codec::cbor::decode(&bytes), Ok(ours));
}

#[test]
fn sorting_is_stable() {
    let mut random = fastrand::Rng::with_seed(1);
    for length in 0..200 {
        let mut items: Vec<_> = (0..length).map(|index| (random.u8(..20), index)).collect();
        let mut expected = items.clone();
        expected.sort_unstable();
        sort_by_key(&mut items, |(key, _)| *key);
        assert_eq!(items, expected);
    }
}
