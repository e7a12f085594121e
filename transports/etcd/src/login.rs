//! Calls to an etcd that has users. A login gives a token, which is kept until etcd refuses it.

use std::fmt;

use kvferry_shard::variable;
use kvferry_wire::{Error, Result};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::http::Member;
use crate::records::reply;

const USER: &str = "KVFERRY_ETCD_USER";
const PASSWORD: &str = "KVFERRY_ETCD_PASSWORD";
/// etcd's words for a token that has expired, and for one from before a change of its users.
const STALE_TOKEN: [&str; 2] = ["invalid auth token", "revision of auth store is old"];

#[derive(Default)]
pub(crate) struct Login {
    /// The request that logs in, unless no user is set.
    request: Option<String>,
    token: Mutex<Option<String>>,
}

impl Login {
    pub(crate) fn from_env() -> Result<Self> {
        let setting = |name| variable(name).filter(|text| !text.trim().is_empty());
        let request = match (setting(USER), setting(PASSWORD)) {
            (None, None) => None,
            (Some(name), Some(password)) => Some(
                json!({"name": name.trim(), "password": password.trim_end_matches(['\r', '\n'])}).to_string(),
            ),
            _ => return Err(Error::invalid(format!("set both {USER} and {PASSWORD}, or neither"))),
        };
        Ok(Self { request, token: Mutex::default() })
    }

    /// Logs in first if it must. It blocks.
    pub(crate) fn call(&self, member: &Member, method: &str, body: &str) -> Result<Value, String> {
        let Some(request) = &self.request else { return answer(member.post(method, body, None)?) };
        let known = self.token.lock().clone();
        if let Some(token) = known {
            match answer(member.post(method, body, Some(&token))?) {
                Err(why) if STALE_TOKEN.iter().any(|words| why.contains(words)) => {}
                outcome => return outcome,
            }
        }
        let login = answer(member.post("auth/authenticate", request, None)?)?;
        let token = login["token"].as_str().ok_or("its answer to the login has no token")?;
        *self.token.lock() = Some(token.into());
        answer(member.post(method, body, Some(token))?)
    }
}

/// It never shows the password.
impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Login")
    }
}

fn answer((status, text): (u16, Vec<u8>)) -> Result<Value, String> {
    if let Some(reply) = reply(&text) {
        return Ok(reply);
    }
    let start = text[..text.len().min(200)].escape_ascii().to_string();
    let is_about_users = |words| start.contains(words);
    let hint =
        match ["user name is empty", "authentication", "permission denied"].into_iter().any(is_about_users) {
            true => format!("check {USER}, {PASSWORD} and that user's role"),
            false => "is it etcd?".into(),
        };
    Err(format!("it answered with status {status}: \"{start}\"; {hint}"))
}
