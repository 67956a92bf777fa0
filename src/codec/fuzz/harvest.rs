//! Samples of every type that a simulated cluster decodes, so that a new message or record is
//! fuzzed without anyone having to list it.

use std::{cell::RefCell, collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use super::Target;

/// For each type. They differ in length or in their first byte, and so mostly in their variant.
const SAMPLES_MAX: usize = 24;

/// Longer ones are mostly users' bytes, where a mutation tries nothing.
const SAMPLE_BYTES_MAX: usize = 2048;

type Decode = fn(&[u8]) -> bool;

/// By format and type.
#[derive(Clone, Default)]
pub(crate) struct Harvest(Arc<Mutex<BTreeMap<(&'static str, &'static str), Crop>>>);

struct Crop {
    decode: Decode,
    samples: Vec<Vec<u8>>,
}

thread_local! {
    static HARVEST: RefCell<Option<Harvest>> = const { RefCell::new(None) };
}

/// Called by the decoder of a `T` with each input.
pub(crate) fn observe<T>(format: &'static str, bytes: &[u8], decode: Decode) {
    keep((format, std::any::type_name::<T>()), bytes, decode);
}

fn keep(name: (&'static str, &'static str), bytes: &[u8], decode: Decode) {
    let Ok(Some(harvest)) = HARVEST.try_with(|it| it.borrow().clone()) else { return };
    let mut crops = harvest.0.lock();
    let samples = &mut crops.entry(name).or_insert(Crop { decode, samples: Vec::new() }).samples;
    let is_new = samples.iter().all(|it| (it.len(), it.first()) != (bytes.len(), bytes.first()));
    if is_new && samples.len() < SAMPLES_MAX && bytes.len() <= SAMPLE_BYTES_MAX {
        samples.push(bytes.into());
    }
}

impl Harvest {
    /// Takes all that this thread decodes from now on.
    pub(crate) fn begin(&self) {
        HARVEST.set(Some(self.clone()));
    }

    /// With their names. A sample that holds an address decodes only on a node, and is left out.
    pub(crate) fn targets(&self) -> Vec<(String, Target)> {
        let crops = std::mem::take(&mut *self.0.lock());
        let targets =
            crops.into_iter().filter_map(|((format, of), Crop { decode, mut samples })| {
                samples.retain(|sample| decode(sample));
                let name = format!("{format} of {of}");
                (!samples.is_empty()).then(|| (name.clone(), Target::new(&name, samples, decode)))
            });
        targets.collect()
    }
}
