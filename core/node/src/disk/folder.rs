//! A disk's directory. Files with other names are never touched.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use kvferry_shard::Descriptor;
use kvferry_wire::{self as wire, Error, Result};
use rustix::fs::{Access, AtFlags, FlockOperation, Mode, OFlags, flock, openat, unlinkat};
use rustix::io::Errno;

use super::format::Stamp;

const STAMP: &str = "kvferry.stamp";
const NEXT_STAMP: &str = "kvferry.stamp.next";
const STAMP_BYTES: u64 = 4096;
pub(super) const VALUES: &str = "values";
pub(super) const INDEX: &str = "index";
/// A killed process's lock lasts until the kernel has taken down its rings.
const LOCK_WAITS: u32 = 100;
const LOCK_PAUSE: std::time::Duration = std::time::Duration::from_millis(10);

/// It is locked while this lives.
pub(super) struct Folder {
    pub(super) path: PathBuf,
    directory: Descriptor<File>,
}

impl Folder {
    /// Changes nothing in a directory that exists.
    pub(super) fn lock(path: &Path) -> Result<Self> {
        let open = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            rustix::fs::access(path, Access::WRITE_OK)?;
            io::Result::Ok(Self {
                path: fs::canonicalize(path)?,
                directory: Descriptor::new(File::open(path)?),
            })
        };
        let folder = open().map_err(|cause| Error::system("use it as a directory", cause))?;
        for _ in 0..LOCK_WAITS {
            match flock(&*folder.directory, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::WOULDBLOCK) => std::thread::sleep(LOCK_PAUSE),
                outcome => return outcome.map(|()| folder).map_err(|cause| Error::system("lock it", cause)),
            }
        }
        Err(Error::new(
            wire::ErrorKind::InvalidArgument,
            "another node is using it; give each a directory of its own",
        ))
    }

    pub(super) fn stamp(&self) -> Result<Option<Stamp>> {
        let mut bytes = Vec::new();
        match File::open(self.path.join(STAMP))
            .and_then(|file| file.take(STAMP_BYTES).read_to_end(&mut bytes))
        {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::system("read its stamp", cause)),
            _ => Stamp::parse(&bytes),
        }
    }

    /// Call it before making a file, which could not be erased from in another directory.
    pub(super) fn check_in_place(&self) -> io::Result<()> {
        let (locked, named) = (self.directory.metadata()?, fs::metadata(&self.path)?);
        match (locked.dev(), locked.ino()) == (named.dev(), named.ino()) {
            true => Ok(()),
            false => Err(io::Error::other("another directory has taken its place")),
        }
    }

    pub(super) fn set_stamp(&self, stamp: Stamp) -> io::Result<()> {
        self.check_in_place()?;
        let mut file = private().create(true).truncate(true).open(self.path.join(NEXT_STAMP))?;
        file.write_all(stamp.to_text().as_bytes()).and_then(|()| file.sync_data())?;
        fs::rename(self.path.join(NEXT_STAMP), self.path.join(STAMP))?;
        self.directory.sync_all()
    }

    /// Their numbers, the oldest first.
    pub(super) fn segments(&self) -> io::Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for file in fs::read_dir(&self.path)? {
            let path = file?.path();
            let number = path
                .file_stem()
                .and_then(|stem| u64::from_str_radix(stem.to_str()?.strip_prefix("kvferry-")?, 16).ok());
            numbers.extend(
                number.filter(|number| [VALUES, INDEX].iter().any(|kind| self.file(*number, kind) == path)),
            );
        }
        numbers.sort_unstable();
        numbers.dedup();
        Ok(numbers)
    }

    pub(super) fn file(&self, segment: u64, kind: &str) -> PathBuf {
        self.path.join(name(segment, kind))
    }

    /// For erasing. Like a deletion it goes by no path, since a file that is gone must be gone for good.
    pub(super) fn index(&self, segment: u64) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        Ok(openat(&*self.directory, name(segment, INDEX), flags, Mode::empty())?.into())
    }

    fn delete(&self, name: &str) -> io::Result<()> {
        unless_gone(unlinkat(&*self.directory, name, AtFlags::empty()).map_err(Into::into))
    }

    /// With direct I/O, if the file system has that.
    pub(super) fn values(&self, segment: u64, options: &OpenOptions) -> io::Result<File> {
        let path = self.file(segment, VALUES);
        match options.clone().custom_flags(OFlags::DIRECT.bits() as i32).open(&path) {
            Err(cause) if cause.kind() == ErrorKind::InvalidInput => options.open(path),
            outcome => outcome,
        }
    }

    /// On return not even a loss of power brings its entries back.
    pub(super) fn remove_segment(&self, segment: u64) -> io::Result<()> {
        self.delete(&name(segment, INDEX))?;
        self.directory.sync_all()?;
        self.delete(&name(segment, VALUES))
    }

    pub(super) fn empty(&self) -> io::Result<()> {
        self.delete(STAMP)?;
        self.directory.sync_all()?;
        self.segments()?.into_iter().try_for_each(|segment| self.remove_segment(segment))
    }

    pub(super) fn sync_everything(&self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(&*self.directory)?)
    }

    pub(super) fn free_bytes(&self) -> io::Result<u64> {
        Ok(rustix::fs::fstatvfs(&*self.directory).map(|space| space.f_bavail * space.f_frsize)?)
    }
}

fn name(segment: u64, kind: &str) -> String {
    format!("kvferry-{segment:016x}.{kind}")
}

/// For writing. A KV cache gives its prompts away.
pub(super) fn private() -> OpenOptions {
    OpenOptions::new().write(true).mode(0o600).clone()
}

/// Whether the process lacks descriptors or memory, which says nothing against the disk.
pub(super) fn is_shortage(cause: &io::Error) -> bool {
    matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}

pub(super) fn is_full(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

pub(super) fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|cause| if cause.kind() == ErrorKind::NotFound { Ok(()) } else { Err(cause) })
}
