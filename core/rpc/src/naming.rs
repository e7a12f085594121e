//! Following a peer whose name comes to point at another process.
//!
//! A host that vanishes closes no connection, so the name is looked up again while it is in use:
//!
//! - An idle connection to an address that the name has lost is closed.
//! - A dial starts again when the name has lost every address that it is trying.
//! - An exchange that lasts is given up once another process answers under the name. A changed answer alone does not
//!   end it, since a name server may give a different one of a host's addresses each time.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_shard::{now, sleep};
use kvferry_wire::{Incarnation, Result, Role};

use crate::{Address, Resolver};

/// How often a name is looked up while a dial or an exchange waits.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How often a name is looked up while its peer answers.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
/// The same for a node. A client has many, and one that still answers still has its values.
const NODE_REFRESH_INTERVAL: Duration = Duration::from_secs(10);
/// A master that takes longer may be gone, although its name is unchanged, as that of a Kubernetes service is.
const MASTER_SILENCE: Duration = Duration::from_secs(1);

pub(crate) struct Name {
    resolver: Arc<Resolver>,
    role: Role,
    /// When the last probe began, and who answered. It is locked during a probe, so that exchanges share one.
    probed: futures_util::lock::Mutex<Option<(Instant, Option<Incarnation>)>>,
}

impl Name {
    /// `None` for an address that cannot move.
    pub(crate) fn of(address: &Address, role: Role) -> Option<Self> {
        let can_move = address.ip().is_none() && !address.is_unspecific();
        can_move.then(|| Self { resolver: Resolver::new(address.clone()), role, probed: Default::default() })
    }

    /// The addresses to which idle connections are still good.
    pub(crate) async fn current(&self) -> Arc<[SocketAddr]> {
        let max_age = if self.role == Role::Node { NODE_REFRESH_INTERVAL } else { REFRESH_INTERVAL };
        self.resolver.recent(max_age).await
    }

    /// The addresses to dial. A store keeps working while its name server is down.
    ///
    /// An engine's last address is not tried then: another engine may have it by now, and would take the write.
    pub(crate) async fn to_dial(&self) -> Result<Arc<[SocketAddr]>> {
        match self.role {
            Role::Engine => self.resolver.look_up(Duration::ZERO).await,
            _ => self.resolver.look_up_or_known(Duration::ZERO).await,
        }
    }

    /// Returns once the name has none of these addresses.
    pub(crate) async fn moved_from(&self, old: &[SocketAddr]) {
        loop {
            sleep(CHECK_INTERVAL).await;
            if self.has_lost(old).await {
                return;
            }
        }
    }

    async fn has_lost(&self, old: &[SocketAddr]) -> bool {
        let found = self.resolver.look_up_or_known(CHECK_INTERVAL).await;
        found.is_ok_and(|found| !found.iter().any(|address| old.contains(address)))
    }

    /// Returns the process that answers under the name, once that is not the `old` one, which was dialled `at`.
    ///
    /// The caller has waited [`CHECK_INTERVAL`] already. `probe` makes a new connection, and says who greets it.
    pub(crate) async fn successor(
        &self,
        (old, at): (Incarnation, SocketAddr),
        held: Duration,
        probe: impl AsyncFn() -> Option<Incarnation>,
    ) -> Incarnation {
        let overdue = now() + held + MASTER_SILENCE - CHECK_INTERVAL;
        loop {
            if (self.role == Role::Master && now() >= overdue) || self.has_lost(&[at]).await {
                let mut probed = self.probed.lock().await;
                let (_, answer) = match probed.filter(|(began, _)| now() - *began < CHECK_INTERVAL) {
                    Some(recent) => recent,
                    None => *probed.insert((now(), probe().await)),
                };
                if let Some(new) = answer.filter(|answer| *answer != old) {
                    return new;
                }
            }
            sleep(CHECK_INTERVAL).await;
        }
    }
}
