//! Results as the `mooncake` package returns them, which in Python would take as long as the lookup.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyInt, PyList};

/// A number for each result: `none` for None, and for an error what `code_of` says, asked once for each.
#[pyfunction]
pub(crate) fn to_codes<'py>(
    results: &Bound<'py, PyAny>,
    none: Bound<'py, PyAny>,
    code_of: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyList>> {
    let py = none.py();
    let (known, truths) = (PyDict::new(py), [0, 1].map(|number| PyInt::new(py, number).into_any()));
    let mut codes = Vec::with_capacity(results.len()?);
    for result in results.try_iter()? {
        let result = result?;
        codes.push(if result.is_none() {
            none.clone()
        } else if let Ok(truth) = result.cast_exact::<PyBool>() {
            truths[usize::from(truth.is_true())].clone()
        } else if result.is_instance_of::<PyInt>() {
            result
        } else {
            let code = known.get_item(&result)?.map_or_else(|| code_of.call1((&result,)), Ok)?;
            known.set_item(&result, &code)?;
            code
        });
    }
    PyList::new(py, codes)
}
