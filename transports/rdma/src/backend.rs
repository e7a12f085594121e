//! RDMA as a backend. An engine's initiator drives its own transfers, and a node drives those of its clients.

use std::ops;
use std::sync::Arc;

use futures_util::future::{FutureExt, LocalBoxFuture, TryFutureExt, join_all};
use kvferry_dataplane::{
    Backend, Outcome, Plan, Remote, STRIPE_BYTES, Serving, Target, Transfer, Values, Work, done,
};
use kvferry_memory::{NumaNode, RemoteAccess};
use kvferry_metrics::Path;
use kvferry_rpc::{Call, Connection, Peer};
use kvferry_wire::limits::KIB;
use kvferry_wire::{Access, Done, Message, Ports, Range, Result};

use crate::bounce::BOUNCE_BYTES;
use crate::connect;
use crate::endpoint::Endpoint;
use crate::gathering::is_worth_gathering;
use crate::nic::Side;
use crate::progress::Stop;
use crate::session::PeerSession;

/// Fewer bytes of values arrive sooner inside the request or reply than by a further round trip of the devices.
const LEAST_VALUE_BYTES: u64 = 16 * KIB;
/// One stripe is copied to or from its bounce buffer while the others are on the wire.
const BOUNCES_PER_SHARD: usize = 4;
/// A stripe uses every rail. The others are planned meanwhile, so that the rails never wait.
pub(crate) const IN_PLACE: Plan =
    Plan { workers: 4, least_stripe_bytes: STRIPE_BYTES, most_stripe_bytes: None };

impl Backend for Endpoint {
    fn plan<'a>(&'a self, transfer: &'a Transfer) -> Work<'a, Option<Plan>> {
        Box::pin(async move {
            let Transfer { call, peer, payload, remote, .. } = transfer;
            let least_bytes = if matches!(remote, Remote::Values(_)) { LEAST_VALUE_BYTES } else { 1 };
            // Within a host the CPU copies host memory sooner, but a device reaches GPU memory sooner.
            if transfer.bytes() < least_bytes || (peer.is_local() && payload.is_on_host()) {
                return Ok(None);
            }
            let Some(session) = self.session(call, peer, transfer.has_choice()).await? else {
                return Ok(None);
            };
            Ok(match remote {
                Remote::Values(values) => Some(plan_values(&session, transfer, values).await),
                _ if is_gathered(transfer) => Some(bounced(transfer)),
                // The data plane has already had the peer check a descriptor that takes several messages.
                Remote::Regions(remote) if !remote.descriptor.fits_a_message() => Some(IN_PLACE),
                // One bad range must stop the whole call, so every key is fetched before any byte moves.
                Remote::Regions(remote) => {
                    session.resolve(call, &remote.descriptor, payload.is_sent()).await?.then_some(IN_PLACE)
                }
            })
        })
    }

    fn transfer<'a>(&'a self, transfer: &'a Transfer, stripe: ops::Range<u64>) -> Work<'a, Outcome> {
        Box::pin(async move {
            let session = self.session(&transfer.call, &transfer.peer, transfer.has_choice()).await?;
            let Some(session) = session else { return Ok(Outcome::DECLINED) };
            match &transfer.remote {
                Remote::Values(values) => {
                    let values = values.stripe(&stripe);
                    let ask =
                        async |to: &mut Connection| session.ask_node(&transfer.payload, &values, to).await;
                    transfer.exchange(&stripe, ask).await
                }
                Remote::Regions(remote) if is_gathered(transfer) => {
                    session.transfer_gathered((transfer, remote), &stripe).await
                }
                Remote::Regions(remote) => {
                    let (mut moved, stop) =
                        session.transfer(&transfer.call, &transfer.payload, remote, stripe.clone()).await?;
                    if stop == Some(Stop::OutOfReach(Side::Remote)) {
                        let rest = stripe.start + moved..stripe.end;
                        // This path is rare, and its future is large.
                        moved += Box::pin(session.stage_at_both_ends((transfer, remote), rest)).await?;
                    }
                    Ok(match moved == stripe.end - stripe.start {
                        true => Outcome::Moved { path: Path::Rdma, statuses: Vec::new() },
                        false => Outcome::Declined { moved: Some((Path::Rdma, moved)) },
                    })
                }
            }
        })
    }

