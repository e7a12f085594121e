//! The end whose memory is read and written.

use futures_lite::future::or;
use kvferry_link::{Connection, Registry, Service, serve_other};
use kvferry_memory::RemoteAccess;
use kvferry_wire::{Done, Error, ErrorKind, Message, Result, Role};

pub(crate) struct Target(pub(crate) Registry);

impl Service for Target {
    const ROLE: Role = Role::Engine;

    async fn serve(&self, request: Message, connection: &mut Connection) -> Result<()> {
        let Message::Transfer(transfer) = request else {
            return serve_other::<Self>(self.0.direct.as_ref(), request, connection).await;
        };
        let needed = if transfer.write { RemoteAccess::ReadWrite } else { RemoteAccess::Read };
        let held = self.0.regions.hold(&transfer.ranges, needed)?;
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
