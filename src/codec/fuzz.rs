//! A seeded mutation fuzzer for our decoders: no input may make one panic, hang, or allocate far
//! more than it was given.
//!
//! Each run of the tests tries the same few inputs. `FUZZ_SCALE=100` tries a hundred times as
//! many, and `FUZZ_SEED` picks others.

mod harvest;
mod mutate;
mod tests;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

use parking_lot::Mutex;

pub(crate) use self::harvest::{Harvest, observe};

/// serde reserves up to 1 MiB for a collection before it has seen the elements.
const ALLOCATION_FREE: usize = 2 * 1024 * 1024;

/// Inputs that were accepted are mutated further, up to this many.
const CORPUS_MAX: usize = 256;

/// No decoder needs a thousandth of this, so only a hang reaches it.
const HANG: Duration = Duration::from_secs(60);

/// Says whether it accepted the input.
type Decode = dyn FnMut(&[u8]) -> bool + Send;

/// One decoder, and valid inputs for it.
pub(crate) struct Target {
    name: String,
    samples: Vec<Vec<u8>>,
    decode: Box<Decode>,
    allocation_max: usize,
}

impl Target {
    pub(crate) fn new(
        name: &str,
        samples: impl IntoIterator<Item = impl AsRef<[u8]>>,
        decode: impl FnMut(&[u8]) -> bool + Send + 'static,
    ) -> Self {
        let samples = samples.into_iter().map(|it| it.as_ref().to_vec()).collect();
        Self { name: name.into(), samples, decode: Box::new(decode), allocation_max: 0 }
    }

    /// For a decoder that reserves what its input announces, up to a stated limit.
    pub(crate) fn reserving(self, allocation_max: usize) -> Self {
        Self { allocation_max, ..self }
    }

    /// Tries `rounds` inputs, times the scale, and panics at the first finding.
    #[track_caller]
    pub(crate) fn fuzz(self, rounds: u64) {
        if let Err(finding) = self.findings(rounds) {
            panic!("{finding}");
        }
    }

    pub(crate) fn findings(mut self, rounds: u64) -> Result<(), String> {
        let setting = |name| std::env::var(name).ok().map(|it| it.parse::<u64>().expect(name));
        let rounds = rounds * setting("FUZZ_SCALE").unwrap_or(1);
        let seed = setting("FUZZ_SEED").unwrap_or(1);
        let name = self.name.clone();
        let current = Arc::<Mutex<(u64, Vec<u8>)>>::default();
        let (sender, outcome) = mpsc::channel();
        let shown = current.clone();
        std::thread::spawn(move || sender.send(self.search(seed, rounds, &shown)));
        let mut seen = None;
        let problem = loop {
            match outcome.recv_timeout(HANG) {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(problem)) => break problem,
                Err(RecvTimeoutError::Disconnected) => break "broke the fuzzer".into(),
                Err(RecvTimeoutError::Timeout) => {
                    let round = Some(current.lock().0);
                    if std::mem::replace(&mut seen, round) == round {
                        break "hangs".into();
                    }
                }
            }
        };
        let (round, input) = &*current.lock();
        Err(format!("{name} {problem}, in round {round} of seed {seed}: {}", input.escape_ascii()))
    }

    fn search(
        &mut self,
        seed: u64,
        rounds: u64,
        current: &Mutex<(u64, Vec<u8>)>,
    ) -> Result<(), String> {
        let mut corpus = self.samples.clone();
        let mut random = fastrand::Rng::with_seed(seed);
        for sample in &corpus {
            *current.lock() = (0, sample.clone());
            if !self.attempt(sample)? {
                return Err("refuses a sample".into());
            }
        }
        let samples = corpus.len();
        let mut accepted = 0;
        // Or the corpus would drift towards long inputs, which cost more and try nothing new.
        let kept_bytes_max = 64 + 2 * corpus.iter().map(Vec::len).max().unwrap_or_default();
        for round in 1..=rounds {
            let input = mutate::mutant(&corpus, samples, &mut random);
            *current.lock() = (round, input.clone());
            if self.attempt(&input)? {
                accepted += 1;
                match corpus.len() - samples {
                    _ if input.len() > kept_bytes_max => {}
                    CORPUS_MAX => corpus[samples + random.usize(..CORPUS_MAX)] = input,
                    _ => corpus.push(input),
                }
            }
        }
        println!("{}: {rounds} inputs from {samples} samples, {accepted} accepted", self.name);
        Ok(())
    }

    fn attempt(&mut self, input: &[u8]) -> Result<bool, String> {
        LARGEST.set(0);
        let accepted = catch_unwind(AssertUnwindSafe(|| (self.decode)(input)))
            .map_err(|panic| crate::actor::Exit::from_panic(&*panic).to_string())?;
        match LARGEST.get() {
            bytes if bytes <= self.allocation_max.max(ALLOCATION_FREE + 256 * input.len()) => {
                Ok(accepted)
            }
            bytes => Err(format!("allocates {bytes} bytes for {}", input.len())),
        }
    }
}

thread_local! {
    /// The largest allocation of this thread, if it was over [`ALLOCATION_FREE`].
    static LARGEST: Cell<usize> = const { Cell::new(0) };
}

struct Watching;

#[global_allocator]
static ALLOCATOR: Watching = Watching;

#[inline(always)]
fn note(bytes: usize) {
    if bytes > ALLOCATION_FREE {
        LARGEST.set(LARGEST.get().max(bytes));
    }
}

// SAFETY: each method passes its arguments on to the system's allocator, whose contract is the
// same. `note` neither allocates nor panics: its cell is constant and has no destructor.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note(layout.size());
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        note(layout.size());
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        note(size);
        unsafe { System.realloc(old, layout, size) }
    }

    unsafe fn dealloc(&self, old: *mut u8, layout: Layout) {
        unsafe { System.dealloc(old, layout) }
    }
}
