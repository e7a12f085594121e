//! Caps on what peers may hold of a process. When one is reached, the slowest peer makes way for the newcomer.
//!
//! Refusing the newcomer would let whoever came first starve everyone else. A peer that is turned out dials again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use event_listener::Event;
use kvferry_shard::{Gate, descriptor_limit, now, timeout, warn_throttled};
use kvferry_wire::limits;
use parking_lot::Mutex;

const RETRY_PAUSE: Duration = Duration::from_millis(10);
const MOST_HANDSHAKES: u64 = 4096;
const MOST_CONNECTIONS: u64 = 1 << 17;

/// What all servers of a process share.
pub struct Rooms {
    pub(crate) handshakes: Arc<Room>,
    pub(crate) connections: Arc<Room>,
    pub(crate) headers: Arc<Room>,
}

impl Default for Rooms {
    fn default() -> Self {
        let room = |complaint, least_stay_ms, capacity| {
            let least_stay = Duration::from_millis(least_stay_ms);
            Arc::new(Room {
                complaint,
                capacity,
                least_stay,
                occupants: Mutex::default(),
                vacated: Event::new(),
            })
        };
        Self {
            handshakes: room("too many peers are slow to say hello", 100, || {
                (descriptor_limit() / 8).clamp(1, MOST_HANDSHAKES)
            }),
            // The rest is left to the host program, and to this process's own calls.
            connections: room("too many connections are open for this `ulimit -n`", 100, || {
                (descriptor_limit() / 2).clamp(1, MOST_CONNECTIONS)
            }),
            headers: room("too many large requests are arriving slowly", 1000, || {
                limits::ARRIVING_HEADER_BYTES
            }),
        }
    }
}

/// In the order in which connections are turned out.
#[derive(Clone, Copy)]
pub(crate) enum Activity {
    /// For a request, or for the rest of one's header.
    Waiting,
    Serving,
    /// The peer may be copying memory that is held for it, so only the peer may end this.
    Holding,
}

const TURNED_OUT: u8 = u8::MAX;

/// One connection.
#[derive(Default)]
pub(crate) struct Guest {
    /// Aborting it ends the connection.
    pub(crate) gate: Arc<Gate>,
    activity: AtomicU8,
}

impl Guest {
    /// False if it has been turned out, and must start nothing more.
    pub(crate) fn begin(&self, activity: Activity) -> bool {
        self.activity
            .fetch_update(SeqCst, SeqCst, |old| (old != TURNED_OUT).then_some(activity as u8))
            .is_ok()
    }

    fn turn_out_if(&self, activity: Activity) -> bool {
        let is_out = self.activity.compare_exchange(activity as u8, TURNED_OUT, SeqCst, SeqCst).is_ok();
        if is_out {
            self.gate.abort();
        }
        is_out
    }
}

pub(crate) struct Room {
    complaint: &'static str,
    capacity: fn() -> u64,
    /// Time for a healthy peer to do what it came for.
    least_stay: Duration,
    occupants: Mutex<Occupants>,
    vacated: Event,
}

#[derive(Default)]
struct Occupants {
    /// In order of arrival.
    seated: BTreeMap<u64, Occupant>,
    arrivals: u64,
    taken: u64,
    /// Of that, what is held by those who have been turned out and have yet to let go.
    leaving: u64,
}

struct Occupant {
    guest: Arc<Guest>,
    since: Instant,
    weight: u64,
    is_leaving: bool,
}

/// A guest's share of a room, until it is dropped.
pub(crate) struct Seat {
    room: Arc<Room>,
    number: u64,
}

impl Room {
    pub(crate) async fn enter(self: &Arc<Self>, guest: &Arc<Guest>, weight: u64) -> Seat {
        let number = {
            let mut occupants = self.occupants.lock();
            occupants.arrivals += 1;
            occupants.arrivals
        };
        let seat = Seat { room: self.clone(), number };
        seat.grow(guest, weight).await;
        seat
    }

    fn try_seat(&self, number: u64, guest: &Arc<Guest>, weight: u64) -> bool {
        let (capacity, mut occupants) = ((self.capacity)(), self.occupants.lock());
        let more = weight.saturating_sub(occupants.seated.get(&number).map_or(0, |own| own.weight));
        while occupants.taken - occupants.leaving + more > capacity {
            let Some(victim) = self.turn_out_one(&occupants, number) else { return false };
            let victim = occupants.seated.get_mut(&victim).expect("it is seated");
            victim.is_leaving = true;
            occupants.leaving += victim.weight;
            warn_throttled!("{}, so the oldest is dropped", self.complaint);
        }
        if occupants.taken + more > capacity
            || occupants.seated.get(&number).is_some_and(|own| own.is_leaving)
        {
            return false;
        }
        occupants.taken += more;
        let arrive = || Occupant { guest: guest.clone(), since: now(), weight: 0, is_leaving: false };
        occupants.seated.entry(number).or_insert_with(arrive).weight += more;
        true
    }

    fn turn_out_one(&self, occupants: &Occupants, spared: u64) -> Option<u64> {
        let time = now();
        let overdue = |(number, occupant): &(&u64, &Occupant)| {
            **number != spared && time - occupant.since >= self.least_stay
        };
        [Activity::Waiting, Activity::Serving].into_iter().find_map(|activity| {
            let mut overdue = occupants.seated.iter().filter(overdue);
            overdue.find(|(_, occupant)| occupant.guest.turn_out_if(activity)).map(|(number, _)| *number)
        })
    }
}

impl Occupants {
    fn leave(&mut self, number: u64) {
        if let Some(Occupant { weight, is_leaving, .. }) = self.seated.remove(&number) {
            self.taken -= weight;
            self.leaving -= if is_leaving { weight } else { 0 };
        }
    }
}

impl Seat {
    pub(crate) async fn grow(&self, guest: &Arc<Guest>, weight: u64) {
        while !self.room.try_seat(self.number, guest, weight) {
            timeout(RETRY_PAUSE, self.room.vacated.listen()).await;
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.room.occupants.lock().leave(self.number);
        self.room.vacated.notify(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_waiting_make_way_first_and_a_holder_never() {
        let (occupants, vacated) = Default::default();
        let room = Room { complaint: "", capacity: || 3, least_stay: Duration::ZERO, occupants, vacated };
        let guests = [Activity::Holding, Activity::Serving, Activity::Waiting].map(|activity| {
            let guest = Arc::<Guest>::default();
            assert!(guest.begin(activity) && room.try_seat(activity as u64, &guest, 1));
            guest
        });
        let (holder, are_out) = (&guests[0], || guests.each_ref().map(|guest| guest.gate.enter().is_none()));
        for (newcomer, victim, expected) in
            [(10, Activity::Waiting, [false, false, true]), (11, Activity::Serving, [false, true, true])]
        {
            assert!(!room.try_seat(newcomer, holder, 1) && !room.try_seat(newcomer, holder, 1));
            assert_eq!(are_out(), expected);
            room.occupants.lock().leave(victim as u64);
            assert!(room.try_seat(newcomer, holder, 1));
        }
        assert!(!guests[2].begin(Activity::Holding));
        assert!(!room.try_seat(12, holder, 1) && !are_out()[0]);
    }
}
