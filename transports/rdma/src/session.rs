//! An engine's reads and writes of the memory that one peer process has registered.

use std::cell::Cell;
use std::ops;
use std::sync::{Arc, OnceLock};

use futures_util::{StreamExt, stream};
use kvferry_dataplane::{Payload, Pieces, RemoteRegions};
use kvferry_rpc::{Call, Peer, RequestOptions};
use kvferry_shard::now;
use kvferry_wire::{
    Body, Descriptor, Disconnect, Done, Error, ErrorKind, Grants, Incarnation, Reply, Resolve, Result,
};

use crate::bounce::BOUNCE_BYTES;
use crate::endpoint::Endpoint;
use crate::nic::Side;
use crate::plan::Plan;
use crate::progress::{AccessGrant, Outcome, Stop};
use crate::rail_group::RailGroup;
use crate::ranges::Finder;
use crate::regions::{MemoryRegion, Use};
use crate::secondary::Secondaries;

/// A call goes on over TCP once the peer has invalidated its keys this many times.
const MOST_INVALIDATIONS: usize = 8;
/// One bounce buffer is copied while the others are on the wire.
const BOUNCES_AT_ONCE: usize = 3;

/// One process at an address, and the rails to it. A peer that restarts gets a new session.
#[derive(Clone)]
pub struct PeerSession {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) peer: Arc<Peer>,
    /// The incarnation that the peer's connections announce.
    pub(crate) process: Incarnation,
    pub(crate) group: Arc<RailGroup>,
    pub(crate) secondaries: Arc<Secondaries>,
}

impl PeerSession {
    /// Describes the two ends of each primary rail.
    pub fn rail_labels(&self) -> Vec<String> {
        self.group.status().primary_rails().map(|rail| rail.label.clone()).collect()
    }

    /// Returns the sum of the primary rails' line rates.
    pub fn megabits(&self) -> u32 {
        self.group.status().primary_rails().map(|rail| rail.pair.megabits()).fold(0, u32::saturating_add)
    }

    /// Sends a request over TCP. It fails if another process has the address now.
    pub(crate) async fn ask<R: Reply>(&self, call: &Call, request: impl Body) -> Result<R> {
        let process = OnceLock::from(self.process);
        let options = RequestOptions { incarnation: Some(&process), ..RequestOptions::default() };
        self.peer.ask(call, options, request).await
    }

    /// Has the peer close the rails that are closed here. If the process has ended, its rails ended with it.
    pub(crate) async fn disconnect(&self, call: &Call) -> Result<()> {
        let rails = self.group.status().disconnecting.clone();
        let reached = OnceLock::new();
        let options = RequestOptions { incarnation: Some(&reached), ..RequestOptions::default() };
        let request = Disconnect { from: self.endpoint.id, rails: rails.clone() };
        let answer = self.peer.ask::<Done>(call, options, request).await;
        if reached.get().is_none_or(|reached| *reached == self.process) {
            answer?;
        }
        self.group.ask(move |state| state.closed_by_peer(&rails)).await;
        Ok(())
    }

    /// Moves a stripe of the payload to or from the peer's registered memory. Returns how many bytes from its
    /// start are done, and why the rest are not.
    pub(crate) async fn transfer(
        &self,
        call: &Call,
        payload: &Payload,
        target: &RemoteRegions,
        stripe: ops::Range<u64>,
    ) -> Result<(u64, Option<Stop>)> {
        // The addresses are those of the process that the call reached first. If the peer has restarted since,
        // TCP reports that.
        if target.incarnation.get().is_some_and(|process| *process != self.process) {
            return Ok((0, None));
        }
        let (mut done, mut stop) = (0, None);
        for _ in 0..MOST_INVALIDATIONS {
            let generation = self.group.status().their_generation;
            let attempt = Attempt { session: self, call, payload, remote: &target.descriptor, generation };
            let outcome = call.bound(attempt.transfer(stripe.start + done..stripe.end)).await;
            let outcome = outcome.map_err(|ended| self.explain(&ended))??;
            if outcome.reached && *target.incarnation.get_or_init(|| self.process) != self.process {
                return Ok((0, None));
            }
            (done, stop) = (done + outcome.bytes, outcome.stop);
            if outcome.stop == Some(Stop::Refused) {
                self.group.rkeys.clear();
            }
            let left = || target.descriptor.slice(stripe.start + done..stripe.end).0;
            if outcome.stop != Some(Stop::Invalidated)
                || !self.resolve(call, &left(), payload.is_sent()).await?
            {
                break;
            }
        }
        Ok((done, stop))
    }

