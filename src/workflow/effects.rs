//! What a durable entity's command can do to workflows.

use serde::Serialize;

use super::{
    ErrorKind, Signal, Workflow, WorkflowError,
    limits::{check_name, key_of},
    payload::Payload,
    wire::WorkflowMessage,
};
use crate::{
    actor::Reason,
    entity::{Effects, Entity},
    shard::Format,
};

impl<A: Entity> Effects<A> {
    /// Starts a workflow exactly once, if this command commits. If the id is taken, nothing happens.
    pub fn start_workflow<I: Serialize, O>(
        &mut self,
        workflow: Workflow<I, O>,
        id: &str,
        input: &I,
    ) {
        let message = Payload::of("the input", input, workflow.decode)
            .map(|input| WorkflowMessage::Start { input, parent: None });
        self.formats.push(Format::workflow(workflow.name));
        self.send_to_workflow(workflow.name, id, message);
    }

    /// Sends a signal to a workflow exactly once, after this entity's earlier ones to it. If the
    /// workflow is not running, the signal becomes a dead letter.
    pub fn signal_workflow<I, O, T: Serialize>(
        &mut self,
        workflow: Workflow<I, O>,
        id: &str,
        signal: Signal<T>,
        value: &T,
    ) {
        let value = check_name("a signal", signal.name)
            .and_then(|()| Payload::of("the signal", value, signal.decode));
        self.send_to_workflow(
            workflow.name,
            id,
            value.map(|value| WorkflowMessage::Signal { name: signal.name.into(), value }),
        );
    }

    fn send_to_workflow(
        &mut self,
        kind: &str,
        id: &str,
        message: Result<WorkflowMessage, WorkflowError>,
    ) {
        let encoded = message.and_then(|message| Ok(message.to(&key_of(kind, id)?)));
        self.send_encoded(encoded.map_err(|error| match error.kind() {
            ErrorKind::Limit => Reason::TooLarge,
            _ => Reason::Encoding(error.to_string()),
        }));
    }
}
