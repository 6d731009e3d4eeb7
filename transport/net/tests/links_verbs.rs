//! Links over a real verbs device. `hw-tests/suite` runs these tests, one at a time.

mod common;
mod verbs;
