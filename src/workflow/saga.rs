//! Steps that are undone if a later one fails.

use std::{
    cell::{Cell, RefCell},
    fmt,
    rc::Rc,
};

use futures_util::FutureExt;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Activity, Context, ErrorKind, WorkflowError,
    limits::PENDING_MAX,
    machine::{Command, Guard},
};

/// The compensations of the steps so far. See [`Context::saga`].
pub struct Saga {
    ctx: Context,
    first_step: u64,
    compensations: RefCell<Vec<Command>>,
}

impl Context {
    /// Runs `body`. If that fails, or the workflow is cancelled before it has ended, its
    /// compensations run: last in, first out, and only once every step that it began has ended or
    /// timed out. They also run if this future is dropped, and the workflow ends only after them.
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
        let saga = Saga { ctx: self.clone(), first_step, compensations: RefCell::default() };
        let error = match body(&saga).await {
            Ok(_) if self.guard == Guard::Plain && self.is_cancelled() => {
                WorkflowError::cancelled()
            }
            Ok(output) => {
                saga.compensations.take();
                return Ok(output);
            }
            Err(error) => error,
        };
        if let Some(is_done) = saga.undo() {
            let _ = saga.compensating().wait_until(|| is_done.get()).await;
        }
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
        let mut command = compensation.command(input)?;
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
        Context { guard: Guard::Compensating, ..self.ctx.clone() }
    }

    /// Hands the compensations to the machine, so that nothing the code does can skip one.
    fn undo(&self) -> Option<Rc<Cell<bool>>> {
        let compensations = self.compensations.take();
        let mut state = self.ctx.state.try_borrow_mut().ok()?;
        if compensations.is_empty() || state.is_muted() {
            return None;
        }
        let (ctx, first_step) = (self.compensating(), self.first_step);
        let is_done = Rc::new(Cell::new(false));
        let done = is_done.clone();
        let undoing = async move {
            let _ = ctx.wait_until(|| !ctx.state.borrow().has_stragglers(first_step)).await;
            for compensation in compensations.into_iter().rev() {
                let _ = ctx.step(Ok(compensation)).await;
            }
            done.set(true);
        };
        state.spawn(undoing.boxed_local());
        Some(is_done)
    }
}

impl Drop for Saga {
    fn drop(&mut self) {
        self.undo();
    }
}

impl fmt::Debug for Saga {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saga").field("compensations", &self.compensations.borrow().len()).finish()
    }
}
