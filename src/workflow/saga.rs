//! Steps that are undone if a later one fails.

use std::{cell::RefCell, fmt};

use futures_util::FutureExt;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Activity, Context, ErrorKind, WorkflowError,
    limits::PENDING_MAX,
    machine::{Command, StepGuard},
};

/// The compensations of the steps so far. See [`Context::saga`].
pub struct Saga {
    ctx: Context,
    /// A saga within this one has a higher number.
    number: u64,
    first_step: u64,
    compensations: RefCell<Vec<Command>>,
}

impl Context {
    /// Runs `body`. If that fails, or the workflow is cancelled before it has ended, its
    /// compensations run: last in, first out, and only once every step that it began has ended or
    /// timed out. They also run if this future is dropped, and the workflow ends only after them.
    /// A saga that was dropped within `body` is undone before this one.
    ///
    /// Neither a cancellation nor a limit stops a compensation. One that fails for good skips no
    /// other, and is kept for an operator to retry.
    ///
    /// # Errors
    /// The body's own error, whatever became of the compensations.
    pub async fn saga<T>(
        &self,
        body: impl AsyncFnOnce(&Saga) -> Result<T, WorkflowError>,
    ) -> Result<T, WorkflowError> {
        let first_step = self.state.borrow().next_step;
        let number = self.state.borrow_mut().new_saga();
        let saga =
            Saga { ctx: self.clone(), number, first_step, compensations: RefCell::default() };
        let error = match body(&saga).await {
            Ok(_) if self.guard == StepGuard::Plain && self.is_cancelled() => {
                WorkflowError::cancelled()
            }
            Ok(output) => {
                saga.compensations.take();
                return Ok(output);
            }
            Err(error) => error,
        };
        saga.undo();
        let is_undone = || !self.state.borrow().undoing.contains_key(&number);
        let _ = saga.compensating().wait_until(is_undone).await;
        Err(error)
    }
}

impl Saga {
    /// Registers `compensation`, and then runs `action`, both with `input`. So the compensation
    /// also runs if the action fails, and must cope with one that had no effect.
    ///
    /// # Errors
    /// The action's, and as for [`compensate`](Self::compensate).
    pub async fn step<I: Serialize, O: DeserializeOwned, U>(
        &self,
        action: Activity<I, O>,
        compensation: Activity<I, U>,
        input: &I,
    ) -> Result<O, WorkflowError> {
        if let Err(error) = self.compensate(compensation, input) {
            return Err(self.ctx.refuse(error).await);
        }
        self.ctx.activity(action, input).await
    }

    /// Registers a compensation for whatever the code does next, such as a child workflow or a call
    /// to an entity.
    ///
    /// # Errors
    /// If the workflow is cancelled or at a limit, or the input cannot work. Do not take the step.
    pub fn compensate<I: Serialize, U>(
        &self,
        compensation: Activity<I, U>,
        input: &I,
    ) -> Result<(), WorkflowError> {
        let mut command = compensation.command(&self.ctx, input)?;
        command.event.is_compensation = true;
        self.ctx.state.borrow().check(self.ctx.guard)?;
        let mut all = self.compensations.borrow_mut();
        if all.len() >= PENDING_MAX {
            let cause = format!("a saga has at most {PENDING_MAX} compensations");
            return Err(WorkflowError::of(ErrorKind::Limit, cause));
        }
        all.push(command);
        Ok(())
    }

    fn compensating(&self) -> Context {
        Context { guard: StepGuard::Compensating, ..self.ctx.clone() }
    }

    /// Hands the compensations to the machine, so that nothing the code does can skip one.
    fn undo(&self) {
        let compensations = self.compensations.take();
        let Ok(mut state) = self.ctx.state.try_borrow_mut() else { return };
        if compensations.is_empty() || state.is_muted() {
            return;
        }
        let ctx = self.compensating();
        let number = self.number;
        let first_step = self.first_step;
        let undoing = async move {
            let is_next = || {
                let state = ctx.state.borrow();
                let mut later = state.undoing.range(number + 1..);
                !state.has_abandoned_steps(first_step) && !later.any(|(_, is_dropped)| *is_dropped)
            };
            let _ = ctx.wait_until(is_next).await;
            for compensation in compensations.into_iter().rev() {
                let _ = ctx.step(Ok(compensation)).await;
            }
            ctx.state.borrow_mut().undoing.remove(&number);
        };
        state.undoing.insert(number, false);
        state.spawn(undoing.boxed_local());
    }
}

impl Drop for Saga {
    fn drop(&mut self) {
        self.undo();
        if let Ok(mut state) = self.ctx.state.try_borrow_mut() {
            state.undoing.entry(self.number).and_modify(|is_dropped| *is_dropped = true);
        }
    }
}

impl fmt::Debug for Saga {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saga").field("compensations", &self.compensations.borrow().len()).finish()
    }
}
