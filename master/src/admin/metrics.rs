//! The overview as metrics. They are made at each scrape, so the directory only ever adds plain numbers.

use std::collections::BTreeMap;

use kvferry_metrics::{Meters, Metric};
use kvferry_rpc::printable;

use crate::overview::{NodeOverview, Overview};

const LEADS: Metric = Metric("kvferry_master_leads", "1 for the leader, and 0 for a standby.", &[]);
const KEYS: Metric = Metric("kvferry_master_keys", "Keys in the store.", &[]);
const NODES: Metric = Metric("kvferry_master_nodes", "Nodes, by state.", &["state"]);
const CAPACITY: Metric = Metric("kvferry_master_node_capacity_bytes", "What each node lends.", &["node"]);
const USED: Metric = Metric("kvferry_master_node_used_bytes", "What its values take of that.", &["node"]);
const ON_DISK: Metric = Metric("kvferry_master_node_disk_bytes", "What it has on disk alone.", &["node"]);
const TENANT_USED: Metric =
    Metric("kvferry_master_tenant_used_bytes", "The memory that each tenant uses.", &["tenant"]);
const TENANT_SHARE: Metric =
    Metric("kvferry_master_tenant_share_bytes", "Its quota or its fair share.", &["tenant"]);
const LOOKUPS: Metric = Metric(
    "kvferry_master_lookup_keys_total",
    "Keys looked up, to check or to get them.",
    &["purpose", "result"],
);
const PROMPT_TOKENS: Metric = Metric(
    "kvferry_master_prompt_tokens_total",
    "Tokens of the prompts that engines have reported, by where they came from or why they were computed.",
    &["tenant", "model", "result"],
);
const PROMPT_BLOCKS: Metric = Metric(
    "kvferry_master_prompt_blocks_total",
    "The same for the blocks that other clients have checked.",
    &["tenant", "result"],
);
const HIT_BYTES: Metric =
    Metric("kvferry_master_hit_bytes_total", "Bytes of the values that were found.", &["purpose"]);
const EVENT_KEYS: Metric =
    Metric("kvferry_master_values_total", "Values, by what became of them.", &["event"]);
const EVENT_BYTES: Metric = Metric("kvferry_master_value_bytes_total", "Bytes of those values.", &["event"]);
const EXPULSIONS: Metric =
    Metric("kvferry_master_expulsions_total", "Nodes given up with their values.", &[]);

/// `None` for a standby, which must not count the leader's a second time.
pub(super) fn of(overview: Option<&Overview>) -> String {
    let meters = Meters::default();
    meters.set_gauge(LEADS, &[], overview.is_some().into());
    if let Some(overview) = overview {
        add_state(&meters, overview);
        add_totals(&meters, overview);
    }
    meters.text()
}

fn add_state(meters: &Meters, overview: &Overview) {
    meters.set_gauge(KEYS, &[], overview.keys);
    for state in ["joining", "serving", "silent", "leaving"] {
        meters.set_gauge(NODES, &[state], overview.sum(|node| (node.state == state).into()));
    }
    set_for_each_node(meters, CAPACITY, overview, |node| (printable(&node.address), node.capacity_bytes));
    set_for_each_node(meters, USED, overview, |node| (printable(&node.address), node.used_bytes));
    set_for_each_node(meters, ON_DISK, overview, |node| (printable(&node.address), node.disk_bytes));
    for tenant in &overview.tenants {
        let name = printable(&tenant.name);
        meters.set_gauge(TENANT_USED, &[&name], tenant.used_bytes);
        meters.set_gauge(TENANT_SHARE, &[&name], tenant.share_bytes);
    }
}

/// `sample` gives a node's label and value. Nodes with the same label are added up, since a node that has restarted
/// shares its address with its old self until that is expelled.
pub(super) fn set_for_each_node(
    meters: &Meters,
    gauge: Metric,
    overview: &Overview,
    sample: fn(&NodeOverview) -> (String, u64),
) {
    let mut sums = BTreeMap::<_, u64>::new();
    for (label, value) in overview.nodes.iter().map(sample) {
        sums.entry(label).and_modify(|sum| *sum = sum.saturating_add(value)).or_insert(value);
    }
    sums.iter().for_each(|(label, sum)| meters.set_gauge(gauge, &[label], *sum));
}

fn add_totals(meters: &Meters, Overview { totals, prompts, .. }: &Overview) {
    for row in prompts {
        let (tenant, model) = (printable(&row.tenant), row.model.as_deref().map(printable));
        for (result, count) in row.counts.named() {
            match &model {
                Some(model) => meters.counter(PROMPT_TOKENS, &[&tenant, model, result]).inc_by(count),
                None => meters.counter(PROMPT_BLOCKS, &[&tenant, result]).inc_by(count),
            }
        }
    }
    for (purpose, lookups) in [("check", totals.checks), ("get", totals.gets)] {
        meters.counter(LOOKUPS, &[purpose, "hit"]).inc_by(lookups.hits.keys);
        meters.counter(LOOKUPS, &[purpose, "miss"]).inc_by(lookups.misses);
        meters.counter(HIT_BYTES, &[purpose]).inc_by(lookups.hits.bytes);
    }
    let events = [
        ("stored", totals.stored),
        ("duplicate", totals.duplicates),
        ("refused", totals.refused),
        ("evicted", totals.evicted),
        ("spilled", totals.spilled),
        ("promoted", totals.promoted),
        ("removed", totals.removed),
        ("lost", totals.lost),
        ("copied", totals.copied),
    ];
    for (event, amount) in events {
        meters.counter(EVENT_KEYS, &[event]).inc_by(amount.keys);
        meters.counter(EVENT_BYTES, &[event]).inc_by(amount.bytes);
    }
    meters.counter(EXPULSIONS, &[]).inc_by(totals.expulsions);
}
