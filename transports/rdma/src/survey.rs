//! A port's addresses, as sysfs lists them.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use if_addrs::IfAddr;
use kvferry_wire::{GidKind, RailEnd};

/// Before an IPv4 address in its GID.
const IPV4_PREFIX_BITS: u8 = 96;

/// What the device says of an active port.
pub(crate) struct PortFacts {
    pub(crate) is_ethernet: bool,
    pub(crate) lid: u16,
    pub(crate) mtu: u16,
    pub(crate) reads: u8,
}

/// Each of this host's addresses as a GID, with the length of its subnet's prefix.
pub(crate) fn subnets() -> Vec<(Ipv6Addr, u8)> {
    let subnet = |interface: if_addrs::Interface| match interface.addr {
        IfAddr::V4(v4) => (v4.ip.to_ipv6_mapped(), IPV4_PREFIX_BITS + v4.prefixlen),
        IfAddr::V6(v6) => (v6.ip, v6.prefixlen),
    };
    if_addrs::get_if_addrs().unwrap_or_default().into_iter().map(subnet).collect()
}

/// The GIDs in a port's folder, by index. Their ports have no name or place yet.
pub(crate) fn ends(folder: &Path, facts: &PortFacts, subnets: &[(Ipv6Addr, u8)]) -> Vec<RailEnd> {
    let read = |name: &str| fs::read_to_string(folder.join(name)).ok();
    // Such as "2.5 Gb/sec (1X SDR)".
    let gigabits = read("rate").and_then(|rate| rate.split(' ').next()?.parse::<f64>().ok());
    let end = |gid_index: u8| {
        let gid: Ipv6Addr = read(&format!("gids/{gid_index}"))?.trim().parse().ok()?;
        // A hole is all zeros, or only a subnet prefix.
        if gid.to_bits() as u64 == 0 {
            return None;
        }
        let kind = match facts.is_ethernet {
            false => GidKind::InfiniBand,
            true if read(&format!("gid_attrs/types/{gid_index}"))?.contains("v2") => GidKind::RoceV2,
            true => GidKind::RoceV1,
        };
        let usual = if gid.to_ipv4_mapped().is_some() { IPV4_PREFIX_BITS + 24 } else { 64 };
        Some(RailEnd {
            port: 0,
            name: String::new(),
            kind,
            gid,
            gid_index,
            prefix_bits: subnets.iter().find(|subnet| subnet.0 == gid).map_or(usual, |subnet| subnet.1),
            lid: facts.lid,
            mtu: facts.mtu,
            reads: facts.reads,
            megabits: (1000.0 * gigabits.unwrap_or(0.0)) as u32,
            ruled_out: false,
            numa_node: 0,
            queue_pairs: 1,
        })
    };
    let mut ends: Vec<_> = (0..=u8::MAX).filter_map(end).collect();
    // A stock kernel lists the GIDs of every network namespace. One without an address on the port borrows theirs.
    let is_own = |end: &RailEnd| subnets.iter().any(|subnet| subnet.0 == end.gid);
    if facts.is_ethernet && ends.iter().any(|end| is_own(end) && !end.gid.is_unicast_link_local()) {
        ends.retain(|end| is_own(end) || end.gid.is_unicast_link_local());
    }
    ends
}

/// An end as logs and errors name it.
pub fn describe(end: &RailEnd) -> String {
    let (RailEnd { name, gid_index, lid, .. }, ip) = (end, IpAddr::from(end.gid).to_canonical());
    match end.kind {
        GidKind::InfiniBand => format!("{name} GID {gid_index} (LID {lid})"),
        GidKind::RoceV1 => format!("{name} GID {gid_index} ({ip}, RoCE v1)"),
        GidKind::RoceV2 => format!("{name} GID {gid_index} ({ip})"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port_with(gids: &[(u8, &str, Option<&str>)], is_ethernet: bool) -> Vec<RailEnd> {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: String, text: &str| {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        write("rate".to_owned(), "400 Gb/sec (4X NDR)");
        for (index, gid, kind) in gids {
            write(format!("gids/{index}"), gid);
            kind.inspect(|kind| write(format!("gid_attrs/types/{index}"), kind));
        }
        let subnets = [("::ffff:10.1.2.3".parse().unwrap(), 96 + 16)];
        ends(folder.path(), &PortFacts { is_ethernet, lid: 7, mtu: 4096, reads: 16 }, &subnets)
    }

    #[test]
    fn a_table_with_holes_gives_each_gid_its_type_and_subnet() {
        let gids = [
            (0, "0000:0000:0000:0000:0000:0000:0000:0000", None),
            (4, "fe80:0000:0000:0000:0200:00ff:fe00:0001", Some("IB/RoCE v1")),
            (7, "0000:0000:0000:0000:0000:ffff:0a01:0203", Some("RoCE v2")),
            (9, "0000:0000:0000:0000:0000:ffff:0a09:0909", None),
        ];
        let found: Vec<_> = port_with(&gids, true)
            .iter()
            .map(|end| (end.gid_index, end.kind, end.prefix_bits, end.megabits))
            .collect();
        assert_eq!(found, [(4, GidKind::RoceV1, 64, 400_000), (7, GidKind::RoceV2, 112, 400_000)]);
    }

    #[test]
    fn another_namespaces_gid_is_used_only_by_one_that_has_none() {
        let foreign = (3, "0000:0000:0000:0000:0000:ffff:0a01:0909", Some("RoCE v2"));
        let own = (7, "0000:0000:0000:0000:0000:ffff:0a01:0203", Some("RoCE v2"));
        let indices = |gids| Vec::from_iter(port_with(gids, true).iter().map(|end| end.gid_index));
        assert_eq!([indices(&[foreign, own]), indices(&[foreign])], [[7], [3]]);
    }

    #[test]
    fn infiniband_s_empty_entries_have_only_a_prefix() {
        let gids = [
            (0, "fe80:0000:0000:0000:b83f:d203:00a6:7b12", Some("IB/RoCE v1")),
            (1, "fe80:0000:0000:0000:0000:0000:0000:0000", None),
        ];
        let found: Vec<_> = port_with(&gids, false).iter().map(|end| (end.kind, end.lid)).collect();
        assert_eq!(found, [(GidKind::InfiniBand, 7)]);
    }
}
