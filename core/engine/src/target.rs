//! The end whose memory is read and written.

use futures_lite::future::or;
use kvferry_link::{Connection, Registry, Service, serve_other};
use kvferry_memory::RemoteAccess;
use kvferry_wire::{Done, Error, ErrorKind, Message, Result, Role, Transfer};
use parking_lot::Mutex;

use crate::notes::Notes;

pub(crate) struct Target {
    pub(crate) registry: Registry,
    pub(crate) notes: Mutex<Notes>,
    /// Where the regions that peers may use start, the oldest first.
    pub(crate) open: Mutex<Vec<u64>>,
}

impl Service for Target {
    const ROLE: Role = Role::Engine;

    async fn serve(&self, request: Message, connection: &mut Connection) -> Result<()> {
        let count = match request {
            Message::Transfer(transfer) => return self.transfer(transfer, connection).await,
            Message::Notify(note) => self.notes.lock().accept(note).map(|()| 0)?,
            Message::FirstRegion(_) => self.open.lock().first().copied().unwrap_or(0),
            other => return serve_other::<Self>(self.registry.direct.as_ref(), other, connection).await,
        };
        connection.send(&Done { count }.into(), &[]).await
    }
}

impl Target {
    async fn transfer(&self, transfer: Transfer, connection: &mut Connection) -> Result<()> {
        let needed = if transfer.write { RemoteAccess::ReadWrite } else { RemoteAccess::Read };
        let held = self.registry.regions.hold(&transfer.ranges, needed)?;
        let (stripe, done) =
            (transfer.start..transfer.end, Done { count: transfer.end - transfer.start }.into());
        let serve = async {
            if transfer.write {
                connection.receive_payload(&held.sinks(stripe)).await?;
                connection.send(&done, &[]).await
            } else {
                connection.send(&done, &held.sources(stripe)).await
            }
        };
        let revoked = async {
            held.revoked().await;
            Err(Error::new(ErrorKind::OutOfRange, "a region was unregistered during the transfer"))
        };
        or(serve, revoked).await
    }
}
