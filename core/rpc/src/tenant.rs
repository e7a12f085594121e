//! A caller that has shown a tenant's token, and so may name only that tenant's keys.

use std::sync::Arc;

use kvferry_wire::{Body, Error, ErrorKind, Message, Result, split_tenant};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tenant(Arc<str>);

impl Tenant {
    pub fn new(name: &str) -> Self {
        Self(name.into())
    }

    /// Whether a key is this tenant's. So is then every key that begins with it.
    pub fn owns(&self, key: &[u8]) -> bool {
        split_tenant(key).is_some_and(|(name, _)| name == self.0.as_bytes())
    }

    pub fn check_keys<'a>(&self, keys: impl IntoIterator<Item = &'a [u8]>) -> Result<()> {
        if keys.into_iter().all(|key| self.owns(key)) {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Denied,
            format!("the token opens only the keys of the tenant {:?}", self.0),
        ))
    }

    /// The error for a request that no tenant may make.
    pub fn refusal(&self, request: &Message) -> Error {
        let message = format!(
            "the token of the tenant {:?} does not allow {}; lending memory, setting quotas and trying the \
             network need the cluster token",
            self.0,
            request.name()
        );
        Error::new(ErrorKind::Denied, message)
    }
}
