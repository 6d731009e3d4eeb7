//! Links over loopback TCP.

mod common;
mod tcp;
