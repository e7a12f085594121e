//! The shards' threads, and how work gets to them.

use std::num::NonZero;
use std::sync::{Arc, Once, mpsc};
use std::thread;

use futures_channel::oneshot;
use kvferry_wire::{Error, Result, limits};

use crate::driver::{Driver, Runner};
use crate::fork::Process;
use crate::mailbox::{Mail, Mailbox};
use crate::reactor::Reactor;
use crate::{parse_variable, spawn_thread};

const MOST_SHARDS: u64 = 256;

#[derive(Clone, Debug)]
pub struct ShardConfig {
    pub count: NonZero<usize>,
    /// Whether each shard stays on a core of its own. That suits a server, but not a library in another program.
    /// A single shard is never pinned, so that it can leave a busy core.
    pub pinned: bool,
    /// `None` leaves the choice to a probe.
    pub driver: Option<Driver>,
}

impl ShardConfig {
    /// One shard for each core up to `most`, unless `KVFERRY_SHARDS` or `KVFERRY_DRIVER` say otherwise.
    pub fn from_env(most: usize) -> Result<Self> {
        let cores = thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN);
        let parse = |text: &str| text.parse().map_err(|cause| Error::invalid(format!("{text:?}: {cause}")));
        let count = parse_variable("KVFERRY_SHARDS", parse)?.or(NonZero::new(most.min(cores.get())));
        let driver = parse_variable("KVFERRY_DRIVER", str::parse)?;
        Ok(Self { count: count.unwrap_or(cores), pinned: false, driver })
    }
}

/// A set of shards. The threads end when the last clone is dropped and their tasks have ended.
#[derive(Clone)]
pub struct Shards(Arc<Threads>);

struct Threads {
    mailboxes: Vec<Arc<Mailbox>>,
    numa_nodes: Vec<Option<u32>>,
    driver: Driver,
    process: Process,
}

impl Shards {
    pub fn start(config: &ShardConfig) -> Result<Self> {
        limits::within(config.count.get() as u64, MOST_SHARDS, "shards")?;
        if let Some(driver) = config.driver {
            return Self::start_on(driver, config);
        }
        static LOG: Once = Once::new();
        let with_ring = Self::start_on(Driver::IoUring, config);
        LOG.call_once(|| match &with_ring {
            Ok(_) => tracing::info!("using the io_uring driver"),
            Err(cause) => {
                tracing::warn!("using the epoll driver: {cause}. KVFERRY_DRIVER=epoll silences this")
            }
        });
        with_ring.or_else(|_| Self::start_on(Driver::Epoll, config))
    }

    fn start_on(driver: Driver, config: &ShardConfig) -> Result<Self> {
        let mut threads =
            Threads { mailboxes: Vec::new(), numa_nodes: Vec::new(), driver, process: Process::current() };
        for index in 0..config.count.get() {
            let (mailbox, numa_node) = start_thread(index, driver, config.pinned && config.count.get() > 1)?;
            threads.mailboxes.push(mailbox);
            threads.numa_nodes.push(numa_node);
        }
        Ok(Self(Arc::new(threads)))
    }

    pub(crate) fn of_one(mailbox: Arc<Mailbox>) -> Self {
        let process = Process::current();
        Self(Arc::new(Threads {
            mailboxes: vec![mailbox],
            numa_nodes: vec![None],
            driver: Driver::Epoll,
            process,
        }))
    }

    pub fn count(&self) -> usize {
        self.0.mailboxes.len()
    }

    /// The NUMA node of the core that a shard is pinned to.
    pub fn numa_node(&self, shard: usize) -> Option<u32> {
        self.0.numa_nodes[shard]
    }

    pub fn driver(&self) -> Driver {
        self.0.driver
    }

    /// The process that has the threads.
    pub fn process(&self) -> Process {
        self.0.process
    }

    /// The shard that this thread is, if it is one of these.
    pub fn current(&self) -> Option<usize> {
        let reactor = Reactor::try_current()?;
        self.0.mailboxes.iter().position(|mailbox| Arc::ptr_eq(mailbox, &reactor.mailbox))
    }

    /// Starts a task on a shard. The index is taken modulo the number of shards.
    pub fn spawn<F>(&self, shard: usize, make: impl FnOnce() -> F + Send + 'static)
    where
        F: Future<Output = ()> + 'static,
    {
        let mail = Mail::Spawn(Box::new(|| Box::pin(async { make().await })));
        self.0.mailboxes[shard % self.count()].post(mail);
    }

    /// Starts a task at once, and gives a future of its result. Dropping the future does not stop it.
    pub fn run<T, F, M>(&self, shard: usize, make: M) -> impl Future<Output = T> + use<T, F, M>
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
        M: FnOnce() -> F + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.spawn(shard, async || drop(sender.send(make().await)));
        async { receiver.await.expect("a task on a shard panicked") }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.mailboxes.iter().for_each(|mailbox| mailbox.post(Mail::Stop));
        }
    }
}

/// Also returns the NUMA node of its core, if it is pinned.
fn start_thread(index: usize, driver: Driver, pinned: bool) -> Result<(Arc<Mailbox>, Option<u32>)> {
    let mailbox = Mailbox::new()?;
    let (report, started) = mpsc::channel();
    spawn_thread(&format!("kvferry-{index}"), move || {
        let numa_node = if pinned { crate::cores::pin(index) } else { Ok(None) }.unwrap_or_else(|cause| {
            tracing::warn!("shard {index} is not pinned to a core: {cause}");
            None
        });
        let runner = Runner::new(driver, mailbox.clone());
        _ = report.send(runner.as_ref().map(|_| (mailbox, numa_node)).map_err(Error::clone));
        runner.into_iter().for_each(Runner::run);
    })?;
    started.recv().map_err(|_| Error::system("start a shard", "its executor panicked"))?
}
