//! Work for the time in which a thread would only poll.

use std::rc::{Rc, Weak};

use crate::reactor::Reactor;

/// A step of a few microseconds, which no outcome may depend on.
pub(crate) type Step = Weak<dyn Fn()>;

/// Until this is dropped, its thread takes the step between its polls. One that sleeps takes none, and of several
/// chores only the latest is done.
pub struct Chore(#[expect(dead_code, reason = "the reactor finds it gone")] Rc<dyn Fn()>);

impl Chore {
    pub fn new(step: impl Fn() + 'static) -> Self {
        let step: Rc<dyn Fn()> = Rc::new(step);
        if let Some(reactor) = Reactor::try_current() {
            reactor.chore.replace(Some(Rc::downgrade(&step)));
        }
        Self(step)
    }
}
