use std::fmt;

use crate::{Error, Result, limits};

/// The keys of a batch, end to end in one allocation.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Keys {
    bytes: Vec<u8>,
    ends: Vec<u32>,
}

impl Keys {
    pub fn with_capacity(keys: usize, bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), ends: Vec::with_capacity(keys) }
    }

    /// Appends the key that is `prefix` followed by `rest`.
    ///
    /// # Panics
    /// Past 4 GiB in all. Callers keep to [`limits::BATCH_KEY_BYTES`].
    #[inline]
    pub fn push(&mut self, prefix: &[u8], rest: &[u8]) {
        self.bytes.extend_from_slice(prefix);
        self.bytes.extend_from_slice(rest);
        self.ends.push(u32::try_from(self.bytes.len()).expect("keys are within their limit"));
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn total_bytes(&self) -> u64 {
        self.bytes.len() as u64
    }

    #[inline]
    pub fn get(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.bytes[start as usize..self.ends[index] as usize]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|index| self.get(index))
    }

    pub(crate) fn as_parts(&self) -> (&[u8], &[u32]) {
        (&self.bytes, &self.ends)
    }

    pub(crate) fn from_parts(bytes: &[u8], ends: Vec<u32>) -> Result<Self> {
        limits::within(ends.len() as u64, limits::BATCH_KEYS, "keys in a batch")?;
        limits::within(bytes.len() as u64, limits::BATCH_KEY_BYTES, "bytes of keys in a batch")?;
        let mut start = 0;
        for &end in &ends {
            let length = end.checked_sub(start).ok_or_else(|| Error::invalid("keys are out of order"))?;
            limits::within(length.into(), limits::QUALIFIED_KEY_BYTES, "bytes in a key")?;
            start = end;
        }
        limits::same_length(("bytes of keys", bytes.len()), ("accounted for", start as usize))?;
        Ok(Self { bytes: bytes.into(), ends })
    }
}

impl<K: AsRef<[u8]>> FromIterator<K> for Keys {
    fn from_iter<I: IntoIterator<Item = K>>(keys: I) -> Self {
        let mut all = Self::default();
        keys.into_iter().for_each(|key| all.push(&[], key.as_ref()));
        all
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(String::from_utf8_lossy)).finish()
    }
}

/// What quotas, tokens and reports call the tenant with no name, as Mooncake does.
pub const DEFAULT_TENANT: &str = "default";

/// What goes in front of each of a tenant's keys: its name's length, and its name.
pub fn tenant_prefix(tenant: &str) -> Result<Vec<u8>> {
    limits::within(tenant.len() as u64, limits::TENANT_BYTES, "bytes in the tenant's name")?;
    Ok([&[tenant.len() as u8], tenant.as_bytes()].concat())
}

/// Undoes [`tenant_prefix`]: returns the tenant's name, which may be [`DEFAULT_TENANT`], and the key itself.
#[inline]
pub fn split_tenant(key: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = key.split_first()?;
    let (name, key) = rest.split_at_checked(usize::from(*length))?;
    Some((if name.is_empty() { DEFAULT_TENANT.as_bytes() } else { name }, key))
}

/// The tenant that a key counts for. A key with no [`tenant_prefix`] counts for the default one.
#[inline]
pub fn tenant_of(key: &[u8]) -> &[u8] {
    split_tenant(key).map_or(DEFAULT_TENANT.as_bytes(), |(name, _)| name)
}

/// A key as text. It may be any bytes, and must not pass for two or drive a terminal.
pub fn printable_key(key: &[u8]) -> String {
    let mut line = String::with_capacity(key.len());
    for chunk in key.utf8_chunks() {
        for c in chunk.valid().chars() {
            if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
        }
        line.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    line
}
