//! Mooncake's form of events. A message is `[milliseconds, [event, ...], dp_rank]` in MessagePack, and an event is a map.

use serde::Serialize;

use crate::{Change, Medium};

/// What every event says of the pool. These are flags of `kvferry-master`.
#[derive(clap::Args)]
pub(super) struct Labels {
    /// The name of this pool in each event
    #[arg(long, default_value = "kvferry")]
    kv_events_backend_id: String,
    /// The model_name of each event
    #[arg(long)]
    kv_events_model_name: Option<String>,
    /// The block_size of each event
    #[arg(long)]
    kv_events_block_size: Option<u32>,
    /// The additional_salt of each event
    #[arg(long)]
    kv_events_additional_salt: Option<String>,
    /// The lora_name of each event
    #[arg(long)]
    kv_events_lora_name: Option<String>,
    /// The dp_rank of each event
    #[arg(long, default_value_t = 0)]
    kv_events_dp_rank: u32,
    /// Leave out the fields that have vLLM's names: type, block_hashes and parent_block_hash
    #[arg(long)]
    kv_events_no_legacy_fields: bool,
}

/// A field that is always nil. The master does not know a key's tokens or its place in a prompt.
type Nil = ();
/// A list that is always empty, for the same reason.
type NoHashes = &'static [u64];

#[derive(Serialize)]
pub(super) struct Event<'a> {
    event_id: u64,
    timestamp: i64,
    event_type: &'static str,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    legacy_type: Option<&'static str>,
    model_name: Option<&'a str>,
    block_size: Option<u32>,
    additional_salt: Option<&'a str>,
    lora_name: Option<&'a str>,
    tenant_id: &'a str,
    backend_id: &'a str,
    medium: &'static str,
    dp_rank: u32,
    group_id: Option<&'a str>,
    object_key: &'a str,
    seq_hashes: NoHashes,
    #[serde(skip_serializing_if = "Option::is_none")]
    block_hashes: Option<NoHashes>,
    base_block_idx: Nil,
    #[serde(skip_serializing_if = "Option::is_none")]
    parent_hash: Option<Nil>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Nil>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parent_block_hash: Option<Nil>,
}

impl Labels {
    /// Returns `None` for a key that is not text, because Dynamo would drop the whole message for it.
    pub(super) fn event<'a>(&'a self, change: Change<'a>, id: u64, time_ms: i64) -> Option<Event<'a>> {
        let (tenant, object_key) = split_as_text(change.key)?;
        let (event_type, legacy_type) =
            if change.is_stored { ("stored", "BlockStored") } else { ("removed", "BlockRemoved") };
        let has_legacy_fields = !self.kv_events_no_legacy_fields;
        Some(Event {
            event_id: id,
            timestamp: time_ms,
            event_type,
            legacy_type: has_legacy_fields.then_some(legacy_type),
            model_name: self.kv_events_model_name.as_deref(),
            block_size: self.kv_events_block_size.filter(|size| *size > 0),
            additional_salt: self.kv_events_additional_salt.as_deref(),
            lora_name: self.kv_events_lora_name.as_deref(),
            tenant_id: tenant,
            backend_id: &self.kv_events_backend_id,
            medium: match change.medium {
                Medium::Memory => "cpu",
                Medium::Disk => "disk",
            },
            dp_rank: self.kv_events_dp_rank,
            group_id: split_as_text(change.group).map(|(_, group)| group),
            object_key,
            seq_hashes: &[],
            block_hashes: has_legacy_fields.then_some(&[]),
            base_block_idx: (),
            parent_hash: change.is_stored.then_some(()),
            token_ids: change.is_stored.then_some(()),
            parent_block_hash: (change.is_stored && has_legacy_fields).then_some(()),
        })
    }

    pub(super) fn message(&self, events: &[Event<'_>], time_ms: i64) -> Vec<u8> {
        rmp_serde::to_vec_named(&(time_ms, events, self.kv_events_dp_rank))
            .expect("it has only text and numbers")
    }
}

/// A key's tenant and the key itself, if both are UTF-8.
fn split_as_text(qualified: &[u8]) -> Option<(&str, &str)> {
    let (tenant, name) = kvferry_wire::split_tenant(qualified)?;
    Some((str::from_utf8(tenant).ok()?, str::from_utf8(name).ok()?))
}
