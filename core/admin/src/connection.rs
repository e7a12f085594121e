//! One connection's requests, from hyper to the handler and back.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use kvferry_shard::{CloseOnFork, warn_throttled};
use kvferry_tls::{Certificates, explain};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, sink};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::{Options, Request, Response};

const MAX_HEAD_BYTES: usize = 64 << 10;
/// How long unread bytes are discarded before the close. Closing at once would reset the connection, and the
/// client could lose the response.
const LINGER: Duration = Duration::from_secs(1);

/// What the connections of one server share.
pub(crate) struct Service {
    pub(crate) options: Options,
    certificates: Option<Arc<Certificates>>,
    handler: Box<dyn Fn(Request) -> Response + Send + Sync>,
    /// Limits the running handlers, which outlive their connections if those are closed.
    permits: Arc<Semaphore>,
}

impl Service {
    pub(crate) fn new(
        options: Options,
        certificates: Option<Arc<Certificates>>,
        handler: impl Fn(Request) -> Response + Send + Sync + 'static,
    ) -> Arc<Self> {
        let permits = Arc::new(Semaphore::new(options.max_connections));
        Arc::new(Self { options, certificates, handler: Box::new(handler), permits })
    }

    pub(crate) async fn serve(self: Arc<Self>, mut stream: CloseOnFork<TcpStream>) {
        match &self.certificates {
            None => self.serve_http(&mut *stream, true).await,
            Some(certificates) => self.serve_https(&mut stream, certificates).await,
        }
        _ = timeout(LINGER, copy(&mut *stream, &mut sink())).await;
    }

    async fn serve_https(self: &Arc<Self>, stream: &mut TcpStream, certificates: &Certificates) {
        match timeout(self.options.timeout, TlsAcceptor::from(certificates.for_pages()).accept(stream)).await
        {
            Ok(Ok(stream)) => {
                let is_trusted = stream.get_ref().1.peer_certificates().is_some();
                self.serve_http(stream, is_trusted).await
            }
            Ok(Err(cause)) => {
                let why = cause.get_ref().and_then(|inner| explain(inner.downcast_ref()?));
                let why = why.unwrap_or_else(|| format!("{cause}; its pages are at https://"));
                warn_throttled!("the HTTP server drops a client: {why}");
            }
            Err(_) => {}
        }
    }

    /// A client that is not trusted gets only what a probe asks for.
    async fn serve_http(self: &Arc<Self>, mut stream: impl AsyncRead + AsyncWrite + Unpin, is_trusted: bool) {
        let respond = |request: hyper::Request<Incoming>| async move {
            let response = match is_trusted || request.uri().path() == "/health" {
                true => self.respond(request).await.unwrap_or_else(|refusal| refusal),
                false => {
                    Response::text(403, "this needs a client certificate: curl --cert tls.crt --key tls.key")
                }
            };
            Ok::<_, Infallible>(response.into_http())
        };
        // An error is the client's doing, and hyper has told it so if it could.
        _ = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.options.timeout)
            .max_buf_size(MAX_HEAD_BYTES)
            .keep_alive(!self.options.is_read_only())
            .half_close(true)
            .title_case_headers(true)
            .serve_connection(TokioIo::new(&mut stream), service_fn(respond))
            .await;
        _ = stream.shutdown().await;
    }

    /// The error is the response to a request that the handler has not answered.
    async fn respond(self: &Arc<Self>, request: hyper::Request<Incoming>) -> Result<Response, Response> {
        let (head, body) = request.into_parts();
        // hyper leaves out the body of the response to HEAD.
        let method = if head.method == Method::HEAD { Method::GET } else { head.method.clone() };
        if self.options.is_read_only() && method != Method::GET {
            return Err(Response::text(405, "this port only reads; use GET"));
        }
        let authorization = head.headers.get(header::AUTHORIZATION).map_or(&[][..], |it| it.as_bytes());
        let auth = self.options.auth.as_ref().filter(|auth| (auth.is_private)(head.uri.path()));
        let verdict = auth.map(|auth| auth.check(head.method.as_str(), &head.uri.to_string(), authorization));
        // Only an admitted client can make the server hold a body. Others' are read, so that they see the answer.
        let body = self.read_body(body, matches!(verdict, Some(Ok(())))).await?;
        verdict.transpose()?;
        let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let query = query.into_owned().collect();
        let request = Request { method: method.to_string(), path: head.uri.path().into(), query, body };
        let permit = self.permits.clone().acquire_owned().await;
        let service = self.clone();
        let handled = spawn_blocking(move || {
            let _permit = permit;
            (service.handler)(request)
        });
        handled.await.map_err(|_| Response::internal_error())
    }

    async fn read_body(&self, mut body: Incoming, keep: bool) -> Result<Vec<u8>, Response> {
        let Options { max_body_bytes, timeout: limit, .. } = self.options;
        let mut kept = Vec::new();
        let mut length = 0;
        while body.size_hint().lower().saturating_add(length) <= max_body_bytes {
            let frame = timeout(limit, body.frame()).await;
            let Some(frame) = frame.map_err(|_| Response::text(408, "the body did not arrive in time"))?
            else {
                return Ok(kept);
            };
            let frame = frame.map_err(|_| Response::text(400, "the body is malformed or ended early"))?;
            let bytes = frame.into_data().unwrap_or_default();
            length += bytes.len() as u64;
            if keep {
                kept.extend_from_slice(&bytes);
            }
        }
        Err(Response::text(413, format!("a body can have {max_body_bytes} bytes at most")))
    }
}
