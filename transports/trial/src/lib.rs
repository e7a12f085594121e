//! Trials of the network: on request, one host sends known bytes to another over one rail, and reports the result.
//!
//! ```text
//! asker            sender            receiver
//! Trial     ->     Sample     ->
//!                             <-     Done { wrong bytes }     again and again
//!           <-     Tried
//! ```
//!
//! A node serves both parts on its own port, so a trial takes the path that its clients take. Over RDMA the
//! receiver reads the sender's memory, as a node does for a put. Trials have a few MiB of their own, and touch
//! no value.

mod gpus;
mod pattern;
mod receiver;
mod sender;

use std::net::SocketAddr;
use std::sync::Arc;

use kvferry_dataplane::{Backend, Dataplane, Outcome, Plan, Serving, Stack, Target, Transfer, Work, done};
use kvferry_rdma::Endpoint;
use kvferry_rpc::{Connection, Network, Scope, Server, Service};
use kvferry_shard::unblock;
use kvferry_wire::{Error, Message, Rails, Result, Role};

pub use crate::gpus::TrialGpus;
use crate::receiver::Receiver;
use crate::sender::Sender;

/// A backend that serves trials on a node, and moves no bytes for the data plane.
pub struct Trials {
    sender: Sender,
    receiver: Receiver,
    /// Whether it serves only an endpoint that has a pool. So a node serves trials, and an engine does not.
    needs_pool: bool,
    gpus: Option<Arc<dyn TrialGpus>>,
}

impl Trials {
    pub fn new(network: &Network, scope: &Scope) -> Self {
        Self { sender: Sender::new(network), receiver: Receiver::new(scope), needs_pool: true, gpus: None }
    }

    async fn rails(&self, with_gpus: bool, rdma: Option<Arc<Endpoint>>) -> Result<Rails> {
        let ports = match (with_gpus, rdma) {
            (false, rdma) => rdma.map(|rdma| rdma.port_names()).unwrap_or_default(),
            (true, None) => return Err(Error::invalid("it has no RDMA, so it has no GPUDirect")),
            (true, Some(rdma)) => {
                let gpus = self.gpus.clone().ok_or_else(gpus::absent)?;
                unblock(move || gpus::rails(&*gpus, &rdma)).await??
            }
        };
        Ok(Rails { id: self.receiver.id, ports })
    }
}

impl Backend for Trials {
    fn plan<'a>(&'a self, _: &'a Transfer) -> Work<'a, Option<Plan>> {
        done(None)
    }

    fn transfer<'a>(&'a self, _: &'a Transfer, _: std::ops::Range<u64>) -> Work<'a, Outcome> {
        done(Outcome::DECLINED)
    }

    fn expose<'a>(
        &'a self,
        request: &'a Message,
        target: Target<'a>,
        connection: &'a mut Connection,
    ) -> Serving<'a> {
        let rdma = || target.dataplane.backend::<Endpoint>();
        Some(match request {
            _ if self.needs_pool && target.pool().is_err() => return None,
            Message::ListRails(list) => Box::pin(connection.answer(self.rails(list.with_gpus, rdma()))),
            Message::Sample(sample) => Box::pin(self.receiver.serve(sample.clone(), rdma(), connection)),
            Message::Trial(trial) => {
                Box::pin(connection.answer(self.sender.run(trial.clone(), rdma(), self.gpus.clone())))
            }
            _ => return None,
        })
    }
}

/// Serves trials on a host that has no node, until it is dropped.
pub struct TrialServer {
    scope: Scope,
    server: Server,
    service: Arc<TrialService>,
}

struct TrialService(Dataplane);

impl Service for TrialService {
    const ROLE: Role = Role::Node;

    async fn serve(&self, request: Message, connection: &mut Connection) -> Result<()> {
        self.0.serve(request, None, connection).await
    }
}

impl TrialServer {
    pub fn start(stack: &Stack, bind: SocketAddr, gpus: Option<Arc<dyn TrialGpus>>) -> Result<Self> {
        let scope = Scope::new("trial server", stack.shards.clone());
        let trials = Arc::new(Trials { needs_pool: false, gpus, ..Trials::new(stack, &scope) });
        let stack = &stack.clone().with(move |_| trials.clone());
        let service = Arc::new(TrialService(Dataplane::new(stack, &scope, ["node"; 2])));
        Ok(Self { server: Server::start(stack, bind, service.clone())?, scope, service })
    }

    pub fn port(&self) -> u16 {
        self.server.address().port()
    }
}

impl Drop for TrialServer {
    fn drop(&mut self) {
        self.server.close();
        self.scope.close();
        self.service.0.close();
    }
}