    fn fence<'a>(&'a self, call: &'a Call, peer: &'a Peer) -> Work<'a, ()> {
        Box::pin(async move {
            match self.known_session(peer).filter(|session| session.group.status().needs_fence) {
                Some(session) => session.disconnect(call).await,
                None => Ok(()),
            }
        })
    }

    fn is_direct<'a>(&'a self, call: &'a Call, peer: &'a Arc<Peer>) -> Work<'a, bool> {
        Box::pin(async move { Ok(self.session(call, peer, false).await?.is_some()) })
    }

    fn expose<'a>(
        &'a self,
        request: &'a Message,
        target: Target<'a>,
        connection: &'a mut Connection,
    ) -> Serving<'a> {
        let renewed = |peer| self.known_group(peer).inspect(|group| group.renew_lease());
        Some(match request {
            Message::Access(access @ Access { offer: Some(remote), .. }) => {
                Box::pin(connection.answer(self.serve_values(access, remote, target).map(Ok)))
            }
            Message::GatheredTransfer(it) => {
                Box::pin(connection.answer(self.serve_gathered(it, target).map(Ok)))
            }
            Message::ExchangePorts(request) => {
                renewed(request.from);
                let ports = |ends| Ports { from: self.id, count: self.ports.all.len() as u8, ends };
                Box::pin(connection.answer(self.survey().map_ok(ports)))
            }
            Message::ConnectQp(request) => {
                Box::pin(connection.answer(connect::accept(self, request.clone())))
            }
            Message::Disconnect(request) => Box::pin(connection.answer(async move {
                if let (Some(group), rails) = (renewed(request.from), request.rails.clone()) {
                    group.ask(move |state| state.closed_by_peer(&rails)).await;
                }
                Ok(Done { count: 0 })
            })),
            Message::Resolve(it) => Box::pin(connection.answer(done(self.regions.grant(&it.ranges)))),
            _ => return None,
        })
    }

    fn register(&self, ranges: &[(Range, RemoteAccess)]) -> Result<()> {
        self.regions.add(ranges, None)
    }

    fn pool_nodes(&self) -> Option<Vec<NumaNode>> {
        Some(self.ports.numa_nodes.clone())
    }

    fn register_pool(&self, part: Range, origin: u64) -> Result<()> {
        self.regions.add(&[(part, RemoteAccess::None)], Some(origin))
    }

    fn unregister<'a>(&'a self, addresses: &'a [u64]) -> LocalBoxFuture<'a, ()> {
        Box::pin(async move {
            let (_regions, Some(generation)) = self.regions.remove(addresses) else { return };
            let groups: Vec<_> = self.groups.read().values().cloned().collect();
            join_all(groups.iter().map(|group| group.invalidate(generation))).await;
        })
    }

    /// Closing the scope has ended the drivers, which destroyed their queue pairs.
    fn close(&self) {
        self.peers.write().clear();
        self.groups.write().clear();
        self.channels.lock().clear();
        self.bounces.close();
        self.serving_bounces.close();
        self.regions.close();
    }
}

/// Registered memory that a rail reaches is exposed in place. Any other goes a bounce buffer at a time.
async fn plan_values(session: &PeerSession, transfer: &Transfer, values: &Values) -> Plan {
    let (local, is_written) = (transfer.payload.descriptor(), !transfer.payload.is_sent());
    // A paged payload has few spans. A flat one has a span for each piece, so only this node's pieces are checked.
    let regions = if is_gathered(transfer) {
        None
    } else if local.is_paged() {
        session.regions_to_expose(local.spans(), is_written)
    } else {
        let pieces = values.stripe(&(0..values.bytes())).pieces(&transfer.payload);
        session.regions_to_expose(pieces.ranges(), is_written)
    };
    session
        .provide_rails_to_pool(&transfer.call, regions.as_deref().unwrap_or_default(), values.bytes())
        .await;
    if regions.is_some_and(|regions| session.reaches(&regions)) { IN_PLACE } else { bounced(transfer) }
}

fn bounced(transfer: &Transfer) -> Plan {
    let workers = BOUNCES_PER_SHARD * transfer.peer.network().shards.count();
    Plan { workers, least_stripe_bytes: BOUNCE_BYTES, most_stripe_bytes: Some(BOUNCE_BYTES) }
}

fn is_gathered(transfer: &Transfer) -> bool {
    let remote = if let Remote::Regions(remote) = &transfer.remote { Some(&remote.descriptor) } else { None };
    is_worth_gathering(&transfer.payload, remote)
}
