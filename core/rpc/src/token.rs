//! The cluster token, the tenants' tokens, and the proofs that show one without giving it away.
//!
//! A tenant's token is its name with a MAC under the cluster token. So every server can check it, and none stores it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use hmac::{Hmac, KeyInit, Mac};
use kvferry_wire::{Error, Result, limits};
use sha2::Sha256;

/// Whoever overhears a handshake can try guesses against it at leisure.
const LEAST_BYTES: usize = 16;
const MOST_BYTES: usize = 4096;
const NONCE_BYTES: usize = 32;
const TENANT_MARK: &str = "kvferry-tenant:";

/// The remedy in every refusal.
pub const HOW_TO_SET: &str = "copy the cluster's token to ~/.config/kvferry/token on the host that lacks it, \
    as `kvferry token | ssh HOST kvferry token --set` does, or give every process the same KVFERRY_TOKEN";

pub struct Token {
    secret: String,
    /// The variable or the file that gave it, for messages.
    pub(crate) origin: String,
}

/// The two ends' proofs differ, so that neither can be played back as the other.
#[derive(Clone, Copy)]
pub enum Side {
    Dialler,
    Listener,
}

impl Token {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(unreadable)?;
        Ok(Self::from_reader(file)?.found_in(&path.to_string_lossy()))
    }

    pub fn from_reader(reader: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        reader.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
        Self::parse(&bytes)
    }

    pub(crate) fn found_in(self, origin: &str) -> Self {
        Self { origin: origin.to_owned(), ..self }
    }

    /// Ignores what editors put around a line.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).map(|text| text.trim_start_matches('\u{feff}').trim());
        let why = match text {
            _ if bytes.len() > MOST_BYTES => format!("the token has more than {MOST_BYTES} bytes"),
            Ok(text) if text.len() < LEAST_BYTES => format!("the token has fewer than {LEAST_BYTES} bytes"),
            Ok(text) if !text.contains(char::is_control) => {
                return Ok(Self { secret: text.into(), origin: "the program".into() });
            }
            _ => "the token is not one line of UTF-8".into(),
        };
        Err(Error::invalid(format!("{why}; make one with `openssl rand -hex 32`")))
    }

    /// Derives the token that opens only this tenant's keys.
    pub fn for_tenant(&self, name: &str) -> Result<Self> {
        if let Some(own) = self.tenant() {
            return Err(Error::invalid(format!(
                "that needs the cluster token, and this one is the tenant {own:?}'s"
            )));
        }
        limits::within(name.len() as u64, limits::TENANT_BYTES, "bytes in the tenant's name")?;
        if name.is_empty() || name.contains(char::is_control) {
            return Err(Error::invalid(format!("{name:?} cannot have a token; a name is one line of text")));
        }
        let mac = self.keyed().chain_update("kvferry tenant\0").chain_update(name).finalize().into_bytes();
        Ok(Self { secret: format!("{TENANT_MARK}{name}:{}", hex(&mac)), origin: self.origin.clone() })
    }

    /// The tenant whose token this is, or `None` for the cluster token.
    pub fn tenant(&self) -> Option<&str> {
        Some(self.secret.strip_prefix(TENANT_MARK)?.rsplit_once(':')?.0)
    }

    /// For the ports that Python serves.
    pub fn secret(&self) -> &str {
        &self.secret
    }

    pub fn prove(&self, side: Side, nonces: [&[u8]; 2]) -> Vec<u8> {
        self.mac(side, nonces).finalize().into_bytes().to_vec()
    }

    /// Takes the same time however much of the proof is right.
    pub fn accepts(&self, side: Side, nonces: [&[u8]; 2], proof: &[u8]) -> bool {
        nonces.iter().all(|nonce| nonce.len() == NONCE_BYTES)
            && self.mac(side, nonces).verify_slice(proof).is_ok()
    }

    fn mac(&self, side: Side, [diallers, listeners]: [&[u8]; 2]) -> Hmac<Sha256> {
        let label = match side {
            Side::Dialler => "kvferry dialler\0",
            Side::Listener => "kvferry listener\0",
        };
        self.keyed().chain_update(label).chain_update(diallers).chain_update(listeners)
    }

    fn keyed(&self) -> Hmac<Sha256> {
        Hmac::new_from_slice(self.secret.as_bytes()).expect("a key may have any length")
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn unreadable(cause: std::io::Error) -> Error {
    Error::invalid(format!("cannot read it: {cause}"))
}

pub fn nonce() -> Vec<u8> {
    let mut nonce = vec![0; NONCE_BYTES];
    getrandom::fill(&mut nonce).expect("the kernel provides random numbers");
    nonce
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_for_one_token_one_side_and_one_pair_of_nonces() {
        let [token, other] =
            [b"0123456789abcdef", b"0123456789abcdeg"].map(|text| Token::parse(text).unwrap());
        let (first, second) = (nonce(), nonce());
        let proof = token.prove(Side::Dialler, [&first, &second]);
        assert!(token.accepts(Side::Dialler, [&first, &second], &proof));
        assert!(!other.accepts(Side::Dialler, [&first, &second], &proof));
        assert!(!token.accepts(Side::Listener, [&first, &second], &proof));
        assert!(!token.accepts(Side::Dialler, [&first, &nonce()], &proof));
        assert!(!token.accepts(Side::Dialler, [&first, &second], &[]));
        let both = [first, second].concat();
        assert!(!token.accepts(Side::Dialler, [&both[..1], &both[1..]], &proof));
    }

    #[test]
    fn a_tenants_token_keeps_its_name_as_text_and_makes_no_other() {
        let cluster = Token::parse(b"0123456789abcdef").unwrap();
        assert_eq!(cluster.tenant(), None);
        for name in ["a", " team: a ", "équipe"] {
            let token = Token::parse(cluster.for_tenant(name).unwrap().secret().as_bytes()).unwrap();
            assert_eq!(token.tenant(), Some(name));
            assert!(token.for_tenant("b").is_err());
        }
        assert!(cluster.for_tenant("").is_err() && cluster.for_tenant("a\nb").is_err());
    }
}
