//! A shell's `export` lines. Nothing is run: other commands are passed over.

use std::collections::BTreeMap;

use crate::Environment;
use crate::text::{MOST_PAIRS, Pair, Unreadable, Written};
use crate::value::VALUE_BYTES;

/// What may stand before an assignment.
const KEYWORDS: [&str; 6] = ["export", "declare", "-x", "readonly", "env", "set"];

struct Shell<'a> {
    inherited: &'a Environment,
    assigned: BTreeMap<String, Result<String, String>>,
    pairs: Vec<Pair>,
}

/// `$NAME` stands for an earlier line's value, or else for the `inherited` one.
pub(crate) fn pairs(text: &str, inherited: &Environment) -> Result<Vec<Pair>, Unreadable> {
    let mut shell = Shell { inherited, assigned: BTreeMap::new(), pairs: Vec::new() };
    let mut lines = text.lines().map(str::trim).zip(1..);
    while let Some((first, number)) = lines.next() {
        let mut line = first.to_owned();
        while !first.starts_with('#')
            && line.ends_with('\\')
            && let Some((next, _)) = lines.next()
        {
            line.pop();
            line += next;
        }
        shell.read(number, &line);
        if shell.pairs.len() > MOST_PAIRS {
            return Err(Unreadable::too_many_pairs(number));
        }
    }
    Ok(shell.pairs)
}

impl Shell<'_> {
    fn read(&mut self, line: usize, mut rest: &str) {
        while self.pairs.len() <= MOST_PAIRS {
            rest = without_keywords(rest);
            if rest.is_empty() || rest.starts_with('#') {
                return;
            }
            let Some((name, after)) = assignment(rest) else { return self.pass_over(line, rest) };
            let value;
            (value, rest) = self.value(after).map_or_else(|why| (Err(why), ""), |it| (Ok(it.0), it.1));
            self.assigned.insert(name.to_owned(), value.clone());
            self.pairs.push(Pair::new(line, name, value.clone().map(Written::One)));
            if value.is_err() {
                self.refuse_assignments(line, after, "the value before it cannot be read");
            }
        }
    }

    /// A setting that is mentioned here was meant to be set, so it must not be lost quietly.
    fn pass_over(&mut self, line: usize, command: &str) {
        let (first, rest) = split_name(command);
        // The program's name differs from the variable's only in case.
        let is_program = first.is_empty() || first == "mooncake_master";
        if !is_program && !self.assigned.contains_key(first) && !rest.is_empty() {
            self.pairs.push(Pair::new(line, first, Err("it has no =; write it as NAME=value".into())));
        }
        self.refuse_assignments(line, command, "it is set inside a command, and none is run");
    }

    fn refuse_assignments(&mut self, line: usize, text: &str, why: &str) {
        let words = text.split_whitespace().take_while(|word| !word.starts_with('#'));
        for (name, _) in words.filter_map(assignment).take(MOST_PAIRS) {
            self.pairs.push(Pair::new(line, name, Err(format!("{why}; give it a line of its own"))));
        }
    }

    /// Also gives what follows the value on its line.
    fn value<'t>(&self, text: &'t str) -> Result<(String, &'t str), String> {
        let (mut value, mut quote, mut rest) = (String::new(), None, text);
        while let Some(c) = rest.chars().next() {
            rest = &rest[c.len_utf8()..];
            match (quote, c) {
                (Some(open), _) if c == open => quote = None,
                (Some('\''), _) => value.push(c),
                (None, '"' | '\'') => quote = Some(c),
                (_, '\\') if rest.starts_with(['"', '$', '`', '\\', ' ', ';']) => {
                    value.push_str(&rest[..1]);
                    rest = &rest[1..];
                }
                (_, '`') => return Err(needs_a_shell()),
                (_, '$') => rest = self.expand(rest, &mut value)?,
                (None, ';') if ends_value(rest) => break,
                (None, '~') if value.trim().is_empty() => return Err(needs_a_shell()),
                (None, _) if c.is_whitespace() && ends_value(rest) => break,
                (None, _) if c.is_whitespace() && !goes_on(&value) => {
                    return Err("more follows it; put it in quotes, or give it a line of its own".into());
                }
                (None, _) if c.is_whitespace() => {
                    value.push(' ');
                    rest = rest.trim_start();
                }
                _ => value.push(c),
            }
            if value.len() > VALUE_BYTES {
                return Err(format!("it has more than {VALUE_BYTES} bytes; shorten it"));
            }
        }
        quote.map_or(Ok((value, rest)), |quote| {
            Err(format!("its {quote} is not closed; close it on that line"))
        })
    }

    /// Reads what follows a `$`: `NAME`, `{NAME}` or `{NAME:-default}`.
    fn expand<'t>(&self, text: &'t str, value: &mut String) -> Result<&'t str, String> {
        let (name, default, rest) = match text.strip_prefix('{').and_then(|inner| inner.split_once('}')) {
            Some((inner, rest)) => match split_name(inner) {
                (name, "") => (name, None, rest),
                (name, how) => {
                    let default = how.strip_prefix(":-").filter(|it| !it.contains(['$', '`', '"', '\'']));
                    (name, Some(default.ok_or_else(needs_a_shell)?), rest)
                }
            },
            None => (split_name(text).0, None, split_name(text).1),
        };
        if name.is_empty() {
            return Err(needs_a_shell());
        }
        let known = self.assigned.get(name).cloned().or_else(|| self.inherited.get(name).cloned().map(Ok));
        let known = known.transpose()?.filter(|known| !known.is_empty() || default.is_none());
        let unset = || format!("it uses ${name}, which is not set; set that, or write the value itself");
        value.push_str(known.as_deref().or(default).ok_or_else(unset)?);
        Ok(rest)
    }
}

fn needs_a_shell() -> String {
    "only a shell can compute it; write the value itself, or source the file and name none".into()
}

/// A shell would stop at any space, but `4 GiB`, `a, b` and `NAME = value` have one meaning only.
fn goes_on(value: &str) -> bool {
    value.ends_with(',') || value.trim().chars().all(|c| c.is_ascii_digit() || c == '.')
}

fn ends_value(rest: &str) -> bool {
    let rest = without_keywords(rest);
    rest.is_empty() || rest.starts_with('#') || assignment(rest).is_some()
}

fn without_keywords(mut text: &str) -> &str {
    for _ in KEYWORDS {
        text = text.trim_start();
        let keyword = KEYWORDS.iter().find(|keyword| {
            let start = text.split_at_checked(keyword.len());
            start.is_some_and(|(start, rest)| {
                start.eq_ignore_ascii_case(keyword) && rest.starts_with(char::is_whitespace)
            })
        });
        let Some(keyword) = keyword else { return text };
        text = &text[keyword.len()..];
    }
    text
}

fn assignment(text: &str) -> Option<(&str, &str)> {
    let (name, rest) = split_name(text);
    rest.trim_start().strip_prefix('=').filter(|_| !name.is_empty()).map(|value| (name, value))
}

fn split_name(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len()))
}
