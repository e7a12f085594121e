//! This host's RDMA devices, with their GIDs and MTUs.

use std::collections::BTreeSet;
use std::path::Path;

use kvferry_auto::{Choice, Transport};
use kvferry_config::settings::{DEVICES, TRANSPORT};
use kvferry_rdma::{Rdma, Settings, describe, open_devices};
use kvferry_wire::{Error, ErrorKind, GidKind, RailEnd};

use super::finding::{Check, Finding, Level};
use super::gpudirect;
use super::runner::Notes;
use super::subject::Subject;

const NO_PIN: &str = "unset MC_GID_INDEX, and kvferry finds the GID that works";

/// Gives the number of ports that would be used.
pub(super) fn examine(notes: &Notes, subject: &Subject) -> usize {
    let Choice { transport, devices } = subject.choice();
    if matches!(transport, Transport::Tcp | Transport::Local) {
        notes.add(Check::Rdma.ok(format!("RDMA is turned off by {}", subject.place(&TRANSPORT))));
        return 0;
    }
    let strict = transport == Transport::Rdma;
    let usable = open_devices().and_then(|nics| {
        let settings = Settings { devices: devices.clone(), strict, ..Settings::from_env()? };
        Rdma::new(&nics, settings.clone()).map(|rdma| (nics, settings, rdma))
    });
    let Ok((nics, settings, rdma)) = usable.inspect_err(|error| notes.add(unusable(subject, error))) else {
        return 0;
    };

    let (mut unseen, mut ports) = (BTreeSet::from_iter(&devices), Vec::new());
    for (nic, number) in nics.iter().flat_map(|nic| (1..=nic.port_count()).map(move |number| (nic, number))) {
        let name = format!("{}:{number}", nic.name());
        let is_it = |named: &String| named == nic.name() || *named == name;
        unseen.retain(|named| !is_it(named));
        if settings.port.is_none_or(|port| port == number)
            && (devices.is_empty() || devices.iter().any(is_it))
        {
            let ends = nic.survey(number).into_iter().map(|end| RailEnd { name: name.clone(), ..end });
            ports.push((name.clone(), ends.collect::<Vec<_>>()));
        }
    }
    if !unseen.is_empty() {
        let present = nics.iter().map(|nic| nic.name()).collect::<Vec<_>>().join(", ");
        let message = format!("{} names {unseen:?}, which this host lacks", subject.place(&DEVICES));
        notes.add(Check::Rdma.warning(message, format!("name only some of {present}, or none")));
    }
    ports
        .iter()
        .for_each(|(name, ends)| notes.add(port(name, ends, settings.gid_index, !devices.is_empty())));
    let active: Vec<_> = ports.iter().filter_map(|(_, ends)| ends.first()).collect();
    unequal_mtus(&active).into_iter().for_each(|finding| notes.add(finding));
    let classes = rdma.traffic_classes();
    let is_used = |device: &str| classes.iter().any(|(port, _)| port.split(':').next() == Some(device));
    let folders =
        Vec::from_iter(nics.iter().filter(|nic| is_used(nic.name())).filter_map(|nic| nic.location()));
    let gpus = gpudirect::examine(Path::new("/"), &folders, |bus_id, gpu| rdma.gpu_ports(bus_id, Some(gpu)));
    let is_roce = active.iter().any(|end| end.kind != GidKind::InfiniBand);
    is_roce.then(|| traffic_classes(&classes)).into_iter().chain(gpus).for_each(|finding| notes.add(finding));
    active.len()
}

/// No host can tell which class the switches keep lossless, so only a difference between its ports is a warning.
fn traffic_classes(ports: &[(String, Option<u8>)]) -> Finding {
    let classes = BTreeSet::from_iter(ports.iter().map(|(_, class)| *class));
    match Vec::from_iter(classes)[..] {
        [Some(class)] => Check::Rdma.ok(format!("RoCE uses traffic class {class}")),
        [] | [None] => Check::Rdma.ok(
            "RoCE uses traffic class 0, as none is set; if the switches keep only another lossless, such as 106, \
             give that in MC_IB_TC",
        ),
        _ => {
            let each = Vec::from_iter(ports.iter().map(|(port, class)| format!("{} on {port}", class.unwrap_or(0))));
            let message = format!("the ports' traffic classes differ: {}", each.join(", "));
            Check::Rdma.warning(message, "set MC_IB_TC to the class that the switches keep lossless")
        }
    }
}

