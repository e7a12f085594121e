//! Mutual TLS, by rustls.
//!
//! [`Certificates`] are read from a folder, and again whenever its files change. [`TlsTransport`] puts them on every
//! stream of another transport, and the HTTP server takes the same ones.

mod certificates;
mod errors;
mod files;
mod stream;
mod transport;
mod verifier;

pub use certificates::{Certificates, provider};
pub use errors::explain;
pub use files::{Files, folder_from_variable};
pub use transport::TlsTransport;

/// Names the folder with the certificates, and so turns TLS on.
pub const VARIABLE: &str = "KVFERRY_TLS_DIR";
