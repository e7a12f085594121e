//! What a master does with a request.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::join_all;
use kvferry_rpc::{Address, Connection, Peers, RequestOptions, Scope, Service};
use kvferry_shard::{sleep, warn_throttled};
use kvferry_wire::{
    Access, Done, Error, ErrorKind, Incarnation, Keys, Message, NodeId, NodeInfo, Ping, Result, Role, Served,
};
use parking_lot::Mutex;

use crate::Directory;
use crate::authorisation::authorise;
use crate::handle::DirectoryHandle;

/// Long enough for a lost SYN to be sent again.
const CALL_BACK_IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const PROBE_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct MasterService {
    pub(crate) handle: Arc<DirectoryHandle>,
    pub(crate) nodes: Arc<Peers>,
    pub(crate) scope: Scope,
    /// How many connections each endpoint has open.
    pub(crate) connections: Mutex<HashMap<Incarnation, usize>>,
}

impl Service for MasterService {
    const ROLE: Role = Role::Master;

    async fn serve(&self, mut request: Message, connection: &mut Connection) -> Result<()> {
        connection.discard(connection.unread_bytes()).await?;
        if let Some(tenant) = connection.tenant() {
            Box::pin(authorise(&self.handle, tenant, &mut request)).await?;
        }
        let reply = match request {
            Message::CallBack(request) => Box::pin(self.call_back(request.node)).await?,
            request => self.handle.ask(request).await?,
        };
        connection.send(&reply, &[]).await
    }

    fn note_connection(&self, peer: Incarnation, is_open: bool) {
        let mut connections = self.connections.lock();
        let before = connections.remove(&peer).unwrap_or(0);
        let count = if is_open { before + 1 } else { before - 1 };
        connections.extend((count > 0).then_some((peer, count)));
        if before.min(count) == 0 {
            // A standby has no claims.
            let _ = self.handle.inspect(|directory| directory.note_client(peer, is_open));
        }
    }
}

impl MasterService {
    /// Finds the nodes that have ended, among those that removals and upserts are waiting for.
    pub(crate) async fn probe_suspects(&self) {
        loop {
            sleep(PROBE_PAUSE).await;
            let probe = async |node: NodeInfo| {
                let (peer, call) =
                    (self.nodes.get(&Address::parse_peer(&node.address, 0)?), self.scope.call(PROBE_PAUSE)?);
                let outcome = peer.ask::<Done>(&call, RequestOptions::default(), Ping {}).await;
                match outcome.is_err_and(|error| error.kind() == ErrorKind::Unreachable) && peer.refuses() {
                    true => self.handle.inspect(|directory| directory.note_refusal(node.id)),
                    false => Ok(()),
                }
            };
            // A standby has no suspects. A suspect that cannot be probed is left to its TTL.
            join_all(self.handle.inspect(Directory::suspects).into_iter().flatten().map(probe)).await;
        }
    }

    async fn call_back(&self, node: NodeId) -> Result<Message> {
        let address = self.handle.inspect(|directory| directory.address_of(node))??;
        let (address, call) =
            (Address::parse_peer(&address, 0)?, self.scope.call(2 * CALL_BACK_IDLE_TIMEOUT)?);
        // A read of nothing, which any other node at that address would refuse.
        let read = Access::read(node, Keys::default(), Vec::new());
        let options = RequestOptions::with_idle_timeout(CALL_BACK_IDLE_TIMEOUT);
        let outcome = self.nodes.get(&address).ask::<Served>(&call, options, read).await;
        self.nodes.disconnect();
        let Err(cause) = outcome else { return Ok(Done { count: 0 }.into()) };
        let fault = format!("the master cannot reach {cause}");
        warn_throttled!("{fault}");
        self.handle.inspect(|directory| directory.note_fault(&fault))?;
        // The cause's own kind would tell the node that it is the master that cannot be reached.
        Err(Error::new(ErrorKind::System, fault))
    }
}
