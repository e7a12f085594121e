//! The pages that name keys.

use std::sync::Arc;

use kvferry_admin::{Request, Response};
use kvferry_wire::{Error, Result, printable_key};
use serde_json::{Map, Value, json};

use super::required;
use crate::handle::DirectoryHandle;

/// Mooncake's, for a key that is absent.
const NOT_FOUND: (i32, &str) = (-704, "OBJECT_NOT_FOUND");

/// A key on each line. It takes the directory a slice at a time, so keys that come or go meanwhile may be missing.
pub(super) fn list(handle: &Arc<DirectoryHandle>, request: &Request) -> Result<Response> {
    let limit = request.parameter("limit").map(str::parse).transpose();
    let mut left: usize = limit.map_err(|_| Error::invalid("limit is not a number"))?.unwrap_or(usize::MAX);
    let (handle, prefix, mut cursor) = (handle.clone(), prefix(request)?, Some(0));
    handle.inspect(|_| ())?;
    let next_slice =
        move || {
            let from = cursor.take().filter(|_| left > 0)?;
            let keys = handle.inspect(|directory| {
                let (keys, next) = directory.keys_from(from);
                cursor = next;
                keys.filter_map(|key| key.strip_prefix(&prefix[..]).map(<[u8]>::to_vec))
                    .take(left)
                    .collect::<Vec<_>>()
            });
            left -= keys.as_ref().map_or(0, Vec::len);
            Some(keys.map(|keys| {
                keys.iter().map(|key| printable_key(key) + "\n").collect::<String>().into_bytes()
            }))
        };
    Ok(Response::long_text(std::iter::from_fn(next_slice)))
}

pub(super) fn query(handle: &DirectoryHandle, request: &Request) -> Result<Response> {
    Ok(match replicas(handle, request, required(request, "key")?)? {
        Some(replicas) => Response::json(200, json!({"success": true, "data": replicas})),
        None => Response::json(
            404,
            json!({"success": false, "error_code": NOT_FOUND.0, "error_message": NOT_FOUND.1}),
        ),
    })
}

pub(super) fn query_batch(handle: &DirectoryHandle, request: &Request) -> Result<Response> {
    let mut data = Map::new();
    for key in required(request, "keys")?.split(',') {
        let replicas = replicas(handle, request, key)?;
        let error = replicas.is_none().then_some(NOT_FOUND.1);
        data.insert(key.into(), json!({"ok": error.is_none(), "error": error, "values": replicas}));
    }
    Ok(Response::json(200, json!({"success": true, "data": data})))
}

fn replicas(handle: &DirectoryHandle, request: &Request, key: &str) -> Result<Option<Vec<Value>>> {
    let key = [&prefix(request)?, key.as_bytes()].concat();
    Ok(handle.inspect(|directory| directory.whereabouts(&key))?.map(|(size, holders)| {
        holders.iter().map(|holder| json!({"size_": size, "transport_endpoint_": holder})).collect()
    }))
}

fn prefix(request: &Request) -> Result<Vec<u8>> {
    kvferry_wire::tenant_prefix(request.parameter("tenant").unwrap_or_default())
}
