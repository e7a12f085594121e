//! What must hold between the fields of a message, and between a message and its payload.

use crate::limits::{self, end_of, same_length, within};
use crate::*;

pub(crate) fn check(message: &Message, payload_bytes: u64) -> Result<()> {
    let expected = match message {
        // Whoever asked knows how long the payload of a reply should be.
        Message::Done(_) | Message::Served(_) => payload_bytes,
        Message::Transfer(transfer) => transfer_payload(transfer)?,
        Message::Access(access) => access_payload(access)?,
        Message::Sample(sample) => sample_payload(sample)?,
        other => check_lists(other).map(|()| 0)?,
    };
    if payload_bytes != expected {
        return Err(Error::invalid(format!("the payload has {payload_bytes} bytes instead of {expected}")));
    }
    Ok(())
}

/// The total length of a batch's ranges, if they are within the limits.
pub fn total_length(ranges: impl ExactSizeIterator<Item = Range>) -> Result<u64> {
    within(ranges.len() as u64, limits::BATCH_PIECES, "pieces in a batch")?;
    let mut total = 0u64;
    for range in ranges {
        end_of(range.address, range.length)?;
        total = total.saturating_add(range.length);
    }
    within(total, limits::BATCH_BYTES, "bytes in a batch")?;
    Ok(total)
}

/// Refuses a value that is empty or above the limit.
pub fn check_value_size(size: u64) -> Result<()> {
    if size == 0 {
        return Err(Error::invalid("the value is empty"));
    }
    within(size, limits::VALUE_BYTES, "bytes in a value")
}

fn transfer_payload(transfer: &Transfer) -> Result<u64> {
    let bytes = stripe_bytes(&transfer.remote, transfer.start, transfer.end)?;
    Ok(if transfer.write { bytes } else { 0 })
}

fn stripe_bytes(remote: &Descriptor, start: u64, end: u64) -> Result<u64> {
    if start > end || end > remote.total_bytes() {
        return Err(Error::invalid("the stripe lies outside its batch"));
    }
    if end > remote.round_end(start) {
        return Err(Error::invalid(format!("the stripe has more than {} pieces", limits::BATCH_PIECES)));
    }
    Ok(end - start)
}

fn access_payload(access: &Access) -> Result<u64> {
    check_values(&access.keys, &access.values)?;
    let total = total_length(access.parts.iter().map(|p| Range { address: p.offset, length: p.length }))?;
    let inside = |part: &Part| {
        access.values.get(part.value as usize).is_some_and(|value| part.offset + part.length <= value.size)
    };
    if !access.parts.iter().all(inside) {
        return Err(Error::invalid("a part lies outside its value"));
    }
    match &access.offer {
        Some(offer) => check_offer(offer, total).map(|()| 0),
        None => Ok(if access.write && !access.mapped { total } else { 0 }),
    }
}

fn sample_payload(sample: &Sample) -> Result<u64> {
    within(sample.bytes, limits::SAMPLE_BYTES, "bytes in a sample")?;
    within(u64::from(sample.lane) + 1, limits::SAMPLE_LANES, "lanes of samples")?;
    match &sample.offer {
        Some(offer) => check_offer(offer, sample.bytes).map(|()| 0),
        None => Ok(sample.bytes),
    }
}

fn check_offer(offer: &RemoteDescriptor, total: u64) -> Result<()> {
    if total_length(offer.ranges.iter().copied())? != total {
        return Err(Error::invalid("the offered memory is not as long as the parts"));
    }
    within(offer.rails.len() as u64, limits::RDMA_RAILS, "rails")?;
    check_windows(&offer.windows)
}

fn check_windows(windows: &[RemoteMr]) -> Result<()> {
    windows.iter().try_for_each(|window| {
        end_of(window.address, window.length)?;
        same_length(("keys", window.keys.len()), ("distances", window.distances.len()))
    })
}

fn check_end(end: &RailEnd) -> Result<()> {
    let is_plain = end.name.len() <= 80 && !end.name.contains(char::is_control);
    let has_mtu = end.mtu.is_power_of_two() && (256..=4096).contains(&end.mtu);
    if is_plain && has_mtu && end.prefix_bits <= 128 && u64::from(end.port) < limits::RDMA_PORTS {
        return Ok(());
    }
    Err(Error::invalid("an RDMA port is badly described"))
}

fn check_values(keys: &Keys, values: &[Value]) -> Result<()> {
    same_length(("keys", keys.len()), ("values", values.len()))?;
    values.iter().try_for_each(|value| check_value_size(value.size))
}

