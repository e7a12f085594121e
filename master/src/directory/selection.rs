//! The keys that a removal in bulk is about.

use kvferry_wire::{Error, Result};
use regex_lite::{Regex, RegexBuilder};

/// A match takes time in proportion to the compiled pattern, and holds the directory meanwhile.
const COMPILED_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub(super) struct Selection {
    prefix: Vec<u8>,
    /// Must occur in what follows the prefix.
    pattern: Option<Regex>,
}

impl Selection {
    pub(super) fn all(prefix: Vec<u8>) -> Self {
        Self { prefix, pattern: None }
    }

    pub(super) fn matching(prefix: Vec<u8>, pattern: &str) -> Result<Self> {
        let compiled = RegexBuilder::new(pattern).size_limit(COMPILED_BYTES).build();
        let bad = |cause| Error::invalid(format!("{pattern:?} is no usable regular expression: {cause}"));
        Ok(Self { prefix, pattern: Some(compiled.map_err(bad)?) })
    }

    /// About how many plain visits to an entry it takes to test one key.
    pub(super) fn cost(&self) -> usize {
        self.pattern.as_ref().map_or(1, |pattern| 32 + pattern.as_str().len())
    }

    pub(super) fn has(&self, key: &[u8]) -> bool {
        key.strip_prefix(&self.prefix[..]).is_some_and(|rest| {
            self.pattern.as_ref().is_none_or(|pattern| pattern.is_match(&String::from_utf8_lossy(rest)))
        })
    }
}

impl PartialEq for Selection {
    fn eq(&self, other: &Self) -> bool {
        self.prefix == other.prefix
            && self.pattern.as_ref().map(Regex::as_str) == other.pattern.as_ref().map(Regex::as_str)
    }
}
