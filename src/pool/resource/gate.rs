//! Admits as many callers at once as a pool's size, in order of arrival, and counts them.
//!
//! The semaphore's permits and the places in use add up to the size and the debt.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{Status, spec::Terms};
use crate::env::{Moment, SharedEnv};

pub(super) struct Gate {
    env: SharedEnv,
    queue: usize,
    places: Semaphore,
    books: Mutex<Books>,
}

pub(super) struct Books {
    pub(super) status: Status,
    /// Places that a shrink has yet to take away, because they were in use.
    debt: usize,
    /// When the times were last brought up to date.
    as_of: Moment,
}

/// The right to hold one resource.
pub(super) struct Place(Arc<Gate>);

struct Waiter<'a>(&'a Gate);

impl Gate {
    pub(super) fn new(env: SharedEnv, terms: &Terms) -> Arc<Self> {
        let &min = terms.sizes.start();
        let &max = terms.sizes.end();
        let status = Status { name: terms.name.clone(), min, max, size: min, ..Status::default() };
        let books = Mutex::new(Books { status, debt: 0, as_of: env.now() });
        Arc::new(Self { env, queue: terms.queue, places: Semaphore::new(min), books })
    }

    /// With the times up to date.
    pub(super) fn books(&self) -> MutexGuard<'_, Books> {
        let mut books = self.books.lock();
        let now = self.env.now().max(books.as_of);
        let passed = now.since(std::mem::replace(&mut books.as_of, now));
        let status = &mut books.status;
        status.held_time += passed * status.in_use as u32;
        status.waiting_time += passed * status.waiting as u32;
        books
    }

    /// `None` if the queue is full.
    pub(super) async fn enter(self: &Arc<Self>) -> Option<Place> {
        if let Some(place) = self.places.try_acquire().ok().and_then(|it| self.admit(it)) {
            return Some(place);
        }
        let _waiter = self.queue_up()?;
        loop {
            let permit = self.places.acquire().await.expect("the semaphore is never closed");
            if let Some(place) = self.admit(permit) {
                return Some(place);
            }
        }
    }

    pub(super) fn resize(&self, size: usize) {
        let mut books = self.books();
        let before = std::mem::replace(&mut books.status.size, size);
        if size < before {
            books.debt += before - size - self.places.forget_permits(before - size);
        } else {
            let forgiven = books.debt.min(size - before);
            books.debt -= forgiven;
            self.places.add_permits(size - before - forgiven);
        }
    }

    fn queue_up(&self) -> Option<Waiter<'_>> {
        let mut books = self.books();
        (books.status.waiting < self.queue).then(|| {
            books.status.waiting += 1;
            Waiter(self)
        })
    }

    /// A permit that was on its way to a waiter during a shrink may be one too many.
    fn admit(self: &Arc<Self>, permit: SemaphorePermit<'_>) -> Option<Place> {
        permit.forget();
        let mut books = self.books();
        if books.debt > 0 && books.status.in_use >= books.status.size {
            books.debt -= 1;
            return None;
        }
        books.status.in_use += 1;
        Some(Place(self.clone()))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut books = self.0.books();
        books.status.in_use -= 1;
        match books.debt {
            0 => self.0.places.add_permits(1),
            _ => books.debt -= 1,
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.books().status.waiting -= 1;
    }
}