fn check_lists(message: &Message) -> Result<()> {
    match message {
        Message::Claim(claim) => {
            same_length(("keys", claim.keys.len()), ("sizes", claim.sizes.len()))?;
            if !claim.groups.is_empty() {
                same_length(("keys", claim.keys.len()), ("groups", claim.groups.len()))?;
            }
            claim.sizes.iter().try_for_each(|size| check_value_size(*size))?;
            within(claim.prefer.len() as u64, limits::PREFERRED_NODES, "preferred nodes")?;
            within(claim.unreadable.len() as u64, limits::BATCH_KEYS, "keys in a batch")?;
            check_replicas(claim.replicas.into())
        }
        Message::Notify(note) => within(note.bytes(), limits::NOTE_BYTES, "bytes in a notification"),
        Message::ClaimHandoff(claim) => {
            within(claim.readers.into(), limits::HANDOFF_READERS, "readers of a hand-off")?;
            let longest = claim.name.len().max(claim.prompt.len());
            within(longest as u64, limits::KEY_BYTES, "bytes in a hand-off's id or digest")
        }
        Message::RemoveMatching(RemoveMatching { pattern, .. })
        | Message::ListKeys(ListKeys { pattern, .. }) => {
            within(pattern.len() as u64, limits::PATTERN_BYTES, "bytes in a pattern")
        }
        Message::KeyList(list) => same_length(("keys", list.keys.len()), ("sizes", list.sizes.len())),
        Message::Prompt(prompt) => {
            within(prompt.model.len() as u64, limits::NAME_BYTES, "bytes in a model's name")
        }
        Message::Placements(placements) => check_placements(placements),
        Message::Commit(commit) => {
            within(commit.versions.len() as u64, limits::BATCH_KEYS, "keys in a batch")?;
            same_length(("versions", commit.versions.len()), ("outcomes", commit.landed.len()))
        }
        Message::Abort(abort) => within(abort.versions.len() as u64, limits::BATCH_KEYS, "keys in a batch"),
        Message::Inventory(inventory) => {
            same_length(("keys", inventory.keys.len()), ("pins", inventory.pins.len()))?;
            same_length(("keys", inventory.keys.len()), ("replicas", inventory.replicas.len()))?;
            check_values(&inventory.keys, &inventory.values)
        }
        Message::Orders(orders) => {
            same_length(("drops", orders.drops.len()), ("moves", orders.moves.len()))?;
            orders.replication.iter().try_for_each(check_replication_task)
        }
        Message::Lost(lost) => same_length(("keys", lost.keys.len()), ("versions", lost.versions.len())),
        Message::Ports(ports) => {
            within(ports.ends.len() as u64, limits::RDMA_PORTS * limits::PORT_GIDS, "GIDs")?;
            ports.ends.iter().try_for_each(check_end)
        }
        Message::ConnectQp(splice) => check_end(&splice.dialler).and(check_end(&splice.listener)),
        Message::Resolve(resolve) => total_length(resolve.ranges.iter().copied()).map(drop),
        Message::Pull(pull) => {
            let bytes = stripe_bytes(&pull.remote, pull.start, pull.end)?;
            let offered = total_length(pull.sources.iter().copied())?;
            same_length(("bytes in the stripe", bytes as usize), ("in its sources", offered as usize))
        }
        Message::Hold(hold) => stripe_bytes(&hold.remote, hold.start, hold.end).map(drop),
        Message::IpcTransfer(transfer) => {
            stripe_bytes(&transfer.remote, transfer.start, transfer.end).map(drop)
        }
        Message::GatheredTransfer(it) => check_offer(&it.offer, stripe_bytes(&it.remote, it.start, it.end)?),
        Message::IpcOffer(offer) => {
            stripe_bytes(&offer.source, offer.start, offer.end)?;
            total_length(offer.allocations.iter().copied())?;
            same_length(("allocations", offer.allocations.len()), ("ids", offer.ids.len()))
        }
        Message::Grants(grants) => check_windows(&grants.windows),
        Message::Join(join) => {
            within(join.version.len() as u64, limits::ADDRESS_BYTES, "bytes in a version")?;
            within(join.expelled.len() as u64, limits::EXPULSIONS, "expulsions")
        }
        Message::Rails(rails) => within(rails.ports.len() as u64, limits::RDMA_RAILS, "RDMA ports"),
        Message::Trial(trial) => {
            let most_peers = if trial.duration_ms == 0 { limits::PROBED_PEERS } else { 1 };
            within(trial.peers.len() as u64, most_peers, "peers in a trial")?;
            within(trial.port.len() as u64, limits::ADDRESS_BYTES, "bytes in a port's name")?;
            within(trial.duration_ms.max(trial.patience_ms), limits::TRIAL_MS, "milliseconds for a trial")
        }
        _ => Ok(()),
    }
}

fn check_replication_task(replication: &ReplicationTask) -> Result<()> {
    let lists = [
        ("pins", replication.pins.len()),
        ("replicas", replication.replicas.len()),
        ("sources", replication.sources.len()),
        ("moves", replication.moves.len()),
    ];
    lists.into_iter().try_for_each(|list| same_length(("keys", replication.keys.len()), list))?;
    if replication.sources.iter().any(|source| *source as usize >= replication.nodes.len()) {
        return Err(Error::invalid("a source is not among the nodes"));
    }
    check_values(&replication.keys, &replication.values)
}

/// Refuses a number of replicas that is zero or above the limit.
pub fn check_replicas(replicas: u64) -> Result<()> {
    if replicas == 0 {
        return Err(Error::invalid("a value needs at least one replica"));
    }
    within(replicas, limits::REPLICAS, "replicas")
}

fn check_placements(reply: &Placements) -> Result<()> {
    let mut counted = 0;
    for placement in &reply.placements {
        if placement.status == Status::Ok || placement.holders > 0 {
            check_replicas(placement.holders.into())?;
            check_value_size(placement.value.size)?;
        }
        counted += usize::from(placement.holders);
    }
    same_length(("holders", reply.holders.len()), ("counted", counted))?;
    if reply.holders.iter().any(|holder| *holder as usize >= reply.nodes.len()) {
        return Err(Error::invalid("a holder is not among the nodes"));
    }
    Ok(())
}
