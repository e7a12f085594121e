//! The settings that override what the transport would choose. All of them are optional.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kvferry_shard::parse_variable;
use kvferry_wire::{Error, Result};

use crate::TopologyFile;

/// A device then repeats a packet every 0.54 s, or sooner with adaptive retransmission.
const USUAL_TIMEOUT: Duration = Duration::from_millis(3700);

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The devices to use, each as `name` or `name:port`. Empty means all.
    pub devices: Vec<String>,
    /// Whether a call to a peer that no rail reaches fails, instead of using TCP.
    pub strict: bool,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    pub mtu: Option<u16>,
    /// `None` takes each port's own.
    pub traffic_class: Option<u8>,
    pub service_level: u8,
    /// An index into the port's table of partition keys.
    pub partition: u16,
    pub largest_region: Option<u64>,
    /// The queue pairs between two ports under load.
    pub queue_pairs: Option<u8>,
    /// How long a device repeats a packet before its rail fails.
    pub timeout: Option<Duration>,
    pub topology: Option<TopologyFile>,
    /// Whether GPU memory is registered by its address first, and only then by DMA-BUF.
    pub peermem_first: bool,
    /// Where sysfs is, for modelled hosts.
    pub sysfs: Option<PathBuf>,
}

impl Settings {
    /// Reads the variables that Mooncake's users have already set.
    pub fn from_env() -> Result<Self> {
        let mtu = number("MC_MTU", 256..=4096)?;
        if let Some(mtu) = mtu.filter(|mtu| !mtu.is_power_of_two()) {
            return Err(Error::invalid(format!("MC_MTU={mtu}: use 256, 512, 1024, 2048 or 4096")));
        }
        Ok(Self {
            port: number("MC_IB_PORT", 1..=255)?.map(|port| port as u8),
            gid_index: number("MC_GID_INDEX", 0..=255)?.map(|index| index as u8),
            mtu: mtu.map(|mtu| mtu as u16),
            traffic_class: number("MC_IB_TC", 0..=255)?.map(|class| class as u8),
            service_level: number("MC_IB_SL", 0..=15)?.unwrap_or(0) as u8,
            partition: number("MC_PKEY_INDEX", 0..=65535)?.unwrap_or(0) as u16,
            largest_region: number("MC_MAX_MR_SIZE", 4096..=u64::MAX)?,
            queue_pairs: number("MC_NUM_QP_PER_EP", 1..=16)?.map(|count| count as u8),
            timeout: number("KVFERRY_RDMA_TIMEOUT_MS", 100..=60_000)?.map(Duration::from_millis),
            topology: parse_variable("MC_CUSTOM_TOPO_JSON", |path| TopologyFile::read(Path::new(path)))?,
            peermem_first: parse_variable("WITH_NVIDIA_PEERMEM", switch)?.unwrap_or(false),
            ..Self::default()
        })
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(USUAL_TIMEOUT)
    }

    pub fn sysfs(&self) -> &Path {
        self.sysfs.as_deref().unwrap_or(Path::new("/sys"))
    }
}

/// Empty and -1 mean unset.
fn number(name: &str, allowed: RangeInclusive<u64>) -> Result<Option<u64>> {
    let text = kvferry_shard::variable_os(name).unwrap_or_default();
    let text = text.to_string_lossy();
    if matches!(text.trim(), "" | "-1") {
        return Ok(None);
    }
    let (least, most) = (allowed.start(), allowed.end());
    let bad = || Error::invalid(format!("{name}={text:?}: use a number from {least} to {most}, or unset it"));
    text.trim().parse().ok().filter(|number| allowed.contains(number)).map(Some).ok_or_else(bad)
}

fn switch(text: &str) -> Result<bool> {
    kvferry_config::parse_switch(text)
        .ok_or_else(|| Error::invalid(format!("{text:?}: use 1 or 0, or unset it")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_timeout_is_the_one_that_the_table_of_settings_lists() {
        let milliseconds = Settings::default().timeout().as_millis().to_string();
        assert_eq!(kvferry_config::settings::RDMA_TIMEOUT_MS.default, Some(&*milliseconds));
    }
}
