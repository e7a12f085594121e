//! Taking keys back. Each end numbers its keys by a generation that grows when it unregisters memory.

use super::Traffic;
use crate::notice::{Notice, widen};
use crate::rail::Cargo;

#[derive(Default)]
pub(super) struct Generations {
    /// The peer's latest. Only keys of that one are used.
    theirs: u64,
    owes_answer: bool,
    /// Ours that the peer was told of, and that it has answered.
    recalled: u64,
    answered: u64,
}

impl Traffic {
    pub(crate) fn their_generation(&self) -> u64 {
        self.generations.theirs
    }

    pub(crate) fn learn(&mut self, generation: u64) {
        self.generations.theirs = self.generations.theirs.max(generation);
    }

    /// Tells the peer to stop using our keys from before this generation.
    pub(crate) fn recall(&mut self, generation: u64) {
        self.generations.recalled = self.generations.recalled.max(generation);
        self.outbox.retain(|notice| !matches!(notice, Notice::Recall(_)));
        self.outbox.extend(self.unanswered_recall());
    }

    /// Without a rail the peer can use no key, and a new rail brings it the generation.
    pub(crate) fn is_recalled(&self, generation: u64) -> bool {
        self.generations.answered >= generation || (self.rails.is_empty() && self.claims.is_empty())
    }

    pub(super) fn unanswered_recall(&self) -> Option<Notice> {
        let Generations { recalled, answered, .. } = self.generations;
        (answered < recalled).then_some(Notice::Recall(recalled as u32))
    }

    pub(super) fn hear_recall(&mut self, low: u32) {
        self.learn(widen(low, self.generations.theirs));
        self.generations.owes_answer = true;
    }

    pub(super) fn hear_recalled(&mut self, low: u32) {
        self.generations.answered = self.generations.answered.max(widen(low, self.generations.recalled));
        self.has_news = true;
    }

    /// Answers once nothing that was sent with an older key can still arrive.
    pub(super) fn answer_recall(&mut self) {
        let latest = self.generations.theirs;
        let is_older =
            |cargo: &Cargo| matches!(cargo, Cargo::Chunk { generation: Some(used), .. } if *used < latest);
        if self.generations.owes_answer
            && self.is_fenced()
            && !self.rails.iter().any(|rail| rail.cargoes().any(is_older))
        {
            self.generations.owes_answer = false;
            self.tell(Notice::Recalled(latest as u32));
        }
    }
}
