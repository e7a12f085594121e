//! The PEM files of a folder of certificates. They have the names that Kubernetes gives them.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use kvferry_rpc::expand_home;
use kvferry_shard::variable_os;
use kvferry_wire::{Error, Result};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

const AUTHORITIES: &str = "ca.crt";
const CHAIN: &str = "tls.crt";
const KEY: &str = "tls.key";
/// A bundle of every public authority has about 200 KiB.
const MOST_BYTES: u64 = 1 << 20;

/// `None` if the variable is not set.
pub fn folder_from_variable(name: &str) -> Result<Option<PathBuf>> {
    let setting = variable_os(name).filter(|it| !it.as_encoded_bytes().trim_ascii().is_empty());
    setting.map(|path| expand_home(path.as_ref()).map_err(|error| error.during(name))).transpose()
}

#[derive(PartialEq)]
pub struct Files {
    pub authorities: Vec<CertificateDer<'static>>,
    /// This end's chain and key, unless the folder has neither.
    pub identity: Option<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)>,
}

impl Files {
    pub fn read(folder: &Path) -> Result<Self> {
        let authorities = certificates(&folder.join(AUTHORITIES))?;
        let (chain, key) = (folder.join(CHAIN), folder.join(KEY));
        if !chain.exists() && !key.exists() {
            return Ok(Self { authorities, identity: None });
        }
        let no_key =
            |cause| Error::invalid(format!("{key:?} has no private key in PEM without a password: {cause}"));
        let identity = (certificates(&chain)?, PrivateKeyDer::from_pem_slice(&read(&key)?).map_err(no_key)?);
        Ok(Self { authorities, identity: Some(identity) })
    }

    /// The key's PEM, for a library that parses it itself.
    pub fn key_text(folder: &Path) -> Result<Vec<u8>> {
        read(&folder.join(KEY))
    }

    pub(crate) fn lacks_identity(folder: &Path) -> Error {
        Error::invalid(format!("{folder:?} needs {CHAIN} and {KEY} beside {AUTHORITIES}"))
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_slice_iter(&read(path)?).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(Error::invalid(format!("{path:?} has no certificate in PEM"))),
        found => found.map_err(|cause| Error::invalid(format!("{path:?} is damaged: {cause}"))),
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let unreadable = |cause: io::Error| Error::invalid(format!("cannot read {path:?}: {cause}"));
    File::open(path)
        .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes))
        .map_err(unreadable)?;
    if bytes.len() as u64 > MOST_BYTES {
        return Err(Error::invalid(format!("{path:?} has more than {MOST_BYTES} bytes")));
    }
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}
