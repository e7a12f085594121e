//! What the commands that ask a running store have in common.

use std::io::{self, Write};
use std::time::Duration;

use kvferry_auto::Host;
use kvferry_client::{Client, ClientConfig};
use kvferry_rpc::MasterAddress;
use kvferry_shard::ShardConfig;
use kvferry_wire::DEFAULT_TENANT;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Target {
    /// The master, as host, host:port or etcd://host:port
    #[arg(long, global = true, default_value = "localhost", value_parser = kvferry_etcd::master_address)]
    pub(crate) master: MasterAddress,
    /// Print JSON instead of text
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

impl Target {
    /// `tenant` is as the listings name it, or empty for the token's or the default one.
    pub(crate) fn connect(&self, tenant: &str) -> anyhow::Result<Client> {
        let network = Host::start(&ShardConfig::from_env(1)?)?.without_devices()?;
        let is_unnamed =
            tenant == DEFAULT_TENANT && network.admission.tenant().is_none_or(|own| own == tenant);
        let tenant = if is_unnamed { String::new() } else { tenant.into() };
        let config = ClientConfig { master: self.master.clone(), tenant, connect_timeout: CONNECT_TIMEOUT };
        Ok(Client::connect(&network, config)?)
    }
}

/// Runs `write` on standard output. A reader that has had enough, as `head` has, is no failure.
pub(crate) fn print(write: impl FnOnce(&mut dyn Write) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| Ok(out.flush()?)) {
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            Ok(())
        }
        outcome => outcome,
    }
}
