//! Follows a request from actor to actor and from node to node, by
//! [W3C Trace Context](https://www.w3.org/TR/trace-context/).
//!
//! A message that is sent while a context is current takes it along. Its handler runs in a
//! `tracing` span with the fields `trace_id`, `span_id` and `parent_id`, under a context of its
//! own. Other messages have no span, and cost nothing more.

mod context;

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    pin::pin,
    sync::Arc,
};

use tracing::Span;

pub use self::context::{InvalidTraceContext, TraceContext};

thread_local! {
    /// Whether `CURRENT` has a value. Having no destructor, it is read in one instruction.
    static IS_ACTIVE: Cell<bool> = const { Cell::new(false) };
    static CURRENT: RefCell<Option<ActiveSpan>> = const { RefCell::new(None) };
}

/// A context, and the span that stands for it in this process.
#[derive(Clone)]
pub(crate) struct ActiveSpan {
    pub(crate) context: Arc<TraceContext>,
    pub(crate) span: Span,
}

/// A child of the context `$parent`, in a new span with the given name and fields. The span has no parent
/// in `tracing`, which would stay open for as long as a chain of messages goes on.
macro_rules! step {
    ($parent:expr, $random:expr, $name:literal, $($fields:tt)*) => {{
        let parent: &$crate::trace::TraceContext = $parent;
        let context = parent.child($random);
        let span = tracing::info_span!(
            parent: None,
            $name,
            trace_id = %format_args!("{:032x}", context.trace_id()),
            span_id = %format_args!("{:016x}", context.span_id()),
            parent_id = %format_args!("{:016x}", parent.span_id()),
            $($fields)*
        );
        $crate::trace::ActiveSpan { context: context.into(), span }
    }};
}
pub(crate) use step;

impl TraceContext {
    /// The context of the running handler or [`scope`](Self::scope), if it has one.
    pub fn current() -> Option<Self> {
        current().map(|step| Self::clone(&step.context))
    }

    /// Makes this the current context whenever `future` runs.
    pub async fn scope<F: Future>(self, future: F) -> F::Output {
        within(Some(ActiveSpan::without_span(self.into())), future).await
    }
}

/// Lets `future` run in the context and the span that are current now. It is for what a handler
/// spawns or returns; the handlers of an [`AsyncActor`](crate::actor::AsyncActor) do not need it.
pub fn carry<F: Future>(future: F) -> impl Future<Output = F::Output> {
    within(current(), future)
}

pub(crate) async fn within<F: Future>(step: Option<ActiveSpan>, future: F) -> F::Output {
    let mut future = pin!(future);
    match step {
        None => future.await,
        Some(step) => poll_fn(|cx| step.run(|| future.as_mut().poll(cx))).await,
    }
}

#[inline]
pub(crate) fn is_active() -> bool {
    IS_ACTIVE.get()
}

#[inline]
pub(crate) fn current() -> Option<ActiveSpan> {
    if is_active() { CURRENT.with_borrow(Clone::clone) } else { None }
}

/// Runs `code` on behalf of another sender, whose context replaces the current one.
#[inline]
pub(crate) fn as_sender<T>(context: Option<&Arc<TraceContext>>, code: impl FnOnce() -> T) -> T {
    let is_other = context.is_some() || is_active();
    let _restore =
        is_other.then(|| RestoreOnDrop(replace(context.cloned().map(ActiveSpan::without_span))));
    code()
}

impl ActiveSpan {
    fn without_span(context: Arc<TraceContext>) -> Self {
        Self { context, span: Span::none() }
    }

    pub(crate) fn run<T>(&self, code: impl FnOnce() -> T) -> T {
        let _restore = RestoreOnDrop(replace(Some(self.clone())));
        self.span.in_scope(code)
    }
}

fn replace(step: Option<ActiveSpan>) -> Option<ActiveSpan> {
    IS_ACTIVE.set(step.is_some());
    CURRENT.replace(step)
}

/// Makes the earlier span current again when it is dropped, in a panic too.
struct RestoreOnDrop(Option<ActiveSpan>);

impl Drop for RestoreOnDrop {
    fn drop(&mut self) {
        replace(self.0.take());
    }
}
