//! The address that a node listens on, and the one that it announces.

use std::net::{IpAddr, SocketAddr};

use kvferry_link::Address;

pub(crate) struct Place {
    pub(crate) bind: SocketAddr,
    pub(crate) host: String,
    pub(crate) beside_master: bool,
}

/// `route` is this host's end of its connection to the master.
pub(crate) async fn choose(configured: &Address, route: IpAddr) -> Place {
    let resolved = match configured.is_unspecific() {
        true => Vec::new(),
        false => configured.resolve().await.unwrap_or_default(),
    };
    // Many hosts list their own name as 127.0.1.1, which is as useless to others as `localhost`.
    let is_routable = resolved.iter().any(|address| !address.ip().is_loopback());
    let stays_on_loopback = route.is_loopback() && configured.ip().is_some_and(|ip| ip.is_loopback());
    if is_routable || stays_on_loopback {
        return Place { bind: configured.to_bind(), host: configured.host.clone(), beside_master: false };
    }
    if !configured.is_unspecific() {
        tracing::warn!(
            "other hosts cannot reach this node as {:?}, so it announces {route}",
            configured.host
        );
    }
    let anywhere = Address { host: String::new(), port: configured.port };
    Place { bind: anywhere.to_bind(), host: route.to_string(), beside_master: route.is_loopback() }
}
