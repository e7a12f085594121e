//! Whom a process serves, as its variables and its token file decide.

use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Once};

use kvferry_wire::{Error, Result};

use crate::{Address, Token, TokenFile, expand_home};

const VARIABLE: &str = "KVFERRY_TOKEN";
const FILE_VARIABLE: &str = "KVFERRY_TOKEN_FILE";

#[derive(Clone)]
pub enum Admission {
    /// Only those who have the same token.
    Token(Arc<Token>),
    /// Anyone, as `KVFERRY_TOKEN=none` asks.
    Open,
    /// There is no token, for this reason, and nobody has asked to do without.
    LoopbackOnly(Arc<str>),
}

impl Admission {
    /// The value of `KVFERRY_TOKEN` that opens a trusted network.
    pub const NO_TOKEN: &str = "none";

    /// What the variables say, or else the user's token file, which is created if there is none.
    pub fn from_env() -> Result<Self> {
        if let Some(admission) = Self::from_variables()? {
            return Ok(admission);
        }
        let Some(file) = TokenFile::of_user() else {
            return Ok(Self::LoopbackOnly("its user has no home folder to keep one in".into()));
        };
        Ok(match file.ensure() {
            Ok(()) => Self::Token(Arc::new(file.read()?)),
            Err(cause) => {
                // The error of a temporary file goes on to name that file.
                let (path, cause) = (file.path().display(), cause.kind());
                Self::LoopbackOnly(format!("{path} cannot be created ({cause})").into())
            }
        })
    }

    /// `None` if neither variable is set.
    pub fn from_variables() -> Result<Option<Self>> {
        let setting = |name| {
            kvferry_shard::variable_os(name).filter(|it| !it.as_encoded_bytes().trim_ascii().is_empty())
        };
        let token = match (setting(VARIABLE), setting(FILE_VARIABLE)) {
            (None, None) => return Ok(None),
            (Some(text), None) if Self::means_no_token(&text.to_string_lossy()) => {
                return Ok(Some(Self::Open));
            }
            (Some(text), None) => Token::parse(text.as_encoded_bytes())
                .map(|token| token.found_in(VARIABLE))
                .map_err(|error| error.during(VARIABLE)),
            (None, Some(path)) => expand_home(path.as_ref())
                .and_then(|path| Token::read(&path))
                .map_err(|error| error.during(format_args!("{FILE_VARIABLE}={path:?}"))),
            (Some(_), Some(_)) => Err(Error::invalid(format!("set {VARIABLE} or {FILE_VARIABLE}, not both"))),
        };
        token.map(|token| Some(Self::Token(Arc::new(token))))
    }

    pub fn means_no_token(text: &str) -> bool {
        text.trim().eq_ignore_ascii_case(Self::NO_TOKEN)
    }

    pub fn token(&self) -> Option<&Token> {
        if let Self::Token(token) = self { Some(token) } else { None }
    }

    /// The tenant to whose keys this process is limited, if its token is a tenant's.
    pub fn tenant(&self) -> Option<&str> {
        self.token()?.tenant()
    }

    /// Fails if a server must not listen at this address. Call it before the first connection is accepted.
    pub fn check_listener(&self, server: impl fmt::Display, address: SocketAddr) -> Result<()> {
        static WARNED: Once = Once::new();
        if address.ip().to_canonical().is_loopback() {
            return Ok(());
        }
        let server = format!("{server} {}", Address::from(address));
        match self {
            Self::Token(_) => {}
            Self::Open => WARNED.call_once(|| {
                tracing::warn!("{server} serves anyone who can reach it, as {VARIABLE}=none asks");
            }),
            Self::LoopbackOnly(why) => {
                return Err(Error::invalid(format!(
                    "{server} cannot listen beyond loopback, since this process has no cluster token: {why}; \
                     set {VARIABLE} or {FILE_VARIABLE}, point XDG_CONFIG_HOME at a writable folder, listen on \
                     127.0.0.1, or set {VARIABLE}=none on a trusted network"
                )));
            }
        }
        Ok(())
    }
}

/// Says where the token is from, and never what it is.
impl fmt::Display for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Token(token) => write!(f, "this process has its token from {}", token.origin),
            Self::Open => write!(f, "this process has {VARIABLE}=none"),
            Self::LoopbackOnly(why) => write!(f, "this process has no token: {why}"),
        }
    }
}
