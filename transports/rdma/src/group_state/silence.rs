//! Telling a cut cable from a pause of the network.
//!
//! A lossless fabric may hold every packet for seconds, so the devices repeat one for that long. A rail that is silent
//! while others answer is given up much sooner, since its chunks can go to those.

use std::time::{Duration, Instant};

use super::GroupState;
use crate::nic::Fault;
use crate::queue_pair::SILENCE_STEP;
use crate::rail::Stage;
use crate::verbs::repeat_interval;

/// The least limit for a proof, and for a rail that is silent alone. A device may always repeat a lost packet once.
const SHORT_SILENCE: Duration = Duration::from_millis(800);
/// After these, the connection manager asks over TCP whether the peer and its ports are still there. The first answer
/// may come from a survey that is older than the silence.
const DOUBTFUL_SILENCES: [Duration; 2] = [Duration::from_millis(400), Duration::from_millis(1600)];
/// A rail has failed if it has no completion for this long after its device should have given up.
const STALL_MARGIN: Duration = Duration::from_secs(1);

impl GroupState {
    pub(super) fn on_silence(&mut self, index: usize, now: Instant) {
        let rail = &mut self.rails[index];
        let silence = &mut rail.silence;
        silence.total += SILENCE_STEP;
        if std::mem::replace(&mut silence.completions_seen, self.completions) < self.completions {
            silence.alone += SILENCE_STEP;
        }
        let short = SHORT_SILENCE.max(repeat_interval(rail.qp.timeout) + SILENCE_STEP);
        let cause = match rail.stage {
            Stage::Proving if silence.total < short => return,
            // The device's own words come seconds later, and are what an operator searches for.
            Stage::Proving => "the peer does not answer, which ends in transport retry counter exceeded",
            _ if silence.alone >= short => "the peer does not answer on it, but does on other rails",
            _ if silence.total >= rail.qp.timeout + STALL_MARGIN => "it has stalled",
            _ => {
                if DOUBTFUL_SILENCES.contains(&silence.total) {
                    (self.history.silences, self.has_changed) = (self.history.silences + 1, true);
                }
                return self.request_heartbeats();
            }
        };
        self.fail(index, Fault { cause, memory: None, codes: None }, now);
    }
}
