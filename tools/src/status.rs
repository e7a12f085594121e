//! `kvferry status`.

use std::io::{self, Write};
use std::time::Duration;

use kvferry_master::overview::{Hits, NodeOverview, Overview, PromptOverview};
use kvferry_memory::ByteSize;
use kvferry_rpc::{MasterAddress, printable};

use crate::connect::{Target, print};

const TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) fn run(target: &Target) -> anyhow::Result<()> {
    let report = target.connect("")?.report().timeout(TIMEOUT).wait()?;
    let overview = report.parse()?;
    print(|out| {
        Ok(if target.json { writeln!(out, "{report}") } else { describe(out, &target.master, &overview) }?)
    })
}

fn describe(out: &mut dyn Write, master: &MasterAddress, overview: &Overview) -> io::Result<()> {
    let Overview { version, uptime_seconds, keys, totals, nodes, prompts, faults, .. } = overview;
    let (used, capacity) = (overview.sum(|node| node.used_bytes), overview.sum(|node| node.capacity_bytes));
    writeln!(out, "master  {master}, version {}, leading for {}", printable(version), span(*uptime_seconds))?;
    writeln!(out, "served  {}", served(prompts))?;
    writeln!(out, "memory  {} of {}, in {keys} keys", ByteSize(used), ByteSize(capacity))?;
    writeln!(out, "hits    checks {}, gets {}", hits(&totals.checks), hits(&totals.gets))?;
    let [stored, duplicates, refused, evicted, lost] =
        [totals.stored, totals.duplicates, totals.refused, totals.evicted, totals.lost]
            .map(|amount| amount.keys);
    writeln!(
        out,
        "values  {stored} stored, {duplicates} duplicates, {refused} refused, {evicted} evicted, {lost} lost\n"
    )?;
    if nodes.is_empty() {
        writeln!(out, "No node lends memory yet; start `kvferry node`.")?;
    } else {
        let heading = ["node", "state", "version", "used", "lent", "on disk", "read", "written"];
        write!(out, "{}", kvferry_config::table(heading, nodes.iter().map(row)))?;
    }
    if !prompts.is_empty() {
        let heading = [
            "tenant",
            "model",
            "prompts",
            "served",
            "in engine",
            "never stored",
            "evicted",
            "lost",
            "too slow",
            "other",
        ];
        write!(out, "\n{}", kvferry_config::table(heading, prompts.iter().map(prompt_row)))?;
    }
    if !faults.is_empty() {
        writeln!(out, "\nrecent faults")?;
    }
    faults.iter().try_for_each(|fault| {
        let times = if fault.count > 1 { format!(" ({} times)", fault.count) } else { String::new() };
        writeln!(out, "  {} ago: {}{times}", span(fault.age_seconds), printable(&fault.text))
    })
}

fn row(node: &NodeOverview) -> [String; 8] {
    let [address, state, version] = [&node.address, &node.state, &node.version].map(|text| printable(text));
    let [used, lent, on_disk] =
        [node.used_bytes, node.capacity_bytes, node.disk_bytes].map(|bytes| ByteSize(bytes).to_string());
    let [read, written] = [node.sent_bytes_per_second, node.received_bytes_per_second]
        .map(|bytes| format!("{:.1} MB/s", bytes as f64 / 1e6));
    [address, state, version, used, lent, on_disk, read, written]
}

/// The headline. Tokens and blocks cannot be added up, so it is in tokens if any engine reports those.
fn served(prompts: &[PromptOverview]) -> String {
    let has_tokens = prompts.iter().any(|row| row.model.is_some());
    let counts = || prompts.iter().filter(|row| row.model.is_some() == has_tokens).map(|row| row.counts);
    let (total, served) = (counts().map(|it| it.total()).sum(), counts().map(|it| it.served).sum::<u64>());
    if total == 0 {
        return "no prompts yet".into();
    }
    let (unit, doubled) = (
        if has_tokens { "tokens" } else { "blocks" },
        served + counts().map(|it| it.evicted_recently).sum::<u64>(),
    );
    let [served, doubled] = [served, doubled].map(|count| percent(count, total));
    format!("{served} of {total} prompt {unit}; twice the memory would serve about {doubled}")
}

fn prompt_row(PromptOverview { tenant, model, counts }: &PromptOverview) -> [String; 10] {
    let (total, unit) = (counts.total(), if model.is_some() { "tokens" } else { "blocks" });
    let share = |count| percent(count, total);
    [
        printable(tenant),
        model.as_deref().map_or("unknown".into(), printable),
        format!("{total} {unit}"),
        share(counts.served),
        share(counts.in_engine),
        share(counts.never_stored),
        share(counts.evicted_recently + counts.evicted_earlier),
        share(counts.lost),
        share(counts.too_slow),
        share(counts.removed + counts.after_gap),
    ]
}

fn percent(count: u64, total: u64) -> String {
    format!("{:.1}%", 100.0 * (count as f64 / total.max(1) as f64))
}

fn hits(hits: &Hits) -> String {
    match hits.lookups() {
        0 => "none yet".into(),
        all => format!("{} of {all}", percent(hits.hits.keys, all)),
    }
}

fn span(seconds: u64) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(seconds))
}
