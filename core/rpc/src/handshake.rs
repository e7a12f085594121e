//! The first frames of a connection, and each end's verdict on the other's.
//!
//! ```text
//! dialler                        listener
//! Hello { nonce }        ->
//!                        <-      Challenge { nonce }     these two only
//! Prove { proof }        ->                              with a token
//!                        <-      Hello { proof }
//! ```
//!
//! The dialler proves first, so a stranger gets nothing from a server to try guesses against.

use kvferry_wire::{
    Body, Challenge, Error, ErrorKind, Hello, Incarnation, Message, Prove, Reply, Result, Role, VERSIONS,
};

use crate::token::{HOW_TO_SET, Side, nonce};
use crate::{Admission, Connection, Tenant};

/// The dialler's part. Gives the listener's hello.
pub(crate) async fn dial(
    connection: &mut Connection,
    mut ours: Hello,
    admission: &Admission,
) -> Result<Hello> {
    let Some(token) = admission.token() else { return connection.ask(&ours, &[]).await };
    let our_nonce = nonce();
    ours.nonce.clone_from(&our_nonce);
    ours.tenant = token.tenant().unwrap_or_default().into();
    let Greeting(Some(challenge)) = connection.ask(&ours, &[]).await? else {
        return Err(denied("it has no cluster token, and this process has one"));
    };
    let nonces = [&our_nonce[..], &challenge.nonce];
    let theirs: Hello = connection.ask(&Prove { proof: token.prove(Side::Dialler, nonces) }, &[]).await?;
    match token.accepts(Side::Listener, nonces, &theirs.proof) {
        true => Ok(theirs),
        false => Err(denied("it could not show that it has the cluster token")),
    }
}

/// The listener's first answer: a challenge, or else its hello.
struct Greeting(Option<Challenge>);

impl TryFrom<Message> for Greeting {
    type Error = Message;

    fn try_from(message: Message) -> Result<Self, Message> {
        match message {
            Message::Hello(_) => Ok(Self(None)),
            other => other.try_into().map(Some).map(Self),
        }
    }
}

/// The listener's part, up to its own hello. Gives the dialler's hello, and the proof for the listener's.
pub(crate) async fn answer(
    connection: &mut Connection,
    admission: &Admission,
    role: Role,
) -> Result<(Hello, Vec<u8>)> {
    let theirs: Hello = expect(connection, "a hello").await?;
    check_version(&theirs)?;
    let Some(token) = admission.token() else { return Ok((theirs, Vec::new())) };
    if theirs.nonce.is_empty() {
        return Err(denied("the cluster token is required, and the caller has none"));
    }
    let tenant = Some(theirs.tenant.as_str()).filter(|name| !name.is_empty());
    let derived = match tenant {
        _ if tenant == token.tenant() => None,
        // An engine's memory belongs to no tenant, so only the same token opens it.
        Some(name) if role != Role::Engine => {
            Some(token.for_tenant(name).map_err(|error| denied(&error.to_string()))?)
        }
        _ => return Err(denied("the two ends' tokens are not those of one tenant")),
    };
    let (token, our_nonce) = (derived.as_ref().unwrap_or(token), nonce());
    connection.send(&Challenge { nonce: our_nonce.clone() }, &[]).await?;
    let (Prove { proof }, nonces) = (expect(connection, "a proof").await?, [&theirs.nonce[..], &our_nonce]);
    if !token.accepts(Side::Dialler, nonces, &proof) {
        return Err(denied("the two ends have different cluster tokens"));
    }
    let proof = token.prove(Side::Listener, nonces);
    connection.tenant = tenant.map(Tenant::new);
    Ok((theirs, proof))
}

async fn expect<T: Reply>(connection: &mut Connection, what: &str) -> Result<T> {
    let early = |other: Message| Error::protocol(format!("{} came before {what}", other.name()));
    connection.receive().await?.try_into().map_err(early)
}

fn denied(why: &str) -> Error {
    Error::new(ErrorKind::Denied, format!("{why}; {HOW_TO_SET}"))
}

/// Adds to a refusal where this end has its token from. Other errors stay as they are.
pub(crate) fn with_own_token(error: Error, admission: &Admission) -> Error {
    let text = error.to_string();
    if error.kind() != ErrorKind::Denied || !text.ends_with(HOW_TO_SET) {
        return error;
    }
    denied(&format!("{} ({admission})", text.split("; ").next().unwrap_or_default()))
}

/// Returns the hello of a dialler that has yet to add a nonce. A listener adds its own fields to the same.
pub fn dialler_hello(incarnation: Incarnation, lane: u16) -> Hello {
    let (min_version, max_version) = VERSIONS.into_inner();
    Hello { min_version, max_version, incarnation, lane, ..Hello::default() }
}

fn check_version(theirs: &Hello) -> Result<()> {
    if theirs.min_version <= *VERSIONS.end() && theirs.max_version >= *VERSIONS.start() {
        return Ok(());
    }
    let theirs = theirs.min_version..=theirs.max_version;
    let message =
        format!("the two ends speak protocol versions {theirs:?} and {VERSIONS:?}; upgrade the older");
    Err(Error::protocol(message))
}

pub(crate) fn check_listener(theirs: &Hello, wanted: Role) -> Result<()> {
    check_version(theirs)?;
    if theirs.role == Some(wanted) {
        return Ok(());
    }
    let actual = theirs.role.map_or("endpoint".to_owned(), |role| role.to_string());
    Err(Error::protocol(format!("it is a kvferry {actual}, not the {wanted}; check the port")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_of_another_version_or_role_is_refused() {
        let node = Hello { role: Some(Role::Node), ..dialler_hello(Incarnation(1), 0) };
        assert_eq!(check_listener(&node, Role::Node), Ok(()));
        let refusal = |hello, wanted| check_listener(&hello, wanted).unwrap_err().to_string();
        assert!(refusal(node.clone(), Role::Master).contains("a kvferry node, not the master"));
        let old = Hello { min_version: 1, max_version: 1, ..node };
        assert!(refusal(old, Role::Node).contains("protocol versions 1..=1 and"));
    }
}
