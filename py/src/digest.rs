//! The cluster token, for the HTTP that Python speaks.

use kvferry_admin::digest;
use pyo3::prelude::*;

#[pyclass(frozen)]
pub(crate) struct Guard(digest::Guard);

#[pymethods]
impl Guard {
    #[new]
    fn new(token: &str) -> Self {
        Self(digest::Guard::new(token))
    }

    /// `None` if the request is admitted.
    fn challenge_for(&self, method: &str, target: &str, authorization: &str) -> Option<String> {
        self.0.challenge_for(method, target, authorization)
    }
}

/// `None` if the challenge is not kvferry's.
#[pyfunction]
pub(crate) fn answer_challenge(token: &str, method: &str, target: &str, challenge: &str) -> Option<String> {
    digest::is_ours(challenge).then(|| digest::answer(token, method, target, challenge))
}
