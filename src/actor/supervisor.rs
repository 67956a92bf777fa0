//! The handle through which children are added to a supervisor.

use std::{fmt, sync::Arc};

use actix::{Actor, Addr, Context};
use tokio::sync::oneshot;

use super::{
    Address, Exit, Label, SpawnError, Spec, StopRequest, SupervisorSpec,
    cell::Cell,
    current,
    partitions::Partitions,
    pump::Role,
    supervision::Supervision,
    supervisor_state::{ChildGuard, Registered, SupervisorState},
    system::System,
    task,
};

/// A node in the supervision tree.
///
/// Its children are restarted in the order they were added, and stopped in reverse. When it is
/// restarted itself, they keep their addresses and mailboxes.
#[derive(Clone)]
pub struct Supervisor {
    pub(super) system: Arc<System>,
    pub(super) state: Arc<SupervisorState>,
}

impl Supervisor {
    /// Adds an actor, and waits until it has started.
    ///
    /// # Errors
    /// A first start that fails is not retried, and costs the supervisor nothing.
    pub async fn spawn<A>(&self, spec: Spec<A>) -> Result<Address<A>, SpawnError>
    where
        A: Actor<Context = Context<A>>,
    {
        spawn(&self.system, &self.state, spec).await
    }

    /// As [`Actors::adopt`](super::Actors::adopt), for a child of this supervisor.
    ///
    /// # Errors
    /// A first start that fails is not retried, and costs the supervisor nothing.
    pub async fn adopt<A>(&self, mut spec: Spec<A>) -> Result<Addr<A>, SpawnError>
    where
        A: Actor<Context = Context<A>>,
    {
        let (send, mut addr) = oneshot::channel();
        let mut send = Some(send);
        let mut factory = spec.factory;
        spec.factory = Box::new(move || {
            if let Some(send) = send.take() {
                let _ = send.send(current::addr::<A>());
            }
            factory()
        });
        self.spawn(spec).await?;
        addr.try_recv().ok().flatten().ok_or(SpawnError::Stopped)
    }

    /// Adds a supervisor, which has no children yet.
    ///
    /// # Errors
    /// If its name is taken or not valid, or this supervisor is not running.
    pub fn supervise(&self, spec: SupervisorSpec) -> Result<Self, SpawnError> {
        self.add_supervisor(spec, None)
    }

    pub(super) fn add_supervisor(
        &self,
        spec: SupervisorSpec,
        partitions: Option<Partitions>,
    ) -> Result<Self, SpawnError> {
        let SupervisorSpec { child_spec, strategy, intensity } = spec;
        if intensity.is_some_and(|intensity| intensity.window.is_zero()) {
            let cause = "the window of a restart intensity must be more than zero";
            return Err(SpawnError::Invalid(cause.to_owned()));
        }
        let control = self.system.new_control(None);
        let registry = Arc::clone(&self.state.registry);
        let state = Arc::new(SupervisorState::new(control.clone(), strategy, registry, partitions));
        let registered = Registered::of_type::<SupervisorState>(state.clone());
        let guard = ChildGuard(self.state.add(child_spec, control, registered)?);
        let supervision = Supervision::new(&self.system, &state, Some(guard), intensity);
        let _ = self.system.background.send(Box::pin(supervision.run()));
        Ok(Self { system: Arc::clone(&self.system), state })
    }

    /// Stops its children, last first, and ends it.
    pub fn stop(&self) {
        self.state.control.request(StopRequest::Stop);
    }

    /// Stops its children, last first, and starts them again. It does not count as a failure.
    pub fn restart(&self) {
        self.state.control.request(StopRequest::Restart);
    }

    /// Resolves when it has ended for good, after its children.
    pub fn watch(&self) -> impl Future<Output = Exit> + Send + use<> {
        let control = Arc::clone(&self.state.control);
        async move { control.ended().await }
    }
}

impl fmt::Debug for Supervisor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Supervisor(#{})", self.state.control.id)
    }
}

pub(super) async fn spawn<A: Actor<Context = Context<A>>>(
    system: &Arc<System>,
    state: &Arc<SupervisorState>,
    spec: Spec<A>,
) -> Result<Address<A>, SpawnError> {
    let Spec { child_spec, factory, mailbox, scheduler } = spec;
    let control = system.new_control(Some(scheduler));
    let capacity = system.mailbox_capacity(mailbox)?;
    let label = Label::of::<A>(child_spec.name.clone());
    let cell = Arc::new(Cell::new(system, Arc::clone(&control), label, capacity));
    let child = state.add(child_spec, control, Registered::of_type::<A>(cell.clone()))?;
    task::launch(Arc::clone(&cell), &cell.control, Role::Child(Arc::clone(&child)), factory);
    let started = cell.control.started(system.config.start_timeout).await;
    // After a timeout the actor may be stuck on a blocked scheduler; its name need not be.
    started.inspect_err(|_| child.leave()).map(|()| Address::local(cell))
}
