//! Tests that run whole jobs. They form one test binary because each binary is slow to link.

mod bench;
mod examples;
mod launcher;
mod pmix;
mod python;
mod server;
mod support;
