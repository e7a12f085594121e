//! Whether small calls have been seen lately.
//!
//! Bulk work yields its core only then. Where both ends share cores, yielding costs TCP up to a third of its rate.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::{is_simulated, now};

const SMALL_BYTES: u64 = 64 << 10;
/// A sighting counts until the end of the next spell.
const SPELL_MILLIS: u64 = 64;

static OWN: Sighting = Sighting(AtomicU64::new(0));
/// Never passed on, or two processes could keep reminding each other.
static HEARD_OF: Sighting = Sighting(AtomicU64::new(0));

/// Says that this process makes or serves a call that moves so many bytes.
pub fn note_call(bytes: u64) {
    if bytes < SMALL_BYTES {
        OWN.renew(now());
    }
}

pub fn note_peers_small_calls() {
    HEARD_OF.renew(now());
}

/// Whether this process has made or served any.
pub fn has_small_calls() -> bool {
    // Simulated worlds share this process, and must not hear of each other.
    !is_simulated() && OWN.is_fresh(now())
}

pub(crate) fn are_about(time: Instant) -> bool {
    OWN.is_fresh(time) || HEARD_OF.is_fresh(time)
}

/// The first spell in which it no longer counts.
struct Sighting(AtomicU64);

impl Sighting {
    fn renew(&self, time: Instant) {
        // Most calls only read, so that the cores keep sharing the cache line.
        let end = spell_of(time) + 2;
        if self.0.load(Relaxed) < end {
            self.0.store(end, Relaxed);
        }
    }

    fn is_fresh(&self, time: Instant) -> bool {
        spell_of(time) < self.0.load(Relaxed)
    }
}

fn spell_of(time: Instant) -> u64 {
    static FIRST: LazyLock<Instant> = LazyLock::new(now);
    time.saturating_duration_since(*FIRST).as_millis() as u64 / SPELL_MILLIS
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_sighting_counts_for_one_spell_at_least_and_two_at_most() {
        let (sighting, spell) = (Sighting(AtomicU64::new(0)), Duration::from_millis(SPELL_MILLIS));
        let start = now() + Duration::from_secs(60);
        assert!(!sighting.is_fresh(start));
        sighting.renew(start);
        assert!(sighting.is_fresh(start + spell) && !sighting.is_fresh(start + 2 * spell));
    }
}
