//! The handle through which children are added to a supervisor.

use std::{fmt, sync::Arc};

use actix::{Actor, Context};

use super::{
    Actors, Address, Exit, Order, SpawnError, Spec, SupervisorSpec,
    family::{Family, Membership},
    host,
    partitions::Partitions,
    pump::Role,
    supervision::Supervision,
};

/// A node in the supervision tree.
///
/// Its children are restarted in the order they were added, and stopped in reverse. When it is
/// restarted itself, they keep their addresses and mailboxes.
#[derive(Clone)]
pub struct Supervisor {
    pub(super) actors: Actors,
    pub(super) family: Arc<Family>,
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
        spawn(&self.actors, &self.family, spec).await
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
        let SupervisorSpec { terms, strategy, intensity } = spec;
        if intensity.is_some_and(|intensity| intensity.window.is_zero()) {
            let cause = "the window of a restart intensity must be more than zero";
            return Err(SpawnError::Invalid(cause.to_owned()));
        }
        let actors = self.actors.clone();
        let control = actors.new_control(None);
        let family = Family::new(Arc::clone(&control));
        family.set_partitions(partitions);
        let child = self.family.add(&actors, terms, control, Arc::<Family>::clone(&family))?;
        self.family.note_branch(&family, strategy);
        let membership = Some(Membership { child, actors: actors.clone() });
        let supervision =
            Supervision::new(&actors, Arc::clone(&family), membership, strategy, intensity);
        actors.keep(supervision.run());
        Ok(Self { actors, family })
    }

    /// Stops its children, last first, and ends it.
    pub fn stop(&self) {
        self.family.control.order(Order::Stop);
    }

    /// Stops its children, last first, and starts them again. It does not count as a failure.
    pub fn restart(&self) {
        self.family.control.order(Order::Restart);
    }

    /// Resolves when it has ended for good, after its children.
    pub fn watch(&self) -> impl Future<Output = Exit> + Send + use<> {
        let control = Arc::clone(&self.family.control);
        async move { control.ended().await }
    }
}

impl fmt::Debug for Supervisor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Supervisor(#{})", self.family.control.id)
    }
}

pub(super) async fn spawn<A: Actor<Context = Context<A>>>(
    actors: &Actors,
    family: &Arc<Family>,
    spec: Spec<A>,
) -> Result<Address<A>, SpawnError> {
    let Spec { terms, factory, mailbox, scheduler } = spec;
    let control = actors.new_control(Some(actors.place(scheduler)));
    let cell = actors.new_cell(control, terms.name.clone(), actors.capacity(mailbox)?, None);
    let child = family.add(actors, terms, Arc::clone(&cell.control), Arc::clone(&cell) as _)?;
    host::launch(Arc::clone(&cell), &cell.control, Role::Child(Arc::clone(&child)), factory);
    let started = cell.control.started(actors.config().start_timeout).await;
    // After a timeout the actor may be stuck on a blocked scheduler; its name need not be.
    started.inspect_err(|_| child.leave(actors)).map(|()| Address::local(cell))
}
