//! A transport whose streams are those of another, inside TLS.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::LocalBoxFuture;
use kvferry_rpc::{Listener, Stream, Transport};
use kvferry_wire::Result;
use rustls::{ClientConnection, ServerConnection};

use crate::Certificates;
use crate::stream::TlsStream;

/// A stream shakes hands at its first use, so that a slow peer holds up no listener.
pub struct TlsTransport {
    pub inner: Arc<dyn Transport>,
    pub certificates: Arc<Certificates>,
}

impl TlsTransport {
    fn wrap(&self, (inner, address): (Box<dyn Listener>, SocketAddr)) -> (Box<dyn Listener>, SocketAddr) {
        (Box::new(TlsListener { inner, certificates: self.certificates.clone() }), address)
    }
}

impl Transport for TlsTransport {
    fn name(&self) -> &'static str {
        self.inner.name()
    }

    fn listen(&self, address: SocketAddr) -> Result<(Box<dyn Listener>, SocketAddr)> {
        Ok(self.wrap(self.inner.listen(address)?))
    }

    fn listen_if_free(&self, address: SocketAddr) -> Result<Option<(Box<dyn Listener>, SocketAddr)>> {
        Ok(self.inner.listen_if_free(address)?.map(|listening| self.wrap(listening)))
    }

    fn connect(&self, address: SocketAddr) -> LocalBoxFuture<'_, io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let inner = self.inner.connect(address).await?;
            let session = ClientConnection::new(self.certificates.for_dialler(), address.ip().into());
            Ok(Box::new(TlsStream::new(inner, session.map_err(io::Error::other)?.into())) as _)
        })
    }
}

struct TlsListener {
    inner: Box<dyn Listener>,
    certificates: Arc<Certificates>,
}

impl Listener for TlsListener {
    fn accept(&self) -> LocalBoxFuture<'_, io::Result<Box<dyn Stream>>> {
        Box::pin(async {
            let inner = self.inner.accept().await?;
            let session = ServerConnection::new(self.certificates.for_listener());
            Ok(Box::new(TlsStream::new(inner, session.map_err(io::Error::other)?.into())) as _)
        })
    }
}
