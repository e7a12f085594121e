//! Requests to one member of etcd, over HTTP or HTTPS.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_rpc::Address;
use kvferry_tls::Files;
use ureq::config::{Config, ConfigBuilder};
use ureq::http::Uri;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};

const REPLY_BYTES: u64 = 1 << 20;

/// A member, with all that a call to it needs. Its methods block.
pub(crate) struct Member {
    pub(crate) name: Address,
    /// What the name stands for.
    pub(crate) addresses: Arc<[SocketAddr]>,
    /// The folder of certificates, if the member speaks TLS. It is read for each request.
    pub(crate) tls_folder: Option<PathBuf>,
    pub(crate) deadline: Instant,
}

impl Member {
    /// Tries the addresses in turn, until one answers or the time is up. Returns the status and the body.
    pub(crate) fn post(
        &self,
        method: &str,
        body: &str,
        token: Option<&str>,
    ) -> Result<(u16, Vec<u8>), String> {
        let left = || self.deadline.saturating_duration_since(Instant::now());
        let tls =
            self.tls_folder.as_deref().map(tls_config).transpose().map_err(|error| error.to_string())?;
        let url = format!("{}://{}/v3/{method}", if tls.is_some() { "https" } else { "http" }, self.name);
        let (mut sent, connect_timeout) =
            (Err(ureq::Error::HostNotFound), left() / self.addresses.len().max(1) as u32);
        for address in self.addresses.iter() {
            let config = within_cluster(connect_timeout, left()).tls_config(tls.clone().unwrap_or_default());
            let agent = ureq::Agent::with_parts(config.build(), DefaultConnector::new(), Resolved(*address));
            let request = token.iter().fold(agent.post(&url), |it, token| it.header("Authorization", *token));
            sent = request.content_type("application/json").send(body);
            if sent.is_ok() || left().is_zero() {
                break;
            }
        }
        let mut response = sent.map_err(explain)?;
        let text = response.body_mut().with_config().limit(REPLY_BYTES).read_to_vec().map_err(explain)?;
        Ok((response.status().as_u16(), text))
    }
}

fn tls_config(folder: &Path) -> kvferry_wire::Result<TlsConfig> {
    let Files { authorities, identity } = Files::read(folder)?;
    let converted = |all: &[_]| -> Vec<_> {
        all.iter().map(|it| Certificate::from_der(AsRef::<[u8]>::as_ref(it)).to_owned()).collect()
    };
    let client_cert = |(chain, _): (Vec<_>, _)| -> kvferry_wire::Result<_> {
        let key = PrivateKey::from_pem(&Files::key_text(folder)?).map_err(|cause| {
            kvferry_wire::Error::invalid(format!("the key in {folder:?} cannot be used: {cause}"))
        })?;
        Ok(ClientCert::new_with_certs(&converted(&chain), key))
    };
    let config = TlsConfig::builder().unversioned_rustls_crypto_provider(kvferry_tls::provider());
    let config = config.root_certs(RootCerts::new_with_certs(&converted(&authorities)));
    Ok(config.client_cert(identity.map(client_cert).transpose()?).build())
}

/// Gives an address that has been looked up already. The URL keeps the name, which the certificate must have.
#[derive(Debug)]
struct Resolved(SocketAddr);

impl Resolver for Resolved {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let mut addresses = self.empty();
        addresses.push(self.0);
        Ok(addresses)
    }
}

fn within_cluster(connect_timeout: Duration, timeout: Duration) -> ConfigBuilder<AgentScope> {
    let config = Config::builder().proxy(None).max_redirects(0).http_status_as_error(false);
    config.timeout_connect(Some(connect_timeout)).timeout_global(Some(timeout))
}

/// An HTTP client for a server inside the cluster, which the environment's proxy does not lead to.
pub fn http_agent(connect_timeout: Duration, timeout: Duration) -> ureq::Agent {
    within_cluster(connect_timeout, timeout).build().new_agent()
}

/// Says in an operator's words why a request failed.
pub fn explain(error: ureq::Error) -> String {
    match error {
        ureq::Error::Timeout(_) => "timeout: no answer came".into(),
        ureq::Error::Io(cause) => {
            let of_tls = cause.get_ref().and_then(|inner| kvferry_tls::explain(inner.downcast_ref()?));
            of_tls.unwrap_or_else(|| cause.to_string())
        }
        other => other.to_string(),
    }
}
