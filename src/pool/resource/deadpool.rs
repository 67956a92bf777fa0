//! A managed pool of the crate deadpool, as a [`Source`].
//!
//! deadpool's own `resize` is no limit. A shrink keeps the permits of objects that were never made,
//! and a growth adds permits even for objects that a shrink has yet to take back, so it can lend
//! more than its size; never fewer. Our limiter in front is what makes the size exact.

use std::{error::Error, fmt};

use deadpool::managed::{Manager, Metrics, Object, Pool};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::Source;
use crate::codec::BoxError;

type Probe<T> = Box<dyn for<'a> Fn(&'a mut T) -> BoxFuture<'a, Result<(), BoxError>> + Send + Sync>;

/// A managed pool of deadpool 0.13, such as that of deadpool-postgres.
///
/// Health checks use one more object, outside the pool, so that they never wait behind callers.
/// When that object fails, the pool's idle ones are dropped too, as they share its fate.
pub struct Deadpool<M: Manager, W: From<Object<M>> = Object<M>> {
    pool: Pool<M, W>,
    probe: Option<Probe<M::Type>>,
    /// Absent during a check, and after one has failed.
    sentinel: Mutex<Option<M::Type>>,
}

/// The object under a check. It is discarded if the check fails, panics or is given up.
struct UnderCheck<'a, M: Manager, W: From<Object<M>>> {
    pool: &'a Pool<M, W>,
    object: Option<M::Type>,
}

impl<M: Manager, W: From<Object<M>>> Deadpool<M, W> {
    /// A check passes if the pool's manager can make an object, and recycle it.
    pub fn new(pool: Pool<M, W>) -> Self {
        Self { pool, probe: None, sentinel: Mutex::new(None) }
    }

    /// Adds `probe` to each check: a query that needs the server's answer, or that fails on a
    /// replica that lags.
    #[must_use]
    pub fn probe<F>(mut self, probe: F) -> Self
    where
        F: for<'a> Fn(&'a mut M::Type) -> BoxFuture<'a, Result<(), BoxError>>,
        F: Send + Sync + 'static,
    {
        self.probe = Some(Box::new(probe));
        self
    }

    async fn examine(&self, object: M::Type) -> Result<(), BoxError>
    where
        M::Error: Error + Sync + 'static,
    {
        let mut trial = UnderCheck { pool: &self.pool, object: None };
        let object = trial.object.insert(object);
        self.pool.manager().recycle(object, &Metrics::default()).await?;
        if let Some(probe) = &self.probe {
            probe(object).await?;
        }
        *self.sentinel.lock() = trial.object.take();
        Ok(())
    }
}

impl<M, W> Source for Deadpool<M, W>
where
    M: Manager + 'static,
    M::Error: Error + Sync + 'static,
    W: From<Object<M>> + Send + 'static,
{
    type Item = W;

    async fn get(&self) -> Result<W, BoxError> {
        Ok(self.pool.get().await?)
    }

    async fn check(&self) -> Result<(), BoxError> {
        if self.pool.is_closed() {
            return Err("the pool has been closed".into());
        }
        // A server that has restarted between two checks breaks the old object, and is well.
        let old = self.sentinel.lock().take();
        if let Some(old) = old
            && self.examine(old).await.is_ok()
        {
            return Ok(());
        }
        let new = self.pool.manager().create().await?;
        self.examine(new).await
    }

    fn resize(&self, size: usize) {
        // `resize` would drop these under the pool's lock, and without telling their manager.
        let mut excess = self.pool.status().size.saturating_sub(size);
        self.pool.retain(|_, _| {
            let stays = excess == 0;
            excess = excess.saturating_sub(1);
            stays
        });
        self.pool.resize(size);
    }
}

impl<M: Manager, W: From<Object<M>>> Drop for UnderCheck<'_, M, W> {
    fn drop(&mut self) {
        if let Some(object) = &mut self.object {
            self.pool.manager().detach(object);
            self.pool.retain(|_, _| false);
        }
    }
}

impl<M: Manager, W: From<Object<M>>> Drop for Deadpool<M, W> {
    fn drop(&mut self) {
        if let Some(object) = self.sentinel.get_mut() {
            self.pool.manager().detach(object);
        }
    }
}