    fn explain(&self, ended: &Error) -> Error {
        let remedy = "; check that it is running and reachable, or raise the timeout";
        let remedy = if ended.kind() == ErrorKind::Timeout { remedy } else { "" };
        Error::new(ended.kind(), format!("{}: {ended} during an RDMA transfer{remedy}", self.peer))
    }

    /// Fetches the keys to the remote memory unless they are cached, and returns whether it has them all. If it
    /// has not, TCP will report what is wrong.
    pub(crate) async fn resolve(&self, call: &Call, remote: &Descriptor, write: bool) -> Result<bool> {
        let is_cached = || {
            let generation = self.group.status().their_generation;
            let finder = Finder::new(|address| self.group.rkeys.find(address, generation, write));
            finder.cover(remote.spans()).is_some()
        };
        if is_cached() {
            return Ok(true);
        }
        let grants: Grants = match self.ask(call, Resolve { ranges: remote.spans().collect() }).await {
            Ok(grants) => grants,
            Err(error) => return if call.check().is_ok() { Ok(false) } else { Err(error) },
        };
        self.group.ask(move |state| state.learn(grants.generation)).await;
        self.group.rkeys.insert(grants);
        Ok(is_cached())
    }
}

/// One try at a stripe, with the peer's keys of one generation.
struct Attempt<'a> {
    session: &'a PeerSession,
    call: &'a Call,
    payload: &'a Payload,
    remote: &'a Descriptor,
    generation: u64,
}

impl Attempt<'_> {
    /// Transfers in place if all of the local memory is registered and within reach, and otherwise through bounce buffers.
    async fn transfer(&self, bytes: ops::Range<u64>) -> Result<Outcome> {
        let purpose = Use { is_written: !self.payload.is_sent(), by_peer: false };
        let find_region = |address| self.session.endpoint.regions.find(address, purpose);
        let outcome = self.run(&self.payload.pieces(bytes.clone()), bytes.clone(), find_region).await;
        if !matches!(outcome.stop, Some(Stop::Unregistered | Stop::OutOfReach(Side::Local))) {
            return Ok(outcome);
        }
        let (bytes, all) =
            (bytes.start + outcome.bytes..bytes.end, Cell::new(Outcome { stop: None, ..outcome }));
        // After a stop, the portions under way are left to end, because dropping them would close the rails.
        let starts = bytes.clone().step_by(BOUNCE_BYTES as usize).take_while(|_| all.get().stop.is_none());
        let portions = starts.map(|start| self.bounce(start..bytes.end.min(start + BOUNCE_BYTES)));
        let mut portions = stream::iter(portions).buffered(BOUNCES_AT_ONCE);
        while let Some(outcome) = portions.next().await.transpose()? {
            let Outcome { bytes, reached, stop } = all.get();
            let bytes = if stop.is_none() { bytes + outcome.bytes } else { bytes };
            all.set(Outcome { bytes, reached: reached | outcome.reached, stop: stop.or(outcome.stop) });
        }
        Ok(all.get())
    }

    async fn bounce(&self, bytes: ops::Range<u64>) -> Result<Outcome> {
        let Some(bounce) = self.session.endpoint.bounces.take(Some(&self.session.group)).await else {
            return Ok(Outcome::stopped(Stop::NoRail));
        };
        if self.payload.is_sent() {
            bounce.fill(&self.payload.pieces(bytes.clone()).sources).await?;
        }
        let staged = bounce.pieces(bytes.end - bytes.start, !self.payload.is_sent());
        let outcome = self.run(&staged, bytes.clone(), |_| Some(bounce.region().clone())).await;
        if staged.is_written() {
            bounce.empty(0, &self.payload.pieces(bytes.start..bytes.start + outcome.bytes).sinks).await?;
        }
        Ok(outcome)
    }

    async fn run(
        &self,
        local: &Pieces<'_>,
        bytes: ops::Range<u64>,
        find_region: impl FnMut(u64) -> Option<Arc<MemoryRegion>>,
    ) -> Outcome {
        let PeerSession { endpoint, group, .. } = self.session;
        let find_mr = |address| group.rkeys.find(address, self.generation, self.payload.is_sent());
        let grant = AccessGrant::Keys(self.generation);
        let length = bytes.end - bytes.start;
        let provide_rails = async |plan: &Plan| {
            let here = |gpu| group.our_exclusions.ports(gpu, now());
            let demands = plan.demands(here, |gpu| group.their_exclusions.ports(gpu, now()));
            self.session.provide_rails(self.call, &demands, length).await;
        };
        let remote = (self.remote.ranges(bytes), find_mr);
        group.transfer(&endpoint.ports, grant, (local, find_region), remote, provide_rails).await
    }
}
