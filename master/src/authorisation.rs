//! What a caller with a tenant's token may ask of the master.

use futures_lite::future::yield_now;
use kvferry_rpc::Tenant;
use kvferry_wire::{Abort, Commit, ListKeys, Message, Prompt, RemoveAll, RemoveMatching, Result, Version};

use crate::handle::DirectoryHandle;

/// How many versions are checked under one hold of the directory's lock.
const SLICE: usize = 1024;

/// Refuses a request that reaches beyond the tenant's keys.
pub(crate) async fn authorise(
    handle: &DirectoryHandle,
    tenant: &Tenant,
    request: &mut Message,
) -> Result<()> {
    match request {
        Message::Lookup(lookup) => tenant.check_keys(lookup.keys.iter()),
        Message::Remove(remove) => tenant.check_keys(remove.keys.iter()),
        Message::Claim(claim) => {
            tenant.check_keys(claim.keys.iter().chain(claim.groups.iter().filter(|name| !name.is_empty())))
        }
        Message::Prompt(Prompt { prefix, keys, .. }) => tenant.check_keys(keys.iter().chain([&prefix[..]])),
        Message::RemoveAll(RemoveAll { prefix, .. })
        | Message::RemoveMatching(RemoveMatching { prefix, .. })
        | Message::ListKeys(ListKeys { prefix, .. }) => tenant.check_keys([&prefix[..]]),
        Message::Commit(Commit { versions, .. }) | Message::Abort(Abort { versions, .. }) => {
            hide_foreign_claims(handle, tenant, versions).await
        }
        // These say no more than the public pages do.
        Message::ListNodes(_) | Message::Inspect(_) => Ok(()),
        other => Err(tenant.refusal(other)),
    }
}

/// Versions are easy to guess. Each that is no claim of the tenant's is replaced by one that no claim has.
async fn hide_foreign_claims(
    handle: &DirectoryHandle,
    tenant: &Tenant,
    versions: &mut [Version],
) -> Result<()> {
    for (number, slice) in versions.chunks_mut(SLICE).enumerate() {
        if number > 0 {
            yield_now().await;
        }
        handle.inspect(|directory| {
            slice
                .iter_mut()
                .filter(|it| !directory.is_claimed_by(**it, tenant))
                .for_each(|it| *it = Version::default())
        })?;
    }
    Ok(())
}
