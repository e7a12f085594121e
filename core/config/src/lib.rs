//! One typed configuration, from flags, the environment and files, in that order of precedence.
//!
//! [`settings`] is the one table. A [`Setting`] has a type, and the flag, variables and keys that give it.
//! Each source is read into a [`Layer`] of typed values and [`Problem`]s, and a [`Config`] stacks the layers.
//! Every value keeps its [`Origin`], so whatever is said about it can name the line.
//!
//! A file is JSON, in kvferry's keys or either form of `mooncake.json`, or a shell's `export` lines.

mod command;
mod config;
mod exports;
mod json;
mod layer;
mod listing;
mod names;
mod problem;
mod server;
mod setting;
pub mod settings;
mod text;
mod value;

pub use command::{Sources, parse_command};
pub use config::Config;
pub use json::read_json;
pub use layer::{Entry, Environment, Layer};
pub use listing::table;
pub use problem::{Origin, Problem, escaped};
pub use server::{Scheme, Server};
pub use setting::{Reader, Setting};
pub use text::read_text;
pub use value::{Value, parse_switch};
