//! What all kinds of collective have in common.

use wireup_protocol::collective::{CollectiveResult, Contribution, Signature};
use wireup_types::Status;

use crate::error::Result;

/// This process's part in one collective.
pub struct Collective {
    pub signature: Signature,
    pub contribution: Contribution,
}

/// Returns the status of a fence, connect or destruct that ended with `result`.
pub fn check_result(result: &CollectiveResult, tolerate_lost: bool) -> Result<()> {
    if !result.late.is_empty() {
        Err(Status::ERR_TIMEOUT)
    } else if !result.lost.is_empty() && !tolerate_lost {
        Err(Status::ERR_LOST_CONNECTION)
    } else {
        Ok(())
    }
}
