use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::*;

const SHARDS: u16 = 64;

type Placed = Vec<Vec<NodeName>>;

fn site(name: &str, zone: usize, region: usize) -> Site {
    let zone = Some(format!("z{zone}"));
    let region = Some(format!("r{region}"));
    Site { name: name.parse().unwrap(), zone, region }
}

/// Nodes with seeded names, in zones of these sizes within one region.
fn zones(sizes: &[usize], seed: u64) -> Vec<Site> {
    let mut random = Rng::with_seed(seed);
    let each = sizes.iter().enumerate().flat_map(|(zone, &size)| vec![zone; size]);
    each.map(|zone| site(&format!("n{}", random.u64(..)), zone, 0)).collect()
}

/// Up to 12 nodes, scattered over up to 3 regions of up to 3 zones.
fn scattered(random: &mut Rng) -> Vec<Site> {
    let zones = random.usize(1..=3);
    let regions = random.usize(1..=3);
    (0..random.usize(1..=12))
        .map(|_| {
            site(&format!("n{}", random.u64(..)), random.usize(..zones), random.usize(..regions))
        })
        .collect()
}

fn place(
    sites: &[Site],
    shards: u16,
    replicas: usize,
    pins: &BTreeMap<ShardId, NodeName>,
) -> Placed {
    place_by(sites, shards, replicas, pins, |_| LeadPreference::Ordinary)
}

fn unpinned(sites: &[Site], replicas: usize) -> Placed {
    place(sites, SHARDS, replicas, &BTreeMap::new())
}

fn counts<'a>(names: impl Iterator<Item = &'a NodeName>) -> BTreeMap<&'a NodeName, usize> {
    let mut counts = BTreeMap::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    counts
}

/// Pairs of these nodes in one region, and in one zone.
fn neighbours(nodes: &[&Site]) -> (usize, usize) {
    let pairs =
        || nodes.iter().enumerate().flat_map(|(i, a)| nodes[..i].iter().map(move |b| (a, b)));
    let near = || pairs().filter(|(a, b)| a.region == b.region);
    (near().count(), near().filter(|(a, b)| a.zone == b.zone).count())
}

fn lookup<'a>(sites: &'a [Site], names: &[NodeName]) -> Vec<&'a Site> {
    sites.iter().filter(|site| names.contains(&site.name)).collect()
}

#[test]
fn golden_values_never_change() {
    let shards =
        ["", "seat-12", "nœud", &"x".repeat(300)].map(|key| shard_of(key.as_bytes(), 64).0);
    let sites: Vec<_> = (0..5).map(|n| site(&"abcde"[n..=n], n % 3, 0)).collect();
    let text = |nodes: &Vec<NodeName>| nodes.iter().map(NodeName::as_str).collect::<String>();
    let placed: Vec<_> = place(&sites, 8, 3, &BTreeMap::new()).iter().map(text).collect();
    let large: String = unpinned(&zones(&[20, 17, 13], 1), 3).iter().map(text).collect();
    assert_eq!(
        (shards, &*placed.join(" "), &*text(&place_control(&sites, 3)), xxh3_64(large.as_bytes())),
        ([11, 35, 33, 41], "abc dbc dcb ace bdc eac cde cae", "cab", 18201939365623121300)
    );
}

#[test]
fn keys_fall_evenly_on_shards() {
    for shards in [1, 7, 64] {
        let mut keys = vec![0; shards.into()];
        for key in 0..u32::from(shards) * 1_000 {
            keys[shard_of(format!("user-{key}").as_bytes(), shards).index()] += 1;
        }
        assert!(keys.iter().all(|keys| (880..1_120).contains(keys)), "{keys:?}");
    }
}

#[test]
fn no_nodes_or_no_replicas_place_nothing() {
    assert_eq!(place(&[], 2, 3, &BTreeMap::new()), [[], []]);
    assert_eq!(place(&zones(&[2], 1), 2, 0, &BTreeMap::new()), [[], []]);
    assert_eq!(place_control(&[], 3), []);
}

#[test]
fn the_order_of_sites_does_not_matter() {
    for seed in 0..40 {
        let random = &mut Rng::with_seed(seed);
        let mut sites = scattered(random);
        let before = (unpinned(&sites, 3), place_control(&sites, 3));
        sites.push(sites[0].clone());
        random.shuffle(&mut sites);
        assert_eq!((unpinned(&sites, 3), place_control(&sites, 3)), before, "seed {seed}");
    }
}

