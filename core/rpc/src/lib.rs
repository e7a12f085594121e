//! Requests and replies between kvferry's endpoints, over any [`Transport`].
//!
//! A [`Connection`] carries one request at a time. So a small call never waits behind a large one, and a
//! call that gives up can reset its connection without disturbing another.
//!
//! - A [`Server`] accepts connections, greets them, and hands their requests to a [`Service`].
//! - With a [`Token`], each end proves that it has it before any request. [`Admission`] says where it is from.
//!   A caller whose token is a [`Tenant`]'s is limited to that tenant's keys.
//! - Requests to a peer queue by [`Priority`].
//! - A [`Peer`] keeps lasting connections to one address, and replaces those that break or whose name has moved.
//! - [`Masters`] finds the master, through an [`Election`] if there are standbys.
//! - An [`Operation`] is what a user asks for. It runs on the user's thread or on a shard, as a [`Call`]
//!   with a deadline. When it ends, all of its I/O has stopped.

mod address;
mod admission;
mod alternates;
mod backoff;
mod call;
mod connection;
mod election;
mod handshake;
mod home;
mod limiter;
mod listening;
mod masters;
mod naming;
mod operation;
mod peer;
mod peers;
mod queue;
mod request;
mod resolver;
mod server;
mod splicing;
mod staging;
mod tenant;
mod token;
mod token_file;
mod transport;
mod watchdog;

pub use address::{Address, default_interface, ip_towards, primary_ip, source_ip};
pub use admission::Admission;
pub use backoff::Backoff;
pub use call::Call;
pub use connection::{Connection, PROGRESS_INTERVAL, printable};
pub use election::{Election, Leader, LeaderState, Term, check_election};
pub use handshake::dialler_hello;
pub use home::expand_home;
pub use limiter::Limiters;
pub use listening::{Listening, PortRange};
pub use masters::{MasterAddress, Masters};
pub use operation::{Operation, Pending, Scope};
pub use peer::Peer;
pub use peers::Peers;
pub use queue::Priority;
pub use request::{LARGE_REQUEST_BYTES, RequestOptions};
pub use resolver::Resolver;
pub use server::{Server, Service, unserved};
pub use tenant::Tenant;
pub use token::{HOW_TO_SET, Side, Token, hex, nonce};
pub use token_file::TokenFile;
pub use transport::{Listener, LocalTransport, Network, Stream, Transport};
