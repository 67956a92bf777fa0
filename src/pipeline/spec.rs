//! The description of a pipeline.

use std::{fmt, marker::PhantomData, time::Duration};

use super::{
    Error, Producer, Stage,
    item::{Item, unwrap_item},
    producer::UntypedProducer,
    stage::StageSpec,
};

/// A producer and the stages after it. `T` is what the last of them gives.
#[must_use]
pub struct PipelineSpec<T> {
    pub(super) untyped: UntypedSpec,
    output: PhantomData<fn() -> T>,
}

/// A specification without its types.
pub(super) struct UntypedSpec {
    pub(super) name: String,
    pub(super) source: UntypedProducer,
    pub(super) stages: Vec<StageSpec>,
    pub(super) patience: Duration,
}

impl<T> PipelineSpec<T> {
    /// A pipeline without stages. The name must be unique among the node's actors.
    pub fn new(name: impl AsRef<str>, producer: Producer<T>) -> Self {
        let name = name.as_ref().into();
        let patience = Duration::from_secs(60);
        let untyped = UntypedSpec { name, source: producer.source, stages: Vec::new(), patience };
        Self { untyped, output: PhantomData }
    }

    /// Adds a stage.
    pub fn then<O>(mut self, stage: Stage<T, O>) -> PipelineSpec<O> {
        self.untyped.stages.push(stage.spec);
        PipelineSpec { untyped: self.untyped, output: PhantomData }
    }

    /// Adds a stage whose every result is any number of items: an `Option` filters, and a `Vec`
    /// splits. They count as one against the stage's demand, until the last has been taken.
    pub fn then_flatten<O>(mut self, stage: Stage<T, O>) -> PipelineSpec<O::Item>
    where
        O: IntoIterator<Item: Send + 'static> + 'static,
    {
        let mut spec = stage.spec;
        spec.spread =
            |result| unwrap_item::<O>(result).into_iter().map(|it| Box::new(it) as Item).collect();
        self.untyped.stages.push(spec);
        PipelineSpec { untyped: self.untyped, output: PhantomData }
    }

    /// How long it waits for a producer that keeps failing, or for an address that takes nothing,
    /// before it fails itself. The default is a minute.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.untyped.patience = patience;
        self
    }
}

impl UntypedSpec {
    pub(super) fn check(&self) -> Result<(), Error> {
        let name = &self.name;
        if name.is_empty() {
            return Err(Error::Invalid("a pipeline needs a name".into()));
        }
        if self.stages.is_empty() {
            return Err(Error::Invalid(format!("pipeline {name:?} needs at least one stage")));
        }
        for (at, stage) in self.stages.iter().enumerate() {
            let is_twin = self.stages[..at].iter().any(|earlier| earlier.name == stage.name);
            let twin = || is_twin.then(|| "has the name of an earlier stage".to_owned());
            if let Some(fault) = stage.fault().or_else(twin) {
                let stage = &stage.name;
                return Err(Error::Invalid(format!(
                    "stage {stage:?} of pipeline {name:?} {fault}"
                )));
            }
        }
        Ok(())
    }
}

impl<T> fmt::Debug for PipelineSpec<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stages: Vec<_> = self.untyped.stages.iter().map(|stage| &stage.name).collect();
        write!(f, "PipelineSpec({:?}, {stages:?})", self.untyped.name)
    }
}
