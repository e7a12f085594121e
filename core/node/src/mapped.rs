//! Serving reads and writes whose bytes a client on this host copies itself, through its view of the pool.
//!
//! The extents stay held until the client lets go or its connection ends. A frozen writer may wake at any time
//! and carry on, so no timer may free them.

use kvferry_link::Connection;
use kvferry_wire::{Access, Extents, Range, Result, Status};

use crate::offers::with_progress;
use crate::service::{Holdings, Objects, bytes_of, committed, served};
use crate::table::Admission;

impl Holdings {
    pub(crate) async fn serve_mapped(&self, request: &Access, connection: &mut Connection) -> Result<()> {
        connection.neighbour()?;
        let statuses = if request.write {
            let admissions = self.admit(request).await?;
            let objects: Objects = admissions.iter().map(Admission::object).collect();
            // Pages that a client touches first are small, and count against its memory limit.
            with_progress(connection, committed(&admissions)).await?;
            let status = |admission: &Admission| match admission {
                Admission::Write(_) => Status::Ok,
                Admission::Skip(Status::Ok) => Status::Exists,
                Admission::Skip(status) => *status,
            };
            hold(request, &objects, admissions.iter().map(status).collect(), connection).await?;
            self.seal(request, admissions)?
        } else {
            let (objects, statuses) = self.find_or_load(request, connection).await?;
            hold(request, &objects, statuses.clone(), connection).await?;
            statuses
        };
        self.traffic.note(request, &statuses, connection.path());
        connection.send(&served(statuses), &[]).await
    }
}

async fn hold(
    request: &Access,
    objects: &Objects,
    statuses: Vec<Status>,
    connection: &mut Connection,
) -> Result<()> {
    let mut extents: Vec<Range> = Vec::new();
    for part in &request.parts {
        let held = objects[part.value as usize].iter();
        for extent in held.flat_map(|object| object.memory.locate(bytes_of(part))) {
            match extents.last_mut() {
                Some(last) if last.address + last.length == extent.address => last.length += extent.length,
                _ => extents.push(extent),
            }
        }
    }
    connection.hold_until_released(&Extents { statuses, extents }.into()).await
}
