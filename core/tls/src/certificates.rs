//! A process's certificates, as rustls's configurations. New connections follow the files, and open ones go on.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use kvferry_shard::warn_throttled;
use kvferry_wire::{Error, Result};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, ring};
use rustls::server::WebPkiClientVerifier;
use rustls::{CipherSuite, ClientConfig, RootCertStore, ServerConfig};

use crate::verifier::AnyName;
use crate::{Files, VARIABLE, folder_from_variable};

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// ring's ciphers, with the fastest first.
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but the alternative takes minutes to compile"
        )]
        let mut provider = ring::default_provider();
        provider.cipher_suites.sort_by_key(|it| it.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        Arc::new(provider)
    });
    PROVIDER.clone()
}

pub struct Certificates {
    folder: PathBuf,
    /// With the time at which the files were last read.
    current: Mutex<(Configs, Instant)>,
}

struct Configs {
    files: Files,
    dialler: Arc<ClientConfig>,
    listener: Arc<ServerConfig>,
    pages: Arc<ServerConfig>,
}

impl Certificates {
    /// `None` unless the variable turns TLS on.
    pub fn from_env() -> Result<Option<Arc<Self>>> {
        let open = |folder: PathBuf| Self::open(folder).map_err(|error| error.during(VARIABLE));
        folder_from_variable(VARIABLE)?.map(open).transpose()
    }

    pub fn open(folder: PathBuf) -> Result<Arc<Self>> {
        let configs = Configs::new(Files::read(&folder)?, &folder)?;
        Ok(Arc::new(Self { folder, current: Mutex::new((configs, Instant::now())) }))
    }

    pub(crate) fn for_dialler(&self) -> Arc<ClientConfig> {
        self.current().dialler.clone()
    }

    pub(crate) fn for_listener(&self) -> Arc<ServerConfig> {
        self.current().listener.clone()
    }

    /// It also admits a client with no certificate, since a kubelet's probe has none. The server must limit those.
    pub fn for_pages(&self) -> Arc<ServerConfig> {
        self.current().pages.clone()
    }

    fn current(&self) -> MappedMutexGuard<'_, Configs> {
        let mut current = self.current.lock();
        if current.1.elapsed() >= RELOAD_INTERVAL {
            current.1 = Instant::now();
            if let Err(error) = self.reload(&mut current.0) {
                warn_throttled!("the certificates that were read before stay in use: {error}");
            }
        }
        MutexGuard::map(current, |current| &mut current.0)
    }

    fn reload(&self, configs: &mut Configs) -> Result<()> {
        let files = Files::read(&self.folder)?;
        if files != configs.files {
            *configs = Configs::new(files, &self.folder)?;
            tracing::info!(
                "the certificates in {:?} have changed, and new connections use them",
                self.folder
            );
        }
        Ok(())
    }
}

impl Configs {
    fn new(files: Files, folder: &Path) -> Result<Self> {
        let (chain, key) = files.identity.as_ref().ok_or_else(|| Files::lacks_identity(folder))?;
        let unusable = |cause: rustls::Error| {
            Error::invalid(match cause {
                rustls::Error::InconsistentKeys(_) => {
                    format!("the key in {folder:?} is not that of its certificate")
                }
                cause => format!("the certificates in {folder:?} cannot be used: {cause}"),
            })
        };
        let mut roots = RootCertStore::empty();
        files.authorities.iter().try_for_each(|authority| roots.add(authority.clone())).map_err(unusable)?;
        let roots = Arc::new(roots);
        let server = |is_certificate_required: bool| {
            let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider());
            let verifier = if is_certificate_required { verifier } else { verifier.allow_unauthenticated() };
            let mut config = ServerConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()?
                .with_client_cert_verifier(verifier.build().expect("there is an authority"))
                .with_single_cert(chain.clone(), key.clone_key())?;
            // A resumed session would skip the check of a certificate that has expired since.
            config.send_tls13_tickets = 0;
            config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
            Ok(Arc::new(config))
        };
        let (listener, pages) = (server(true).map_err(unusable)?, server(false).map_err(unusable)?);
        let mut dialler = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(unusable)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyName(roots)))
            .with_client_auth_cert(chain.clone(), key.clone_key())
            .map_err(unusable)?;
        dialler.resumption = Resumption::disabled();
        Ok(Self { files, dialler: Arc::new(dialler), listener, pages })
    }
}
