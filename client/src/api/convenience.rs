//! Shorthands for the most common PMIx calls, which need no directives.

use wireup_types::{Info, Proc, Rank, Scope, Status, Value, keys};

use super::client::Client;
use crate::{error::Result, pending::Pending};

impl Client {
    /// This process's rank: at least 0 and less than [`size`](Self::size).
    pub fn rank(&self) -> u32 {
        self.me().rank.0
    }

    /// The process with `rank` in the caller's namespace.
    pub fn peer(&self, rank: u32) -> Proc {
        self.me().with_rank(Rank(rank))
    }

    /// The wildcard of the caller's namespace.
    pub fn job(&self) -> Proc {
        self.me().with_rank(Rank::WILDCARD)
    }

    /// Puts `value` with global scope and commits it. To send many values to the agent in one
    /// message, [`put`](Self::put) each and then [`commit`](Self::commit).
    pub fn share(&self, key: &str, value: impl Into<Value>) -> Result<()> {
        self.put(Scope::Global, key, &value.into())?;
        self.commit()
    }

    /// Runs a fence over the caller's namespace.
    pub fn barrier(&self) -> Result<Pending<()>> {
        self.fence(&[], &[])
    }

    /// Runs a fence over the caller's namespace that collects all committed values on this node.
    pub fn exchange(&self) -> Result<Pending<()>> {
        self.fence(&[], &[Info::new(keys::COLLECT_DATA, true)])
    }

    /// Waits for a [`get`](Self::get), and reads its value as a `T`.
    ///
    /// ```
    /// use wireup_client::{Client, ErrorKind, keys};
    ///
    /// let client = Client::alone()?;
    /// client.share("port", 4000_u16)?;
    /// assert_eq!(client.get_as::<u16>(client.me(), "port")?, 4000);
    /// assert_eq!(client.get_as::<usize>(&client.job(), keys::JOB_SIZE)?, 1);
    ///
    /// let too_small = client.get_as::<u8>(client.me(), "port");
    /// assert_eq!(too_small.unwrap_err().kind(), ErrorKind::WrongType);
    /// let missing = client.get_as::<String>(client.me(), "colour");
    /// assert_eq!(missing.unwrap_err().kind(), ErrorKind::NotFound);
    /// # client.finalize()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn get_as<T: TryFrom<Value, Error = Status>>(&self, proc: &Proc, key: &str) -> Result<T> {
        self.get(proc, key, &[])?.wait()?.try_into()
    }
}