fn unusable(subject: &Subject, error: &Error) -> Finding {
    if error.kind() != ErrorKind::NotFound {
        return Check::Rdma.fault(error, "unset that variable: kvferry needs none of them");
    }
    let Choice { transport, devices } = subject.choice();
    if transport == Transport::Auto && devices.is_empty() {
        return Check::Rdma.ok(format!("TCP is used, as there is no RDMA: {error}"));
    }
    let is_required = transport == Transport::Rdma;
    let asker = subject.place(if transport == Transport::Auto { &DEVICES } else { &TRANSPORT });
    let demand = if is_required { "requires RDMA" } else { "asks for RDMA and gets TCP" };
    let remedy = "see that `ibv_devinfo` shows an active port, and name that device or none; \
                  a container needs `--device /dev/infiniband`";
    Finding::new(Level::fault_if(is_required), Check::Rdma, format!("{asker} {demand}: {error}"), remedy)
}

fn port(name: &str, ends: &[RailEnd], pinned: Option<u8>, is_named: bool) -> Finding {
    let Some(first) = ends.first() else {
        let message = format!("{name} is down or has no address, and is not used");
        return match is_named {
            true => Check::Rdma.warning(message, "check its cable, and its state in `ibv_devinfo`"),
            false => Check::Rdma.ok(message),
        };
    };
    let is_routable = |end: &&RailEnd| match end.kind {
        GidKind::InfiniBand => true,
        GidKind::RoceV1 => false,
        GidKind::RoceV2 => !end.gid.is_unicast_link_local(),
    };
    let all = ends.iter().map(describe).collect::<Vec<_>>().join(", ");
    let chosen = pinned.map(|index| ends.iter().find(|end| end.gid_index == index));
    let (message, remedy) = match (chosen, ends.iter().find(is_routable)) {
        (Some(None), _) => (format!("MC_GID_INDEX is empty on {name}, which has {all}"), NO_PIN),
        (Some(Some(chosen)), Some(better)) if !is_routable(&chosen) => (
            format!(
                "MC_GID_INDEX pins {}, which no router passes, though there is {}",
                describe(chosen),
                describe(better)
            ),
            NO_PIN,
        ),
        (_, None) => {
            (format!("{name} has no GID that a router passes: {all}"), "give its interface an IP address")
        }
        _ => {
            let rate = f64::from(first.megabits) / 1000.0;
            return Check::Rdma.ok(format!("{name} is active at {rate} Gb/s with MTU {}: {all}", first.mtu));
        }
    };
    Check::Rdma.warning(message, remedy)
}

fn unequal_mtus(ports: &[&RailEnd]) -> Option<Finding> {
    let (least, most) = (ports.iter().min_by_key(|end| end.mtu)?, ports.iter().max_by_key(|end| end.mtu)?);
    (least.mtu < most.mtu).then(|| {
        let message = format!("{} has MTU {}, and {} has {}", least.name, least.mtu, most.name, most.mtu);
        Check::Rdma.warning(
            message,
            "for RoCE, run `ip link set INTERFACE mtu 9000` on both hosts, and match the switch",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(gid_index: u8, kind: GidKind, gid: &str, mtu: u16) -> RailEnd {
        let (name, gid) = ("mlx5_1:1".to_owned(), gid.parse().unwrap());
        RailEnd {
            port: 0,
            name,
            kind,
            gid,
            gid_index,
            prefix_bits: 120,
            lid: 0,
            mtu,
            reads: 16,
            megabits: 0,
            ruled_out: false,
            numa_node: 0,
            queue_pairs: 1,
        }
    }

    #[test]
    fn only_a_pin_on_a_routable_gid_passes() {
        let ends = [
            end(0, GidKind::RoceV1, "fe80::1", 4096),
            end(1, GidKind::RoceV2, "fe80::1", 4096),
            end(2, GidKind::RoceV1, "::ffff:192.0.2.1", 4096),
            end(3, GidKind::RoceV2, "::ffff:192.0.2.1", 4096),
        ];
        let passes = |ends: &[RailEnd], pinned| port("mlx5_1:1", ends, pinned, true).level == Level::Ok;
        assert_eq!(
            [0, 1, 2, 3, 4].map(|index| passes(&ends, Some(index))),
            [false, false, false, true, false]
        );
        assert_eq!([&ends[..], &ends[..2], &[]].map(|ends| passes(ends, None)), [true, false, false]);
    }

    #[test]
    fn the_traffic_class_is_named_and_should_be_the_same_on_all_ports() {
        let finding = |classes: [_; 2]| traffic_classes(&classes.map(|class| ("mlx5_0".to_owned(), class)));
        assert_eq!(finding([Some(106); 2]).message, "RoCE uses traffic class 106");
        assert!(finding([None; 2]).message.contains("MC_IB_TC"));
        assert!(finding([Some(106), None]).level == Level::Warning);
    }

    #[test]
    fn ports_should_have_one_mtu() {
        let [large, small] = [4096, 1024].map(|mtu| end(0, GidKind::RoceV2, "::ffff:192.0.2.1", mtu));
        assert!(unequal_mtus(&[&large, &large]).is_none() && unequal_mtus(&[&large, &small]).is_some());
    }
}
