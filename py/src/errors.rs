//! The core's errors as the exceptions of `kvferry._errors`.

use kvferry_wire::{Error, ErrorKind};
use pyo3::prelude::*;

fn class_name(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::System => "Error",
        ErrorKind::InvalidArgument => "InvalidArgumentError",
        ErrorKind::OutOfRange => "OutOfRangeError",
        ErrorKind::Overlap => "OverlapError",
        ErrorKind::NotFound => "NotFoundError",
        ErrorKind::BufferTooSmall => "BufferTooSmallError",
        ErrorKind::NoSpace => "NoSpaceError",
        ErrorKind::Leased => "LeasedError",
        ErrorKind::Timeout => "DeadlineError",
        ErrorKind::Cancelled => "CancelledError",
        ErrorKind::Unreachable => "UnreachableError",
        ErrorKind::Protocol | ErrorKind::Unsupported => "ProtocolError",
        ErrorKind::AddressInUse => "AddressInUseError",
        ErrorKind::Closed => "ClosedError",
        ErrorKind::Denied => "AuthenticationError",
    }
}

pub(crate) fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    py.import("kvferry._errors")?.call_method1(class_name(error.kind()), (error.to_string(),))
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Error> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| Python::attach(|py| exception(py, &error).map_or_else(|e| e, PyErr::from_value)))
    }
}
