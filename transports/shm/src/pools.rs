//! Handing a node's pool to a client, which maps each pool once however many connections it has.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use kvferry_memory::PoolView;
use kvferry_wire::{Error, Result};
use parking_lot::Mutex;

use crate::files::File;

/// By device, inode and length, since a pool file may have grown. A view keeps its inode from being used again.
#[derive(Default)]
pub(crate) struct Pools(Mutex<HashMap<(u64, u64, i64), Weak<PoolView>>>);

impl Pools {
    pub(crate) fn map(&self, file: &File) -> Result<Arc<PoolView>> {
        let status = rustix::fs::fstat(&**file).map_err(|cause| Error::system("identify its pool", cause))?;
        let inode = (status.st_dev, status.st_ino, status.st_size);
        let mut views = self.0.lock();
        if let Some(view) = views.get(&inode).and_then(Weak::upgrade) {
            return Ok(view);
        }
        let view = Arc::new(PoolView::new(file.as_fd())?);
        views.retain(|_, view| view.strong_count() > 0);
        views.insert(inode, Arc::downgrade(&view));
        Ok(view)
    }
}
