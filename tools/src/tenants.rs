//! `kvferry tenants`.

use std::num::NonZero;
use std::time::Duration;

use kvferry_master::overview::{Overview, TenantOverview};
use kvferry_master::quota_file::quota_bytes;
use kvferry_memory::ByteSize;
use kvferry_rpc::printable;

use crate::connect::{Target, print};

/// A change is answered only when etcd or the state file has it.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    target: Target,
    #[command(subcommand)]
    change: Option<Change>,
}

#[derive(clap::Subcommand)]
enum Change {
    /// Sets a tenant's quota, which later masters keep and which wins over the quota file
    Set {
        /// Its name; the tenant with no name is called default
        tenant: String,
        /// A size, such as 200GiB
        #[arg(value_parser = quota_bytes)]
        quota: u64,
    },
    /// Takes back a quota that was set, which leaves the one in the quota file, if any
    Unset {
        /// Its name
        tenant: String,
    },
}

pub(crate) fn run(Arguments { target, change }: Arguments) -> anyhow::Result<()> {
    let client = target.connect("")?;
    let change = change.map(|change| match change {
        Change::Set { tenant, quota } => client.set_quota(&tenant, NonZero::new(quota)),
        Change::Unset { tenant } => client.set_quota(&tenant, None),
    });
    if let Some(change) = change {
        change.timeout(TIMEOUT).wait()?;
    }
    let Overview { tenants, .. } = client.report().timeout(TIMEOUT).wait()?.parse()?;
    let text = if target.json {
        serde_json::to_string(&tenants)? + "\n"
    } else if tenants.is_empty() {
        "No tenant has values or a quota yet.\n".into()
    } else {
        kvferry_config::table(["tenant", "keys", "used", "share", "quota", "from"], tenants.iter().map(row))
    };
    print(|out| Ok(out.write_all(text.as_bytes())?))
}

fn row(tenant: &TenantOverview) -> [String; 6] {
    let size = |bytes| ByteSize(bytes).to_string();
    [
        printable(&tenant.name),
        tenant.keys.to_string(),
        size(tenant.used_bytes),
        size(tenant.share_bytes),
        tenant.quota_bytes.map_or("none".into(), size),
        tenant.quota_from.as_deref().map(printable).unwrap_or_default(),
    ]
}
