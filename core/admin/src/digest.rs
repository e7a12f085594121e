//! The cluster token over HTTP: Digest authentication with SHA-256, as in RFC 7616, browsers and `curl --digest`.

use std::collections::BTreeSet;
use std::time::Instant;

use hmac::{Hmac, KeyInit, Mac};
use kvferry_rpc::hex;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

/// It is also the user's name.
const REALM: &str = "kvferry";
const NONCE_SECONDS: u64 = 30;

/// The server's part. A nonce is good for one request, and costs no memory until it has been answered.
pub struct Guard {
    token: String,
    key: String,
    started: Instant,
    /// Each after the second in which it was made.
    used: Mutex<BTreeSet<(u64, String)>>,
}

impl Guard {
    pub fn new(token: &str) -> Self {
        Self { token: token.into(), key: random(), started: Instant::now(), used: Mutex::default() }
    }

    /// `None` if the request is admitted.
    pub fn challenge_for(&self, method: &str, target: &str, authorization: &str) -> Option<String> {
        let expected = response(&self.token, method, target, authorization);
        // Comparing their signatures takes a time that says nothing about them.
        let is_right = self.sign(field(authorization, "response")) == self.sign(&expected);
        if is_right && self.use_nonce(field(authorization, "nonce")) {
            return None;
        }
        let nonce = format!("{}.{}", self.started.elapsed().as_secs(), random());
        let signature = self.sign(&nonce);
        // With `stale`, a browser answers again without asking its user.
        Some(format!(
            r#"Digest realm="{REALM}", qop="auth", algorithm=SHA-256, nonce="{nonce}.{signature}", stale={is_right}"#
        ))
    }

    fn use_nonce(&self, nonce: &str) -> bool {
        let ours = nonce.rsplit_once('.').filter(|(text, signature)| self.sign(text) == *signature);
        let made = ours.and_then(|(text, _)| text.split_once('.')?.0.parse().ok());
        let mut used = self.used.lock();
        let oldest = self.started.elapsed().as_secs().saturating_sub(NONCE_SECONDS);
        *used = used.split_off(&(oldest, String::new()));
        made.is_some_and(|made| made >= oldest && used.insert((made, nonce.into())))
    }

    fn sign(&self, text: &str) -> String {
        let mac = Hmac::<Sha256>::new_from_slice(self.key.as_bytes()).expect("a key may have any length");
        hex(&mac.chain_update(text).finalize().into_bytes())
    }
}

pub fn is_ours(challenge: &str) -> bool {
    field(challenge, "realm") == REALM
}

/// The client's part.
pub fn answer(token: &str, method: &str, target: &str, challenge: &str) -> String {
    let (nonce, cnonce) = (field(challenge, "nonce"), random());
    let header = format!(
        r#"Digest nonce="{nonce}", nc=00000001, cnonce="{cnonce}", username="{REALM}", realm="{REALM}", qop=auth"#
    );
    let response = response(token, method, target, &header);
    format!(r#"{header}, algorithm=SHA-256, response="{response}", uri="{target}""#)
}

fn response(token: &str, method: &str, target: &str, header: &str) -> String {
    let digest = |parts: &[&str]| hex(&Sha256::digest(parts.join(":")));
    let [nonce, count, cnonce] = ["nonce", "nc", "cnonce"].map(|name| field(header, name));
    digest(&[&digest(&[REALM, REALM, token]), nonce, count, cnonce, "auth", &digest(&[method, target])])
}

/// Empty if it is absent.
fn field<'a>(header: &'a str, wanted: &str) -> &'a str {
    let mut rest = header.split_once(' ').unwrap_or_default().1;
    while let Some((name, after)) = rest.split_once('=') {
        let (after, end) = after.strip_prefix('"').map_or((after, ','), |quoted| (quoted, '"'));
        let (value, after) = after.split_once(end).unwrap_or((after, ""));
        if name.trim_matches([' ', ',']).eq_ignore_ascii_case(wanted) {
            return value;
        }
        rest = after;
    }
    ""
}

fn random() -> String {
    hex(&kvferry_rpc::nonce()[..16])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_good_once_and_for_one_request() {
        let (guard, target) = (Guard::new("token"), "/a?keys=b,nonce=c");
        let challenge = guard.challenge_for("GET", target, "").unwrap();
        let is_admitted = |guard: &Guard, method, target, token| {
            guard
                .challenge_for(method, target, &answer(token, "GET", "/a?keys=b,nonce=c", &challenge))
                .is_none()
        };
        assert!(!is_admitted(&guard, "DELETE", target, "token"));
        assert!(!is_admitted(&guard, "GET", "/b", "token"));
        assert!(!is_admitted(&guard, "GET", target, "other"));
        assert!(!is_admitted(&Guard::new("token"), "GET", target, "token"));
        assert_eq!([(); 2].map(|()| is_admitted(&guard, "GET", target, "token")), [true, false]);
    }
}