impl<M: Manager, W: From<Object<M>>> fmt::Debug for Deadpool<M, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Deadpool").field(&self.pool.status()).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::{io, sync::Arc};

    use deadpool::managed::RecycleResult;
    use futures_util::{FutureExt, future::join_all};
    use tokio::time::sleep;

    use super::*;
    use crate::{
        actor::tests::{millis, secs, settle, simulate},
        pool::resource::{Health, ResourceSpec, Resources},
    };

    /// Its connections are the numbers of its runs.
    #[derive(Clone, Default)]
    struct Server(Arc<Mutex<State>>);

    #[derive(Default)]
    struct State {
        run: u32,
        is_down: bool,
        attached: usize,
    }

    impl Manager for Server {
        type Type = u32;
        type Error = io::Error;

        async fn create(&self) -> io::Result<u32> {
            let mut state = self.0.lock();
            if state.is_down {
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            state.attached += 1;
            Ok(state.run)
        }

        /// Like deadpool-postgres by default, it does not ask the server.
        async fn recycle(&self, _: &mut u32, _: &Metrics) -> RecycleResult<io::Error> {
            Ok(())
        }

        fn detach(&self, _: &mut u32) {
            self.0.lock().attached -= 1;
        }
    }

    impl Server {
        fn pool(&self, size: usize) -> Pool<Self> {
            Pool::builder(self.clone()).max_size(size).build().unwrap()
        }

        fn source(&self, pool: &Pool<Self>) -> Deadpool<Self> {
            let server = self.clone();
            Deadpool::new(pool.clone()).probe(move |run| {
                let is_current = *run == server.0.lock().run;
                Box::pin(async move { is_current.then_some(()).ok_or("reset".into()) })
            })
        }
    }

    /// All that can be had without waiting, up to 100.
    fn take_all<T, F: Future<Output = Result<T, E>>, E>(get: impl Fn() -> F) -> Vec<T> {
        let at_once = || tokio::task::unconstrained(get()).now_or_never()?.ok();
        (0..100).map_while(|_| at_once()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn the_size_is_exact_where_deadpools_own_is_not() {
        simulate(async |actors| {
            let bare = Server::default().pool(10);
            bare.resize(2);
            let held = take_all(|| bare.get());
            bare.resize(10);
            assert_eq!((held.len(), take_all(|| bare.get()).len()), (10, 8));

            let server = Server::default();
            let resources = Resources::new(&actors);
            let inner = server.pool(10);
            let spec = ResourceSpec::new("db", server.source(&inner)).size(2, 10);
            let pool = resources.add(spec).unwrap();
            let mut rng = fastrand::Rng::with_seed(7);
            let mut held = Vec::new();
            for _ in 0..500 {
                let size = rng.usize(2..=10);
                pool.resize(size).unwrap();
                held.truncate(rng.usize(..=held.len()));
                let expected = held.len().max(size);
                held.extend(take_all(|| pool.get()));
                assert_eq!((held.len(), inner.status().max_size), (expected, size));
            }
        })
        .await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_shrink_detaches_idle_objects_at_once_and_lent_ones_on_their_return() {
        simulate(async |actors| {
            let server = Server::default();
            let resources = Resources::new(&actors);
            let spec = ResourceSpec::new("db", server.source(&server.pool(1))).size(1, 8);
            let pool = resources.add(spec).unwrap();
            let sentinel = 1;
            pool.resize(8).unwrap();
            settle().await;
            let mut held = join_all((0..8).map(|_| pool.get())).await;
            held.truncate(3);
            assert_eq!(server.0.lock().attached, 8 + sentinel);
            pool.resize(1).unwrap();
            assert_eq!(server.0.lock().attached, 3 + sentinel);
            drop(held);
            assert_eq!(server.0.lock().attached, 1 + sentinel);
        })
        .await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_restart_of_the_server_drops_the_idle_objects_and_a_full_pool_is_still_checked() {
        simulate(async |actors| {
            let server = Server::default();
            let resources = Resources::new(&actors);
            let inner = server.pool(1);
            let pool =
                resources.add(ResourceSpec::new("db", server.source(&inner)).size(1, 1)).unwrap();
            assert_eq!(**pool.get().await.unwrap(), 0);
            settle().await;
            server.0.lock().run = 1;
            sleep(millis(1100)).await;
            let held = pool.get().await.unwrap();
            sleep(secs(10)).await;
            assert_eq!((**held, pool.status().health), (1, Health::Healthy));

            *server.0.lock() = State { run: 2, is_down: true, attached: 2 };
            sleep(secs(1)).await;
            assert_eq!(pool.status().health, Health::Sick("connection refused".into()));
            server.0.lock().is_down = false;
            sleep(secs(1)).await;
            assert_eq!(pool.status().health, Health::Healthy);
            inner.close();
            sleep(secs(1)).await;
            assert_eq!(pool.status().health, Health::Sick("the pool has been closed".into()));
        })
        .await;
    }
}
