//! Mooncake's quota file: YAML with a `version`, and `tenants` that each have a `name` and a `quota`.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use kvferry_config::read_text;
use kvferry_memory::ByteSize;
use kvferry_shard::block_on;
use kvferry_wire::{DEFAULT_TENANT, Error, Result, limits};
use yaml_rust2::parser::{Event, Parser};

/// The second version adds only a quota for a kind of disk that kvferry does not have.
const VERSIONS: [&str; 2] = ["1", "2"];
/// The format has three levels. The limit bounds the reader's recursion.
const MOST_LEVELS: usize = 16;
const ETCD_TIMEOUT: Duration = Duration::from_secs(2);

/// Bytes, by the tenant's name.
pub type Quotas = BTreeMap<String, u64>;

/// Reads a path, or `etcd://MEMBERS/KEY`. A key that is absent has no quotas, as in Mooncake.
pub fn read(source: &str) -> Result<Quotas> {
    let in_source = |error: Error| error.during(format_args!("the quota file {source:?}"));
    let Some(place) = source.strip_prefix("etcd://") else {
        return parse(&read_text(Path::new(source))?).map_err(in_source);
    };
    let no_key = || in_source(Error::invalid("it names no key; write etcd://host:port/KEY"));
    let (members, key) = place.split_once('/').filter(|(_, key)| !key.is_empty()).ok_or_else(no_key)?;
    let etcd = kvferry_etcd::Client::parse(members, ETCD_TIMEOUT).map_err(in_source)?;
    let value = block_on(etcd.get(key))?.map_err(in_source)?;
    value
        .map_or_else(|| Ok(Quotas::new()), |value| parse(&String::from_utf8_lossy(&value)).map_err(in_source))
}

pub fn parse(text: &str) -> Result<Quotas> {
    let root = Reader::document(text.trim_start_matches('\u{feff}'))?;
    let version = root.field("version")?;
    if !VERSIONS.contains(&version.text("version")?) {
        return Err(
            version.error(format_args!("version {:?} is unknown; write 1 or 2", version.text("version")?))
        );
    }
    let tenants = root.field("tenants")?;
    let entries = match &tenants.content {
        Content::List(entries) => &entries[..],
        // Every entry may have been commented out.
        Content::Text(text) if text.is_empty() || text == "~" => &[],
        _ => return Err(tenants.error("`tenants` must be a list, with `- name:` before each tenant")),
    };
    limits::within(entries.len() as u64, limits::QUOTAS, "tenants with a quota")?;
    let mut quotas = Quotas::new();
    for entry in entries {
        let (name, quota) = (entry.field("name")?, entry.field("quota")?);
        let tenant = match name.text("name")? {
            "" | "~" => return Err(name.error("`name` is empty; the tenant with no name is called default")),
            text => tenant_name(text).map_err(|error| name.error(error))?,
        };
        let bytes = quota_bytes(quota.text("quota")?).map_err(|error| quota.error(error))?;
        if quotas.insert(tenant.into(), bytes).is_some() {
            return Err(name.error(format_args!("tenant {tenant:?} is listed twice")));
        }
    }
    Ok(quotas)
}

/// Checks the name of a tenant that is to have a quota, and returns the name that the quota is kept under.
pub(crate) fn tenant_name(name: &str) -> Result<&str> {
    limits::within(name.len() as u64, limits::TENANT_BYTES, "bytes in the tenant's name")?;
    if name.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER) {
        return Err(Error::invalid(format!(
            "the tenant's name {name:?} has a control character, or is not UTF-8"
        )));
    }
    Ok(if name.is_empty() { DEFAULT_TENANT } else { name })
}

/// Reads a size that is not zero. Mooncake allows plain numbers that are beyond any [`ByteSize`].
pub fn quota_bytes(text: &str) -> Result<u64> {
    match text.parse().or_else(|_| text.parse().map(|ByteSize(bytes)| bytes))? {
        0 => Err(Error::invalid("a quota must be at least 1 byte")),
        bytes => Ok(bytes),
    }
}

/// A part of a YAML document. Scalars stay text, so that a tenant may be called `007` or `true`.
struct Node {
    line: usize,
    content: Content,
}

enum Content {
    Text(String),
    List(Vec<Rc<Node>>),
    /// Keys and their values by turns.
    Map(Vec<Rc<Node>>),
}

impl Node {
    fn field(&self, name: &str) -> Result<&Self> {
        let Content::Map(items) = &self.content else {
            return Err(self.error(format_args!("expected `{name}:` and a value here")));
        };
        let is_named = |pair: &&[Rc<Self>]| matches!(&pair[0].content, Content::Text(key) if key == name);
        let mut pairs = items.chunks_exact(2).filter(is_named);
        match (pairs.next(), pairs.next()) {
            (Some(pair), None) => Ok(&pair[1]),
            (_, Some(again)) => Err(again[0].error(format_args!("`{name}` is given twice"))),
            (None, None) => Err(self.error(format_args!("`{name}` is missing"))),
        }
    }

