//! The description of a pipeline.

use std::{fmt, marker::PhantomData, time::Duration};

use super::{Error, Item, Producer, Stage, producer::Source, stage::Plan, unwrap_item};

/// A producer and the stages after it. `T` is what the last of them gives.
#[must_use]
pub struct PipelineSpec<T> {
    pub(super) blueprint: Blueprint,
    output: PhantomData<fn() -> T>,
}

/// A specification without its types.
pub(super) struct Blueprint {
    pub(super) name: String,
    pub(super) source: Box<dyn Source>,
    pub(super) position: u64,
    pub(super) stages: Vec<Plan>,
    pub(super) patience: Duration,
}

impl<T> PipelineSpec<T> {
    /// A pipeline without stages. The name must be unique among the node's actors.
    pub fn new(name: impl AsRef<str>, producer: Producer<T>) -> Self {
        let Producer { source, position, .. } = producer;
        let stages = Vec::new();
        let patience = Duration::from_secs(60);
        let blueprint =
            Blueprint { name: name.as_ref().into(), source, position, stages, patience };
        Self { blueprint, output: PhantomData }
    }

    /// Adds a stage.
    pub fn then<O>(mut self, stage: Stage<T, O>) -> PipelineSpec<O> {
        self.blueprint.stages.push(stage.plan);
        PipelineSpec { blueprint: self.blueprint, output: PhantomData }
    }

    /// Adds a stage whose every result is any number of items: an `Option` filters, and a `Vec`
    /// splits. They count as one against the stage's demand, until the last has been taken.
    pub fn then_flatten<O>(mut self, stage: Stage<T, O>) -> PipelineSpec<O::Item>
    where
        O: IntoIterator<Item: Send + 'static> + 'static,
    {
        let mut plan = stage.plan;
        plan.spread =
            |result| unwrap_item::<O>(result).into_iter().map(|it| Box::new(it) as Item).collect();
        self.blueprint.stages.push(plan);
        PipelineSpec { blueprint: self.blueprint, output: PhantomData }
    }

    /// How long it waits for a producer that keeps failing, or for an address that takes nothing,
    /// before it fails itself. The default is a minute.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.blueprint.patience = patience;
        self
    }
}

impl Blueprint {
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
        let stages: Vec<_> = self.blueprint.stages.iter().map(|stage| &stage.name).collect();
        write!(f, "PipelineSpec({:?}, {stages:?})", self.blueprint.name)
    }
}
