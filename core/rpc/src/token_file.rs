//! The token file in the user's configuration folder, which is used when no variable gives a token.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown, lchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use kvferry_shard::warn_throttled;
use kvferry_wire::{Error, Result};
use nix::unistd::Uid;
use tempfile::NamedTempFile;

use crate::home::{expand_home, own_home};
use crate::token::hex;
use crate::{Token, nonce};

/// An NFS client may remember for a moment that a file was missing, after another host has created it.
const VISIBILITY_WAITS: u32 = 50;
const VISIBILITY_PAUSE: Duration = Duration::from_millis(100);

pub struct TokenFile {
    path: PathBuf,
}

impl TokenFile {
    /// `kvferry/token` in `XDG_CONFIG_HOME`, or else in `~/.config`. `None` if the user has no home.
    pub fn of_user() -> Option<Self> {
        let named = std::env::var_os("XDG_CONFIG_HOME").and_then(|folder| expand_home(folder.as_ref()).ok());
        let folder = named.filter(|it| it.is_absolute()).or_else(|| Some(own_home()?.join(".config")))?;
        Some(Self { path: folder.join("kvferry/token") })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Creates the file with a random token unless it exists.
    ///
    /// It appears whole or not at all. Of several processes that start together one wins, and all read its token.
    pub(crate) fn ensure(&self) -> io::Result<()> {
        if self.path.symlink_metadata().is_ok() {
            return Ok(());
        }
        match self.draft(&hex(&nonce()))?.persist_noclobber(&self.path) {
            Ok(_) => tracing::info!("created the cluster token in {}", self.path.display()),
            Err(lost) if lost.error.kind() == io::ErrorKind::AlreadyExists => self.await_visible(),
            Err(failed) => return Err(failed.error),
        }
        Ok(())
    }

    fn await_visible(&self) {
        for _ in 0..VISIBILITY_WAITS {
            if self.path.symlink_metadata().is_ok() {
                return;
            }
            std::thread::sleep(VISIBILITY_PAUSE);
        }
    }

    /// A damaged file is never replaced unasked, since other hosts may hold the token that it had.
    pub(crate) fn read(&self) -> Result<Token> {
        let token = Token::read(&self.path).map_err(|error| {
            let error = error.to_string();
            let (path, why) = (self.path.display(), error.split("; ").next().unwrap_or_default());
            let remedy = "copy the cluster's token there, or delete the file to have a new token made";
            Error::invalid(format!("{path}: {why}; {remedy}"))
        })?;
        self.hide_from_others();
        Ok(token)
    }

    /// A copy that was made with `>` or an editor is readable by all. Access for a group is taken as meant.
    fn hide_from_others(&self) {
        if !self.path.metadata().is_ok_and(|file| file.mode() & 0o006 != 0) {
            return;
        }
        let path = self.path.display();
        match fs::set_permissions(&self.path, Permissions::from_mode(0o600)) {
            Ok(()) => {
                warn_throttled!("every user had access to the cluster token in {path}; its mode is now 600")
            }
            Err(cause) => {
                warn_throttled!(
                    "every user has access to the cluster token in {path} ({cause}); give it mode 600"
                )
            }
        }
    }

    /// Replaces the token in one step. Processes that are running keep the old one.
    pub fn replace(&self, token: &Token) -> Result<()> {
        let replaced = self.draft(token.secret()).and_then(|draft| Ok(draft.persist(&self.path)?));
        replaced.map(drop).map_err(|cause| Error::system(&format!("write {}", self.path.display()), cause))
    }

    /// Writes a temporary file of mode 600 beside the token's, and creates the folders that it needs.
    fn draft(&self, secret: &str) -> io::Result<NamedTempFile> {
        let folder = self.path.parent().expect("the path ends in kvferry/token");
        let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut draft = NamedTempFile::new_in(folder)?;
        // Under `sudo -E`, or in a container that mounts the home, root must not lock its owner out.
        if Uid::effective().is_root()
            && let Some(Ok(home)) = folder.ancestors().map(Path::metadata).find(is_another_users)
        {
            let (user, group) = (Some(home.uid()), Some(home.gid()));
            // Root can still use the token where it may not give files away.
            missing.iter().for_each(|folder| _ = lchown(folder, user, group));
            _ = fchown(draft.as_file(), user, group);
        }
        writeln!(draft, "{secret}")?;
        draft.as_file().sync_all()?;
        Ok(draft)
    }
}

fn is_another_users(folder: &io::Result<fs::Metadata>) -> bool {
    folder.as_ref().is_ok_and(|folder| folder.uid() != 0)
}