    fn text(&self, name: &str) -> Result<&str> {
        match &self.content {
            Content::Text(text) => Ok(text),
            _ => Err(self.error(format_args!("`{name}` must be a single value"))),
        }
    }

    fn error(&self, cause: impl Display) -> Error {
        Error::invalid(format!("line {}: {cause}", self.line))
    }
}

struct Reader<'a> {
    parser: Parser<std::str::Chars<'a>>,
    /// An alias shares its anchor's node, so aliases cannot make a document grow.
    anchors: HashMap<usize, Rc<Node>>,
}

impl<'a> Reader<'a> {
    fn document(text: &'a str) -> Result<Rc<Node>> {
        let mut reader = Self { parser: Parser::new_from_str(text), anchors: HashMap::new() };
        match &reader.nodes(0)?[..] {
            [] => Err(Error::invalid("it is empty; it needs `version: 1` and `tenants:`")),
            [root] => Ok(root.clone()),
            [_, second, ..] => Err(second.error("a second document begins; the file may have only one")),
        }
    }

    /// Reads up to the end of the list, the map or the text that has begun.
    fn nodes(&mut self, level: usize) -> Result<Vec<Rc<Node>>> {
        let mut nodes = Vec::new();
        loop {
            let not_yaml = |cause| Error::invalid(format!("it is not YAML: {cause}"));
            let (event, mark) = self.parser.next_token().map_err(not_yaml)?;
            let error = |cause| Error::invalid(format!("line {}: {cause}", mark.line()));
            let (content, anchor) = match event {
                Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd => return Ok(nodes),
                _ if level > MOST_LEVELS => return Err(error("it is nested too deeply")),
                Event::Scalar(text, _, anchor, _) => (Content::Text(text), anchor),
                Event::SequenceStart(anchor, _) => (Content::List(self.nodes(level + 1)?), anchor),
                Event::MappingStart(anchor, _) => (Content::Map(self.nodes(level + 1)?), anchor),
                Event::Alias(anchor) => {
                    // Lists and maps could be chained into a tree of any depth.
                    let is_text = |node: &&Rc<Node>| matches!(node.content, Content::Text(_));
                    let node = self.anchors.get(&anchor).filter(is_text);
                    nodes.push(
                        node.ok_or_else(|| error("an alias may stand only for a single value"))?.clone(),
                    );
                    continue;
                }
                Event::Nothing | Event::StreamStart | Event::DocumentStart | Event::DocumentEnd => continue,
            };
            let node = Rc::new(Node { line: mark.line(), content });
            self.anchors.insert(anchor, node.clone());
            nodes.push(node);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_however_it_is_written() {
        let text = "\u{feff}# Ours.\r\n---\r\nversion: 2\r\ntenants:\r\n  - name: 007 # A number.\r\n    \
            quota: &usual 128MB\r\n    nof_quota: 1TB\r\n  - {name: \"a: b\", quota: *usual}\r\n  - \
            quota: 9223372036854775807\r\n    name: default\r\n";
        let expected = [("007", 128 << 20), ("a: b", 128 << 20), ("default", i64::MAX as u64)];
        assert_eq!(parse(text), Ok(expected.map(|(name, bytes)| (name.into(), bytes)).into()));
        for empty in ["version: 1\ntenants: []", "version: 1\ntenants:\n#  - name: a\n"] {
            assert_eq!(parse(empty), Ok(Quotas::new()));
        }
    }

    #[test]
    fn an_error_names_its_cause() {
        let with = |entries: &str| format!("version: 1\ntenants:\n{entries}");
        for (text, cause) in [
            ("# Nothing.".into(), "it is empty"),
            ("tenants: []".into(), "`version` is missing"),
            ("version: 3\ntenants: []".into(), "line 1: version \"3\" is unknown"),
            ("version: [1".into(), "not YAML"),
            (with("  a: 1GB"), "must be a list"),
            (with("- a"), "line 3: expected `name:`"),
            (with("- name: a\n  qouta: 1GB"), "line 3: `quota` is missing"),
            (with("- name: a\n  quota: lots"), "line 4: \"lots\" is not a size"),
            (with("- name: a\n  quota: 0"), "line 4: a quota must be at least 1 byte"),
            (with("- name:\n  quota: 1"), "`name` is empty"),
            (with("- name: \"a\\nb\"\n  quota: 1"), "\"a\\nb\" has a control character"),
            (with("- name: a\n  quota: 1\n  name: b"), "line 5: `name` is given twice"),
            (with("- {name: a, quota: 1}\n- {name: a, quota: 2}"), "line 4: tenant \"a\" is listed twice"),
            (with(&"- {name: a, quota: 1}\n".repeat(1025)), "1024"),
            (with(&"- ".repeat(100)), "nested too deeply"),
            (with("- &a {name: a, quota: 1}\n- *a"), "line 4: an alias"),
        ] {
            let error = parse(&text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
