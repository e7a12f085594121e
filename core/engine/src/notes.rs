//! Short messages from peers, kept until the program takes them.

use std::collections::VecDeque;

use kvferry_wire::{Error, ErrorKind, Notify, Result, limits};

/// A sender repeats a note at once when its connection breaks, so few others come in between.
const REMEMBERED_IDS: usize = 1024;

#[derive(Default)]
pub(crate) struct Notes {
    waiting: Vec<Notify>,
    bytes: u64,
    latest: VecDeque<u64>,
}

impl Notes {
    pub(crate) fn accept(&mut self, note: Notify) -> Result<()> {
        if self.latest.contains(&note.id) {
            return Ok(());
        }
        let bytes = self.bytes + note.bytes();
        if self.waiting.len() as u64 == limits::WAITING_NOTES || bytes > limits::WAITING_NOTE_BYTES {
            let count = self.waiting.len();
            let message = format!("it has no room for a notification until it takes the {count} that wait");
            return Err(Error::new(ErrorKind::NoSpace, message));
        }
        if self.latest.len() == REMEMBERED_IDS {
            self.latest.pop_front();
        }
        self.latest.push_back(note.id);
        self.waiting.push(note);
        self.bytes = bytes;
        Ok(())
    }

    pub(crate) fn take(&mut self) -> Vec<Notify> {
        self.bytes = 0;
        std::mem::take(&mut self.waiting)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn note(id: u64) -> Notify {
        Notify { id, name: "name".into(), text: String::new() }
    }

    #[test]
    fn a_repeated_note_arrives_once() {
        let mut notes = Notes::default();
        notes.accept(note(1)).unwrap();
        assert_eq!(notes.take(), [note(1)]);
        notes.accept(note(1)).unwrap();
        assert_eq!(notes.take(), []);
    }

    #[test]
    fn a_full_queue_refuses_until_it_is_taken() {
        let mut notes = Notes::default();
        (0..limits::WAITING_NOTES).for_each(|id| notes.accept(note(id)).unwrap());
        assert_eq!(notes.accept(note(u64::MAX)).unwrap_err().kind(), ErrorKind::NoSpace);
        notes.take();
        notes.accept(note(u64::MAX)).unwrap();
    }
}
