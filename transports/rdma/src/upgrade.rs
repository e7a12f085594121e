//! Trying the best pair of GIDs again for rails that settled for a worse one, since its failure may have been passing.

use std::time::{Duration, Instant};

use kvferry_rpc::Call;
use kvferry_shard::now;
use kvferry_wire::{RailEnd, Result};

use crate::connect::{Attempt, STEP_TIMEOUT, dial};
use crate::pairing::{Candidate, Record, Slot, candidates};
use crate::session::PeerSession;

const FIRST_PAUSE: Duration = Duration::from_secs(5);
/// The pause grows fourfold so many times, to about 20 minutes.
const MOST_GROWTHS: u32 = 4;

#[derive(Default)]
pub(crate) struct Upgrades {
    due: Option<Instant>,
    tries: u32,
}

impl Upgrades {
    /// Returns the time until the next try, or `None` if no rail could be better.
    pub(crate) fn pause(&mut self, session: &PeerSession) -> Option<Duration> {
        if better_pairs(session).is_empty() {
            return None;
        }
        let due = self.due.get_or_insert(now() + FIRST_PAUSE * 4u32.pow(self.tries.min(MOST_GROWTHS)));
        Some(due.saturating_duration_since(now()))
    }

    /// If a try is due, proves the better pairs beside the rails in use, and closes the rails whose pair works. Returns
    /// whether it has closed any. The `record` then keeps them from coming back as they were.
    pub(crate) async fn try_better(
        &mut self,
        session: &PeerSession,
        call: &Call,
        record: &mut Record,
    ) -> Result<bool> {
        if self.due.take_if(|due| *due <= now()).is_none() {
            return Ok(false);
        }
        self.tries += 1;
        let mut has_closed = false;
        for pair in better_pairs(session) {
            if let Attempt::Works =
                dial(session, &call.renewed(STEP_TIMEOUT), &pair, Slot::TRIAL_INDEX, true).await?
            {
                record.insert(pair.ours.port, pair.rank);
                let rails =
                    Vec::from_iter(session.group.status().rails_between(pair.ports()).map(|rail| rail.id));
                session.group.ask(move |state| rails.into_iter().for_each(|id| state.close(id))).await;
                has_closed = true;
            }
        }
        Ok(has_closed)
    }
}

/// Returns the best pair of GIDs between the ports of each primary rail that has a worse one.
fn better_pairs(session: &PeerSession) -> Vec<Candidate> {
    let ends = session.secondaries.ends.read().clone();
    let of_port =
        |ends: &[RailEnd], port| Vec::from_iter(ends.iter().filter(|end| end.port == port).cloned());
    let better = |pair: &Candidate| {
        let all = candidates(&of_port(&ends.ours, pair.ours.port), &of_port(&ends.theirs, pair.theirs.port));
        all.into_iter().next().filter(|best| best.rank < pair.rank)
    };
    session.group.status().primary_rails().filter_map(|rail| better(&rail.pair)).collect()
}
