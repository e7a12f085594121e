//! Puts together the transports that a host has and a user wants. TCP is always among them.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use clap::ValueEnum;
use kvferry_cuda::CudaBackend;
use kvferry_dataplane::Stack;
use kvferry_metrics::Meters;
use kvferry_rdma::nic::Nic;
use kvferry_rdma::{Rdma, Settings};
use kvferry_rpc::{Admission, Listening, LocalTransport};
use kvferry_shard::{ShardConfig, Shards, variable, variable_os};
use kvferry_shm::{ShmBackend, UnixTransport};
use kvferry_tls::{Certificates, TlsTransport};
use kvferry_trial::Trials;
use kvferry_wire::{Error, ErrorKind, Result};
use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, ValueEnum)]
pub enum Transport {
    /// One copy within a host, RDMA where it works, and else TCP
    #[default]
    Auto,
    /// As auto, but never RDMA
    Local,
    /// Nothing but TCP
    Tcp,
    /// RDMA, or an error that says why not
    Rdma,
    /// As auto, with a warning if this host has no RDMA
    #[value(hide = true)]
    PreferRdma,
}

impl Transport {
    pub fn named(name: &str) -> Result<Self> {
        let unknown = |_| Error::invalid(format!("{name:?} is no transport; use auto, local, tcp or rdma"));
        Self::from_str(name.trim(), true).map_err(unknown)
    }

    /// The environment overrules a program, whose own setting the user may be unable to change.
    fn unless_overruled(self) -> Result<Self> {
        match variable("KVFERRY_TRANSPORT").filter(|name| !name.trim().is_empty()) {
            Some(name) => Self::named(&name).map_err(|error| error.during("KVFERRY_TRANSPORT")),
            None if variable_os("MC_FORCE_TCP").is_some() && self != Self::Tcp => Ok(Self::Local),
            None if variable_os("MC_FORCE_HCA").is_some() => Ok(Self::Rdma),
            None => Ok(self),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, clap::Args)]
pub struct Choice {
    /// What moves the bytes
    #[arg(long, value_enum, default_value_t)]
    pub transport: Transport,
    /// The RDMA devices to use, such as mlx5_0,mlx5_1:2 [default: all that are active]
    #[arg(long, value_delimiter = ',')]
    pub devices: Vec<String>,
}

/// A process's shards and devices. Endpoints that make the same choice share their registered memory.
pub struct Host {
    tcp: Stack,
    is_encrypted: bool,
    local: Arc<dyn LocalTransport>,
    nics: OnceLock<Result<Vec<Arc<dyn Nic>>>>,
    rdma: Mutex<HashMap<Choice, Option<Rdma>>>,
}

impl Host {
    pub fn start(config: &ShardConfig) -> Result<Self> {
        let (certificates, local) = (Certificates::from_env()?, Arc::new(UnixTransport::from_env()?));
        let (mut tcp, is_encrypted) = (kvferry_tcp::network(config)?, certificates.is_some());
        if let Some(certificates) = certificates {
            tcp.transport = Arc::new(TlsTransport { inner: tcp.transport.clone(), certificates });
        }
        kvferry_cuda::install(&tcp.meters);
        Ok(Self { tcp, is_encrypted, local, nics: OnceLock::new(), rdma: Mutex::default() })
    }

    pub fn shards(&self) -> &Shards {
        &self.tcp.shards
    }

    pub fn meters(&self) -> &Arc<Meters> {
        &self.tcp.meters
    }

    /// For a master, which moves no values.
    pub fn without_devices(&self) -> Result<Stack> {
        self.stack(Transport::Local.unless_overruled()? != Transport::Tcp, None)
    }

    pub fn network(&self, choice: &Choice) -> Result<Stack> {
        let is_local = !matches!(choice.transport.unless_overruled()?, Transport::Tcp | Transport::Rdma);
        let mut stack = self.stack(is_local, self.rdma(choice)?)?;
        stack.listening = Listening::from_env()?;
        Ok(stack)
    }

    /// Returns the RDMA ports that a choice uses, if any. They are opened once for each choice.
    pub fn rdma(&self, choice: &Choice) -> Result<Option<Rdma>> {
        let names = choice.devices.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty());
        let choice = Choice { transport: choice.transport.unless_overruled()?, devices: names.collect() };
        let mut opened = self.rdma.lock();
        if !opened.contains_key(&choice) {
            opened.insert(choice.clone(), self.open_rdma(&choice)?);
        }
        Ok(opened[&choice].clone())
    }

    /// Lists the backends, from the last resort to the preferred one.
    fn stack(&self, is_local: bool, rdma: Option<Rdma>) -> Result<Stack> {
        let mut stack = self.tcp.clone();
        stack.admission = Admission::from_env()?;
        let network = stack.network.clone();
        stack = stack.with(move |scope| Arc::new(Trials::new(&network, scope)));
        if let Some(rdma) = rdma {
            stack = rdma.add_to(stack);
        }
        if is_local {
            stack.local = Some(self.local.clone());
            stack = stack.with(|scope| Arc::new(CudaBackend::new(scope))).with(|_| Arc::new(ShmBackend));
        }
        Ok(stack)
    }

    fn open_rdma(&self, Choice { transport, devices }: &Choice) -> Result<Option<Rdma>> {
        if matches!(transport, Transport::Tcp | Transport::Local) {
            return Ok(None);
        }
        if self.is_encrypted && *transport == Transport::Rdma {
            tracing::warn!(
                "values travel by RDMA, which TLS does not encrypt, as the transport \"rdma\" asks"
            );
        } else if self.is_encrypted {
            if *transport == Transport::PreferRdma || !devices.is_empty() {
                tracing::warn!(
                    "using TCP, since TLS cannot encrypt RDMA; KVFERRY_TRANSPORT=rdma uses it all the same"
                );
            }
            return Ok(None);
        }
        let (strict, nics) =
            (*transport == Transport::Rdma, self.nics.get_or_init(kvferry_rdma::open_devices));
        let start = |nics: &Vec<_>| {
            Rdma::new(nics, Settings { devices: devices.clone(), strict, ..Settings::from_env()? })
        };
        let why = match nics.as_ref().map_err(Clone::clone).and_then(start) {
            Ok(rdma) => return Ok(Some(rdma)),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            Err(why) if strict => return Err(Error::system("use RDMA, which is required", why)),
            Err(why) => why,
        };
        if *transport == Transport::PreferRdma || !devices.is_empty() || nics.is_ok() {
            tracing::warn!("using TCP instead of RDMA: {why}");
        } else {
            tracing::debug!("using TCP: {why}");
        }
        Ok(None)
    }
}
