//! The types of settings, and how each is read from text.

use std::fmt;
use std::time::Duration;

use kvferry_memory::ByteSize;
use kvferry_rpc::{Address, Admission, PortRange, Token, expand_home};
use kvferry_wire::{Error, Result};

use crate::server::as_written;
use crate::text::Written;
use crate::{Server, json};

pub(crate) const VALUE_BYTES: usize = 4096;
/// In place of a metadata server.
const NO_SERVER: &str = "P2PHANDSHAKE";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Text,
    /// It may start with `~` or `~user`.
    Path,
    Token,
    Password,
    OneOf(&'static [&'static str]),
    Transport,
    /// Mooncake has many, and all but two mean `auto` here.
    Protocol,
    Switch,
    /// A switch whose variable is on whatever it holds.
    Presence,
    Number(u64, u64),
    /// A number, or -1 for none.
    Pin(u64, u64),
    Mtu,
    Size,
    Time,
    /// The host or the port may be missing.
    Address,
    Peer,
    Ports,
    Devices,
    Master,
    Etcd,
    Metadata,
}

/// It shows as the text that reads back as itself, unless it is a secret.
#[derive(Clone, PartialEq)]
pub enum Value {
    Text(String),
    Secret(String),
    Switch(bool),
    Number(u64),
    Size(ByteSize),
    Time(Duration),
    Address(Address),
    List(Vec<String>),
    Server(Server),
}

/// Returns `None` if the text is no word for true or false.
pub fn parse_switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

impl Kind {
    /// `None` leaves the setting unset.
    pub(crate) fn read(self, written: &Written) -> Result<Option<Value>> {
        match written {
            Written::Null | Written::Unset => Ok(None),
            Written::One(text) => self.parse(text),
            Written::Several(texts) if matches!(self, Self::Devices | Self::Etcd) => {
                self.parse(&texts.join(","))
            }
            Written::Several(_) => Err(Error::invalid("it is a list or an object; give it one value")),
        }
    }

    pub(crate) fn parse(self, text: &str) -> Result<Option<Value>> {
        let text = text.trim();
        if text.len() > VALUE_BYTES {
            return Err(Error::invalid(format!("it has more than {VALUE_BYTES} bytes; shorten it")));
        }
        if text.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER) {
            return Err(Error::invalid("it has a character that is not text; retype it, and save as UTF-8"));
        }
        if text.is_empty() || (text == "-1" && matches!(self, Self::Pin(..) | Self::Mtu)) {
            return Ok(None);
        }
        let lower = text.to_ascii_lowercase();
        let bad = |what: &str| Error::invalid(format!("{text:?} is {what}"));
        Ok(Some(match self {
            Self::Text => Value::Text(text.to_owned()),
            Self::Path => Value::Text(expand_home(text.as_ref())?.to_string_lossy().into_owned()),
            Self::Password => Value::Secret(text.to_owned()),
            Self::Token if Admission::means_no_token(text) => Value::Text(lower),
            Self::Token => Value::Secret(Token::parse(text.as_bytes())?.secret().to_owned()),
            Self::OneOf(names) if names.contains(&lower.as_str()) => Value::Text(lower),
            Self::OneOf(names) => return Err(bad(&format!("not known; use one of {}", names.join(", ")))),
            Self::Transport if ["auto", "local", "tcp", "rdma", "prefer-rdma"].contains(&lower.as_str()) => {
                Value::Text(lower)
            }
            Self::Transport => return Err(bad("no transport; use auto, local, tcp or rdma")),
            Self::Protocol if text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') => {
                Value::Text(lower)
            }
            Self::Protocol => return Err(bad("no protocol; use tcp or rdma")),
            Self::Switch | Self::Presence => Value::Switch(
                parse_switch(text).ok_or_else(|| bad("neither true nor false; use one of those"))?,
            ),
            Self::Number(least, most) | Self::Pin(least, most) => {
                let number = whole_number(text).filter(|number| (least..=most).contains(number));
                Value::Number(number.ok_or_else(|| bad(&format!("not allowed; use {least} to {most}")))?)
            }
            Self::Mtu => {
                let mtu =
                    whole_number(text).filter(|mtu| (256..=4096).contains(mtu) && mtu.is_power_of_two());
                Value::Number(mtu.ok_or_else(|| bad("no RDMA MTU; use 256, 512, 1024, 2048 or 4096"))?)
            }
            Self::Size => Value::Size(text.parse()?),
            Self::Time => {
                let time = humantime::parse_duration(&lower);
                Value::Time(
                    time.map_err(|_| bad("not a time; write it with its unit, like \"500ms\" or \"10s\""))?,
                )
            }
            Self::Address => Value::Address(Address::parse(&lower, 0)?),
            Self::Peer => Value::Address(Address::parse_peer(&lower, 0)?),
            Self::Ports => {
                text.parse().map(|PortRange { first, last }| Value::Text(format!("{first}-{last}")))?
            }
            Self::Devices => {
                let names =
                    devices(text).ok_or_else(|| bad("no list of devices; write it like mlx5_0,mlx5_1"))?;
                return Ok((!names.is_empty()).then_some(Value::List(names)));
            }
            Self::Master => Value::Server(Server::master(text)?),
            Self::Etcd => Value::Server(Server::etcd(text)?),
            Self::Metadata if text.eq_ignore_ascii_case(NO_SERVER) => Value::Text(NO_SERVER.into()),
            Self::Metadata => Value::Server(Server::parse(text)?),
        }))
    }
}

fn is_word(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:".contains(c))
}

/// Also as `8080.0` or `5e3`.
fn whole_number(text: &str) -> Option<u64> {
    let exact = 0.0..=2f64.powi(f64::MANTISSA_DIGITS as i32);
    let decimal = || text.parse().ok().filter(|it: &f64| it.fract() == 0.0 && exact.contains(it));
    text.parse().ok().or_else(|| decimal().map(|number| number as u64))
}

/// SGLang also takes a JSON map from each rank to its devices.
fn devices(text: &str) -> Option<Vec<String>> {
    let mut lists = Vec::new();
    if text.starts_with('{') {
        for pair in json::pairs(text).ok()? {
            let Ok(Written::One(list)) = pair.value else { return None };
            lists.push(list);
        }
    } else {
        lists.push(text.to_owned());
    }
    let mut names = Vec::new();
    for name in lists.iter().flat_map(|list| list.split(',')).map(|name| name.trim().to_owned()) {
        if !["", "auto-discovery"].contains(&name.as_str()) && !names.contains(&name) {
            names.push(name);
        }
    }
    names.iter().all(|name| is_word(name)).then_some(names)
}

impl Value {
    /// As a flag or a variable would hold it, secret or not.
    pub(crate) fn exposed(&self) -> String {
        if let Self::Secret(secret) = self { secret.clone() } else { self.to_string() }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            Self::Secret(_) => f.write_str("(hidden)"),
            Self::Switch(is_on) => is_on.fmt(f),
            Self::Number(number) => number.fmt(f),
            Self::Size(size) if size.to_string().parse() == Ok(*size) => size.fmt(f),
            Self::Size(size) => size.0.fmt(f),
            Self::Time(time) => humantime::format_duration(*time).fmt(f),
            Self::Address(address) => f.write_str(&as_written(address)),
            Self::List(names) => f.write_str(&names.join(",")),
            Self::Server(server) => server.fmt(f),
        }
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.to_string())
    }
}
