//! How much of the prompts the cache has served, by tenant and model.
//!
//! An engine that reports its prompts is counted in tokens. For any other client each check counts as one prompt's blocks, of
//! which only the leading hits are served, since a block is of no use without those before it.

use std::collections::BTreeMap;

use kvferry_wire::{Done, Prompt, Status, tenant_of};

use super::Directory;
use super::jobs::{SlicedJob, at_once};
use super::misses::Fates;
use crate::overview::{PromptCounts, PromptOverview};

/// Further tenants and models are counted together, under the name `OTHERS`.
const MOST_ROWS: usize = 1024;
const OTHERS: &str = "(others)";

#[derive(Default)]
struct Row {
    counts: PromptCounts,
    /// Estimates that were greater than their prompts' misses. They are taken from later misses, so no count ever falls.
    carried: Fates,
}

#[derive(Default)]
struct TenantRows {
    blocks: Option<Row>,
    /// By model.
    tokens: BTreeMap<String, Row>,
}

#[derive(Default)]
pub(super) struct Prompts {
    by_tenant: BTreeMap<Box<[u8]>, TenantRows>,
    rows: usize,
}

/// Counts a prompt that an engine has reported.
pub(super) fn reporting(prompt: Prompt) -> impl SlicedJob {
    let (mut done, mut stored, mut fates) = (0, 0, Fates::default());
    move |directory: &mut Directory| {
        let is_done =
            directory.visit(&prompt.keys, &mut done, |directory, _, key| match directory.readable(key) {
                Some(_) => stored += 1,
                None => directory.note_miss(key, &mut fates),
            });
        if is_done {
            let row = directory.prompts.row(tenant_of(&prompt.prefix), Some(&prompt.model));
            row.counts.in_engine += u64::from(prompt.in_engine);
            row.counts.served += u64::from(prompt.served);
            row.counts.too_slow += u64::from(prompt.too_slow);
            row.add_misses(prompt.missed.into(), prompt.block_tokens.into(), stored, fates);
        }
        is_done.then(|| at_once(Done { count: 0 }))
    }
}

impl Row {
    /// `stored` and `fates` count keys, each of which stands for `per_key` of what was missed.
    fn add_misses(&mut self, mut missed: u64, per_key: u64, stored: u64, fates: Fates) {
        let (counts, carried) = (&mut self.counts, &mut self.carried);
        let causes = [
            (&mut counts.after_gap, &mut 0, stored),
            (&mut counts.evicted_recently, &mut carried.evicted_recently, fates.evicted_recently),
            (&mut counts.evicted_earlier, &mut carried.evicted_earlier, fates.evicted_earlier),
            (&mut counts.lost, &mut carried.lost, fates.lost),
            (&mut counts.removed, &mut carried.removed, fates.removed),
        ];
        for (count, carried, keys) in causes {
            let due = carried.saturating_add(keys.saturating_mul(per_key));
            let taken = due.min(missed);
            (*count, *carried, missed) = (*count + taken, due - taken, missed - taken);
        }
        counts.never_stored += missed;
    }
}

impl Prompts {
    /// Counts a check as a prompt. `key` is any of its keys.
    pub(super) fn note_check(&mut self, key: &[u8], statuses: &[Status], fates: Fates) {
        let served = statuses.iter().take_while(|status| **status == Status::Ok).count();
        let stored = statuses[served..].iter().filter(|status| **status == Status::Ok).count();
        let row = self.row(tenant_of(key), None);
        row.counts.served += served as u64;
        row.add_misses((statuses.len() - served) as u64, 1, stored as u64, fates);
    }

    /// With no model, the row that counts blocks.
    fn row<'a>(&mut self, mut tenant: &'a [u8], mut model: Option<&'a str>) -> &mut Row {
        let is_known =
            |rows: &TenantRows| model.map_or(rows.blocks.is_some(), |it| rows.tokens.contains_key(it));
        if !self.by_tenant.get(tenant).is_some_and(is_known) {
            if self.rows == MOST_ROWS {
                (tenant, model) = (OTHERS.as_bytes(), model.map(|_| OTHERS));
            }
            self.rows = MOST_ROWS.min(self.rows + 1);
            let rows = self.by_tenant.entry(tenant.into()).or_default();
            model.into_iter().for_each(|model| _ = rows.tokens.entry(model.into()).or_default());
        }
        let rows = self.by_tenant.get_mut(tenant).expect("it was just made");
        match model {
            Some(model) => rows.tokens.get_mut(model).expect("it was just made"),
            None => rows.blocks.get_or_insert_default(),
        }
    }

    pub(super) fn describe(&self) -> Vec<PromptOverview> {
        let mut all = Vec::new();
        for (tenant, rows) in &self.by_tenant {
            let with_model = rows.tokens.iter().map(|(model, row)| (Some(model.clone()), row));
            for (model, row) in with_model.chain(rows.blocks.iter().map(|row| (None, row))) {
                all.push(PromptOverview {
                    tenant: String::from_utf8_lossy(tenant).into(),
                    model,
                    counts: row.counts,
                });
            }
        }
        all
    }
}
