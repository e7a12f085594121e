//! JSON as people edit it: with comments, trailing commas and single quotes.

use std::path::Path;

use jsonc_parser::ast::{ObjectProp, Value};
use jsonc_parser::{CollectOptions, ParseOptions, parse_to_ast};
use kvferry_wire::Result;

use crate::text::{MOST_PAIRS, Pair, Unreadable, Written, line_at, read_text};

/// Each comment of the shell's kind that follows a value costs another pass. This is for all together.
const MOST_PARSED_BYTES: usize = 2 << 20;

/// The keys of a JSON file with their values as text, for programs that have names of their own.
pub fn read_json(path: &Path) -> Result<Vec<(String, String)>> {
    let pairs = pairs(&read_text(path)?).map_err(|unreadable| unreadable.in_file(path))?;
    let given = pairs.into_iter().filter_map(|Pair { name, value, .. }| match value {
        Ok(Written::One(text)) => Some((name.to_lowercase(), text.trim().to_owned())),
        Ok(Written::Several(texts)) => Some((name.to_lowercase(), texts.join(","))),
        _ => None,
    });
    Ok(given.collect())
}

pub(crate) fn is_json(text: &str) -> bool {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    first.is_some_and(|line| ["{", "//", "/*"].iter().any(|start| line.starts_with(start)))
}

pub(crate) fn pairs(text: &str) -> Result<Vec<Pair>, Unreadable> {
    let lines = text.lines().map(|line| if line.trim_start().starts_with('#') { "" } else { line });
    let (mut text, mut passes) = (lines.collect::<Vec<_>>().join("\n"), 1);
    loop {
        let error = match parse_to_ast(&text, &CollectOptions::default(), &ParseOptions::default()) {
            Ok(parsed) => return members(&text, parsed.value),
            Err(error) => error,
        };
        let at = error.range().start;
        let rest = text.get(at..).and_then(|rest| rest.lines().next()).unwrap_or_default();
        if !rest.starts_with('#') || passes * text.len() > MOST_PARSED_BYTES {
            let remedy = match rest.starts_with(['“', '”', '‘', '’']) {
                true => "use straight quotes",
                false => "write each setting as \"key\": \"value\", all between { and }",
            };
            let cause = error.kind().to_string().to_lowercase();
            return Err(Unreadable::at(line_at(&text, at), format!("this is not JSON: {cause}; {remedy}")));
        }
        text.replace_range(at..at + rest.len(), "");
        passes += 1;
    }
}

fn members(text: &str, root: Option<Value<'_>>) -> Result<Vec<Pair>, Unreadable> {
    let Some(Value::Object(object)) = root else {
        return Err(Unreadable::at(1, "it does not map keys to values; put the settings between { and }"));
    };
    if let Some(excess) = object.properties.get(MOST_PAIRS) {
        return Err(Unreadable::too_many_pairs(line_at(text, excess.range.start)));
    }
    let (mut line, mut counted) = (1, 0);
    let pair = |ObjectProp { range, name, value }: &ObjectProp<'_>| {
        line += line_at(&text[counted..], range.start - counted) - 1;
        counted = range.start;
        let written = match value {
            Value::NullKeyword(_) => Written::Null,
            Value::Array(_) | Value::Object(_) => Written::Several(leaves(value)),
            _ => Written::One(leaves(value).concat()),
        };
        Pair::new(line, name.as_str(), Ok(written))
    };
    Ok(object.properties.iter().map(pair).collect())
}

fn leaves(value: &Value<'_>) -> Vec<String> {
    match value {
        Value::StringLit(text) => vec![text.value.to_string()],
        Value::NumberLit(number) => vec![number.value.to_owned()],
        Value::BooleanLit(truth) => vec![truth.value.to_string()],
        Value::NullKeyword(_) => Vec::new(),
        Value::Array(array) => array.elements.iter().flat_map(leaves).collect(),
        Value::Object(object) => object.properties.iter().flat_map(|it| leaves(&it.value)).collect(),
    }
}
