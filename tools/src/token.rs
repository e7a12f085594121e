//! `kvferry token`.

use std::io::{IsTerminal, Write};

use anyhow::{Context, Result, bail};
use kvferry_rpc::{Admission, Token, TokenFile};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Read the cluster's token from standard input, and save it as this user's
    #[arg(long)]
    set: bool,
    /// Print the token that opens only this tenant's keys
    #[arg(long, conflicts_with = "set")]
    tenant: Option<String>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    if arguments.set { save() } else { print(arguments.tenant.as_deref()) }
}

fn print(tenant: Option<&str>) -> Result<()> {
    let missing = TokenFile::of_user().filter(|file| !file.path().exists());
    let admission = Admission::from_env()?;
    if let Some(file) = missing.filter(|file| file.path().exists()) {
        eprintln!(
            "warning: this token is new, in {}; a cluster that is running has another",
            file.path().display()
        );
    }
    let derived = admission.token().zip(tenant).map(|(token, name)| token.for_tenant(name)).transpose()?;
    let value = match &admission {
        Admission::Token(token) => derived.as_ref().unwrap_or(token).secret(),
        Admission::Open if tenant.is_some() => {
            bail!("a tenant's token is made from the cluster token, and {admission}")
        }
        // What is printed is always the value of `KVFERRY_TOKEN` with which another process can join this one.
        Admission::Open => Admission::NO_TOKEN,
        Admission::LoopbackOnly(_) => {
            bail!("{admission}; point XDG_CONFIG_HOME at a writable folder, or set KVFERRY_TOKEN")
        }
    };
    writeln!(std::io::stdout(), "{value}").context("cannot print it")
}

fn save() -> Result<()> {
    let file = TokenFile::of_user().context("this user has no home folder; set HOME or XDG_CONFIG_HOME")?;
    if std::io::stdin().is_terminal() {
        eprintln!("paste the token, and then press Enter and Ctrl-D");
    }
    file.replace(&Token::from_reader(std::io::stdin()).context("standard input")?)?;
    eprintln!("saved the token in {}; restart the processes that had another", file.path().display());
    if let Ok(Some(overriding)) = Admission::from_variables() {
        eprintln!("warning: the file is not read while {overriding}");
    }
    Ok(())
}