#[test]
fn every_shard_is_on_distinct_nodes_and_no_choice_is_better_spread() {
    for seed in 0..100 {
        let random = &mut Rng::with_seed(seed);
        let sites = scattered(random);
        let replicas = random.usize(1..=5);
        let size = replicas.min(sites.len());
        let choices = (0..1u32 << sites.len()).filter(|set| set.count_ones() as usize == size);
        let best = choices.map(|set| {
            let members = (0..sites.len()).filter(|n| set >> n & 1 == 1);
            neighbours(&members.map(|n| &sites[n]).collect::<Vec<_>>())
        });
        let best = best.min().unwrap();
        for nodes in unpinned(&sites, replicas).iter().chain([&place_control(&sites, replicas)]) {
            let found = lookup(&sites, nodes);
            assert_eq!(
                (nodes.len(), found.len(), neighbours(&found)),
                (size, size, best),
                "{seed}"
            );
        }
    }
}

#[test]
fn every_node_leads_its_share() {
    let shapes: [&[usize]; 9] =
        [&[3], &[4], &[6], &[50], &[1, 2], &[1, 5], &[2, 4], &[1, 1, 10], &[17, 17, 16]];
    for seed in 0..12 {
        let shaped = shapes.map(|sizes| zones(sizes, seed));
        for sites in shaped.into_iter().chain([scattered(&mut Rng::with_seed(seed))]) {
            for replicas in [1, 2, 3, 5] {
                let placed = unpinned(&sites, replicas);
                let leads = counts(placed.iter().map(|nodes| &nodes[0]));
                let cap = (usize::from(SHARDS) * 11).div_ceil(sites.len() * 10);
                let least = sites.iter().map(|site| leads.get(&site.name).map_or(0, |&n| n)).min();
                assert!(
                    least.unwrap() + 2 > usize::from(SHARDS) * 9 / (sites.len() * 10),
                    "seed {seed}: {leads:?}"
                );
                assert!(leads.values().all(|&leads| leads <= cap), "seed {seed}: {leads:?}");
            }
        }
    }
}

#[test]
fn nodes_of_a_zone_hold_about_as_many_replicas() {
    for seed in 0..60 {
        let sites = scattered(&mut Rng::with_seed(seed));
        let placed = unpinned(&sites, 3);
        let held = counts(placed.iter().flatten());
        for (a, b) in sites.iter().flat_map(|a| sites.iter().map(move |b| (a, b))) {
            if (&a.zone, &a.region) == (&b.zone, &b.region) {
                let a = held[&a.name];
                let b = held[&b.name];
                assert!(a <= (b * 11 / 10).max(b + 1), "seed {seed}: {held:?}");
            }
        }
    }
}

#[test]
fn the_leads_of_a_dead_node_fall_evenly_on_the_others() {
    let shapes: [(&[usize], usize); 6] =
        [(&[3], 2), (&[4], 3), (&[5], 4), (&[6], 5), (&[2, 2, 2], 4), (&[50], 49)];
    for (sizes, heirs) in shapes {
        for seed in 0..20 {
            let sites = zones(sizes, seed);
            let placed = unpinned(&sites, 3);
            for dead in &sites {
                let led = || placed.iter().filter(|nodes| nodes[0] == dead.name);
                let inherited = counts(led().map(|nodes| &nodes[1]));
                let cap = led().count().div_ceil(heirs) + usize::from((4..=5).contains(&heirs));
                assert!(inherited.values().all(|&n| n <= cap), "{sizes:?}, {seed}: {inherited:?}");
            }
        }
    }
}

