//! The address of a master or a metadata server, either of which may be a URL.

use std::fmt;

use kvferry_rpc::{Address, check_election};
use kvferry_wire::{Error, MASTER_PORT, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Etcd,
    Http,
    Https,
    Redis,
}

impl Scheme {
    pub fn named(name: &str) -> Option<Self> {
        let all = [Self::Etcd, Self::Http, Self::Https, Self::Redis];
        all.into_iter().find(|scheme| scheme.name().eq_ignore_ascii_case(name.trim()))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::Http => "http",
            Self::Https => "https",
            Self::Redis => "redis",
        }
    }

    fn usual_port(self) -> u16 {
        match self {
            Self::Etcd => 2379,
            Self::Http => 80,
            Self::Https => 443,
            Self::Redis => 6379,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    pub scheme: Option<Scheme>,
    /// At least one. A port is 0 only while there is no scheme to say which is usual.
    pub members: Vec<Address>,
    /// An HTTP server's path, or a cluster's name in etcd, without slashes around it.
    pub path: String,
}

impl Server {
    pub(crate) fn master(text: &str) -> Result<Self> {
        let mut server = Self::parse(text)?;
        match (server.scheme, server.members.as_mut_slice()) {
            (Some(Scheme::Etcd), members) => check_election(members.len(), &server.path)?,
            (None, [only]) if server.path.is_empty() => {
                only.port = if only.port == 0 { MASTER_PORT } else { only.port };
            }
            _ => {
                return Err(Error::invalid(format!(
                    "{text:?} is no master; use host:port or etcd://host:port"
                )));
            }
        }
        Ok(server)
    }

    pub(crate) fn etcd(text: &str) -> Result<Self> {
        let server = Self::parse(&text.replace("http://", ""))?.or_scheme(Scheme::Etcd);
        check_election(server.members.len(), &server.path)?;
        let refusal = || {
            Error::invalid(format!(
                "{text:?} is no plain etcd; use host:port,host:port, and KVFERRY_ETCD_TLS_DIR for TLS"
            ))
        };
        Some(server).filter(|server| server.scheme == Some(Scheme::Etcd)).ok_or_else(refusal)
    }

    pub(crate) fn parse(text: &str) -> Result<Self> {
        if text.contains('@') {
            return Err(Error::invalid("a server's address cannot hold a user or a password; take them out"));
        }
        let (scheme, rest) = match text.split_once("://") {
            None => (None, text.to_owned()),
            Some((name, rest)) => {
                let unknown = || Error::invalid(format!("{name:?} is no scheme; use etcd, http or redis"));
                (Some(Scheme::named(name).ok_or_else(unknown)?), rest.replace(&format!("{name}://"), ""))
            }
        };
        let (members, path) = rest.split_once('/').unwrap_or((&rest, ""));
        let members = members.split([',', ';']).filter(|member| !member.trim().is_empty());
        let members = members.map(|member| Address::parse(&member.to_ascii_lowercase(), 0));
        let members = members.collect::<Result<Vec<_>>>()?;
        if members.is_empty() || members.iter().any(|member| member.host.is_empty()) {
            return Err(Error::invalid(format!("{text:?} lacks a host; write it as host:port")));
        }
        let path = path.trim_matches('/');
        if !path.chars().all(|c| c.is_ascii_alphanumeric() || "-_./%".contains(c)) {
            return Err(Error::invalid(format!("{path:?} is no path; use letters, digits and -_./")));
        }
        let server = Self { scheme: None, members, path: path.to_owned() };
        Ok(scheme.into_iter().fold(server, Self::or_scheme))
    }

    /// With this scheme if it has none, and the usual port wherever it has none.
    pub fn or_scheme(mut self, scheme: Scheme) -> Self {
        let port = self.scheme.get_or_insert(scheme).usual_port();
        self.members.iter_mut().filter(|member| member.port == 0).for_each(|member| member.port = port);
        self
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.scheme.iter().try_for_each(|scheme| write!(f, "{}://", scheme.name()))?;
        f.write_str(&self.members.iter().map(as_written).collect::<Vec<_>>().join(","))?;
        if self.path.is_empty() { Ok(()) } else { write!(f, "/{}", self.path) }
    }
}

/// Without a port that stands for any.
pub(crate) fn as_written(address: &Address) -> String {
    let text = address.to_string();
    text.strip_suffix(":0").filter(|host| !host.is_empty()).unwrap_or(&text).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_etcd_on_which_no_server_would_start_is_refused() {
        for text in ["etcd://a/x/y", "etcd://a/50%", &format!("etcd://{}", "a,".repeat(17))] {
            assert!(Server::master(text).is_err() && Server::etcd(text).is_err(), "{text}");
        }
        assert_eq!(Server::master("etcd://a,b/x.1").unwrap().to_string(), "etcd://a:2379,b:2379/x.1");
    }
}
