//! The hello that each end sends first, and the verdict on the other's.

use kvferry_wire::{Error, Hello, Incarnation, Result, Role, VERSIONS};

pub(crate) fn from_dialler(incarnation: Incarnation, lane: u16) -> Hello {
    let (min_version, max_version) = VERSIONS.into_inner();
    Hello {
        min_version,
        max_version,
        capabilities: 0,
        incarnation,
        lane,
        connection: 0,
        addresses: Vec::new(),
    }
}

pub(crate) fn from_listener(
    incarnation: Incarnation,
    role: Role,
    connection: u64,
    addresses: Vec<String>,
) -> Hello {
    Hello { capabilities: role as u64, connection, addresses, ..from_dialler(incarnation, 0) }
}

pub(crate) fn check_version(theirs: &Hello) -> Result<()> {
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
    if wanted.is_in(theirs.capabilities) {
        return Ok(());
    }
    let actual = Role::first_in(theirs.capabilities).map_or("endpoint".to_owned(), |role| role.to_string());
    Err(Error::protocol(format!("it is a kvferry {actual}, not the {wanted}; check the port")))
}
