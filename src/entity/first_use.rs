//! Holds back the first calls to a type, until the cluster has recorded that the type is in use.
//! From then on it refuses a release that lacks the type.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Weak,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use crate::{
    actor::{Exit, Reason},
    ids::{ShardId, Term},
    remote::{CallTarget, Envelope, Responder, ShardHost},
    shard::{Availability, Need, Releases},
    trace,
};

/// As many as a mailbox takes from other nodes. They wait for one commit, or for 3 s at most.
const WAITING_MAX: usize = 262_144;

pub(super) struct FirstUseBuffer {
    host: Arc<dyn ShardHost>,
    releases: Releases,
    need: Need,
    /// Set only while nothing waits, so that no call overtakes another.
    is_open: AtomicBool,
    /// `Some` from the first call that waits until the last has been passed on.
    waiting: Mutex<Option<VecDeque<Waiting>>>,
    this: Weak<Self>,
}

struct Waiting {
    shard: ShardId,
    term: Term,
    key: Box<str>,
    from_within: bool,
    envelope: Envelope,
    responder: Responder,
}

impl FirstUseBuffer {
    pub(super) fn before(host: Arc<dyn ShardHost>, releases: Releases, need: Need) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            host,
            releases,
            need,
            is_open: false.into(),
            waiting: Mutex::default(),
            this: this.clone(),
        })
    }

    fn release(&self, outcome: &Result<(), Reason>) {
        while let Some(Waiting { shard, term, key, from_within, envelope, responder }) = self.next()
        {
            let to = CallTarget { shard, term, key: &key, from_within };
            match outcome {
                Ok(()) => {
                    let deliver = || self.host.deliver(to, &envelope, responder);
                    trace::as_sender(envelope.trace.as_ref(), deliver);
                }
                Err(reason) => responder.refuse(reason.clone()),
            }
        }
    }

    fn next(&self) -> Option<Waiting> {
        let mut waiting = self.waiting.lock();
        waiting.take_if(|line| line.is_empty());
        waiting.as_mut()?.pop_front()
    }
}

impl ShardHost for FirstUseBuffer {
    fn deliver(&self, to: CallTarget<'_>, envelope: &Envelope, responder: Responder) {
        if self.is_open.load(Acquire) {
            return self.host.deliver(to, envelope, responder);
        }
        let mut waiting = self.waiting.lock();
        let verdict = match &*waiting {
            None => self.releases.check(&self.need),
            Some(line) if line.len() >= WAITING_MAX => Availability::Shut(Reason::MailboxFull),
            Some(_) => Availability::Pending,
        };
        match verdict {
            Availability::Open => {
                self.is_open.store(true, Release);
                drop(waiting);
                self.host.deliver(to, envelope, responder);
            }
            Availability::Shut(reason) => {
                drop(waiting);
                responder.refuse(reason);
            }
            Availability::Pending => {
                let CallTarget { shard, term, key, from_within } = to;
                let key = key.into();
                let envelope = envelope.clone();
                let is_first = waiting.is_none();
                let call = Waiting { shard, term, key, from_within, envelope, responder };
                waiting.get_or_insert_default().push_back(call);
                drop(waiting);
                if let Some(this) = self.this.upgrade().filter(|_| is_first) {
                    self.releases.when_settled(&self.need, move |outcome| this.release(&outcome));
                }
            }
        }
    }

    fn watch(&self, shard: ShardId, key: &str) -> Option<BoxFuture<'static, Exit>> {
        self.host.watch(shard, key)
    }
}