/// Read backwards, the join of a node is its loss, with as many moves.
#[test]
fn a_join_or_a_loss_moves_few_replicas() {
    const SEEDS: u64 = 40;
    // Zones after the join; the most replicas and the most leads that may move, on average.
    let cases: [(&[usize], f64, f64); 7] = [
        (&[4], 50.0, 21.0),
        (&[5], 46.0, 19.0),
        (&[6], 40.0, 17.0),
        (&[1, 1, 2], 34.0, 21.0),
        (&[2, 2, 2], 34.0, 16.0),
        (&[50], 16.0, 6.0),
        (&[16, 17, 17], 12.0, 5.0),
    ];
    for (sizes, replicas_max, leads_max) in cases {
        let mut replicas = 0;
        let mut leads = 0;
        let mut needed = 0;
        let mut worst = 0;
        for seed in 0..SEEDS {
            let sites = zones(sizes, seed);
            let (joiner, others) = sites.split_last().unwrap();
            let before = unpinned(others, 3);
            let after = unpinned(&sites, 3);
            let shards = || before.iter().zip(&after);
            let moved =
                shards().flat_map(|(old, new)| new.iter().filter(|node| !old.contains(node)));
            let moved = moved.count();
            worst = worst.max(moved);
            replicas += moved;
            leads += shards().filter(|(old, new)| old[0] != new[0]).count();
            needed += after.iter().flatten().filter(|node| **node == joiner.name).count();
        }
        let [replicas, leads, needed] = [replicas, leads, needed].map(|n| n as f64 / SEEDS as f64);
        let figures =
            format!("{sizes:?}: {replicas} moves, {worst} at worst, for {needed}; {leads} leads");
        println!("{figures}");
        assert!(replicas <= replicas_max && leads <= leads_max, "{figures}");
        assert!(worst as f64 <= 2.0 * replicas_max, "{figures}");
    }
}

#[test]
fn a_join_replaces_at_most_one_control_voter() {
    for seed in 0..100 {
        let sites = zones(&[2, 2, 3], seed);
        let before = place_control(&sites[..6], 3);
        let after = place_control(&sites, 3);
        assert!(after.iter().all(|node| before.contains(node) || *node == sites[6].name), "{seed}");
    }
}

#[test]
fn a_pin_changes_one_shard_and_keeps_it_spread() {
    for seed in 0..60 {
        let random = &mut Rng::with_seed(seed);
        let sites = zones(&[3, 2, 2], seed);
        let shard = ShardId(random.u16(..SHARDS));
        let node = &sites[random.usize(..7)].name;
        let mut free = unpinned(&sites, 3);
        let mut pinned = place(&sites, SHARDS, 3, &[(shard, node.clone())].into());

        let old = free.remove(shard.index());
        let new = pinned.remove(shard.index());
        assert_eq!(pinned, free);
        assert_eq!((&new[0], new.iter().collect::<BTreeSet<_>>().len()), (node, 3));
        assert!(new[1..].iter().all(|node| old.contains(node)));
        assert_eq!(neighbours(&lookup(&sites, &new)), (3, 0), "seed {seed}");
    }
}

#[test]
fn pins_on_unknown_nodes_and_shards_are_ignored() {
    let sites = zones(&[4], 1);
    let pins = [(ShardId(1), "gone".parse().unwrap()), (ShardId::CONTROL, sites[0].name.clone())];
    assert_eq!(place(&sites, SHARDS, 3, &pins.into()), unpinned(&sites, 3));
}

#[test]
fn leads_go_evenly_to_the_preferred_region_and_no_replica_moves() {
    let sites: Vec<_> = (0..6).map(|n| site(&format!("n{n}"), n % 2, n / 2)).collect();
    let standing = |site: &Site| match site.region.as_deref() {
        Some("r1") => LeadPreference::Preferred,
        _ => LeadPreference::Ordinary,
    };
    let outside = BTreeMap::from([(ShardId(0), sites[0].name.clone())]);
    let placed = place_by(&sites, SHARDS, 3, &outside, standing);
    let leads = counts(placed.iter().map(|nodes| &nodes[0]));
    assert!(leads.keys().copied().eq([&sites[2].name, &sites[3].name]), "{leads:?}");
    assert!(leads.values().all(|&leads| leads >= 28), "{leads:?}");
    let sets = |placed: Placed| placed.into_iter().map(BTreeSet::from_iter).collect::<Vec<_>>();
    assert_eq!(sets(placed), sets(unpinned(&sites, 3)));
}

#[test]
fn a_shunned_node_leads_nothing_even_with_one_replica_and_other_leads_stay() {
    let sites = zones(&[2, 2], 3);
    let standing = |site: &Site| {
        if *site == sites[0] { LeadPreference::Shunned } else { LeadPreference::Ordinary }
    };
    for replicas in [1, 3] {
        let pins = BTreeMap::from([(ShardId(5), sites[0].name.clone())]);
        let placed = place_by(&sites, SHARDS, replicas, &pins, standing);
        for (now, before) in placed.iter().zip(unpinned(&sites, replicas)) {
            assert!(now[0] != sites[0].name && (before[0] == sites[0].name || *now == before));
        }
    }
}
