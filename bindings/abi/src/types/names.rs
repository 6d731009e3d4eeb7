//! Keys, namespaces and process names, which C keeps in arrays of a fixed size.

use wireup_client::{Membership, Procs};
use wireup_types::{DataType, MAX_KEY_LEN, MAX_NAME_LEN, Proc, Rank, Status, Value, alloc_check};

use super::{Element, try_with_capacity};
use crate::Result;
use crate::boundary::{read_bounded_str, slice};
use crate::heap::MallocArray;

/// A string in an array of `SIZE` bytes.
#[derive(Clone)]
#[repr(transparent)]
pub struct Name<const SIZE: usize>([u8; SIZE]);

/// A `pmix_key_t`.
pub type Key = Name<{ MAX_KEY_LEN + 1 }>;

/// A `pmix_nspace_t`.
pub type Namespace = Name<{ MAX_NAME_LEN + 1 }>;

impl<const SIZE: usize> Name<SIZE> {
    /// Returns `ERR_BAD_PARAM` if `text` does not fit.
    pub fn new(text: &str) -> Result<Self> {
        if text.len() < SIZE {
            Ok(Self::truncated(text.as_bytes()))
        } else {
            Err(Status::ERR_BAD_PARAM)
        }
    }

    /// Truncates `text` to fit, for the functions that cannot return an error.
    pub fn truncated(text: &[u8]) -> Self {
        let (mut name, length) = (Self::default(), text.len().min(SIZE - 1));
        name.0[..length].copy_from_slice(&text[..length]);
        name
    }

    /// The string, which must be terminated and UTF-8.
    #[inline]
    pub fn as_str(&self) -> Result<&str> {
        // SAFETY: the array has `SIZE` bytes.
        unsafe { read_bounded_str(self.0.as_ptr().cast(), SIZE - 1) }
    }

    /// The bytes, without UTF-8 validation, and truncated if there is no terminator.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the array is longer than the limit.
        &self.0[..unsafe { libc::strnlen(self.0.as_ptr().cast(), SIZE - 1) }]
    }

    /// Compares with `text`, without a search for the terminator or UTF-8 validation.
    #[inline]
    pub fn equals(&self, text: &str) -> bool {
        self.0.starts_with(text.as_bytes()) && self.0.get(text.len()) == Some(&0)
    }
}

impl<const SIZE: usize> Default for Name<SIZE> {
    fn default() -> Self {
        Self([0; SIZE])
    }
}

impl<const SIZE: usize> Element for Name<SIZE> {
    const TYPE: DataType = DataType::PROC_NSPACE;
    const INLINE: bool = false;

    fn convert(&self) -> Result<Value> {
        let text = self.as_str()?;
        Ok(if SIZE == size_of::<Key>() { text.into() } else { Value::Namespace(text.into()) })
    }

    fn from_value(value: &Value) -> Result<Self> {
        Self::new(value.as_str().ok_or(Status::ERR_TYPE_MISMATCH)?)
    }
}

/// A `pmix_proc_t`.
#[derive(Clone)]
#[repr(C)]
pub struct CProc {
    pub nspace: Namespace,
    pub rank: Rank,
}

impl CProc {
    /// Copies `proc` into C's form.
    #[inline]
    pub fn new(proc: &Proc) -> Result<Self> {
        Ok(Self { nspace: Namespace::new(&proc.namespace)?, rank: proc.rank })
    }

    /// Copies this name to a `Proc`.
    pub fn to_proc(&self) -> Result<Proc> {
        self.to_proc_sharing_namespace(None)
    }

    /// Copies `proc`. NULL means `own_proc`, the calling process.
    pub fn to_proc_or_self(proc: Option<&Self>, own_proc: &Proc) -> Result<Proc> {
        proc.map_or_else(
            || Ok(own_proc.clone()),
            |proc| proc.to_proc_sharing_namespace(Some(own_proc)),
        )
    }

    /// As [`Self::to_proc`], but shares the namespace of `similar` if it is the same.
    #[inline]
    fn to_proc_sharing_namespace(&self, similar: Option<&Proc>) -> Result<Proc> {
        match similar {
            Some(other) if self.nspace.equals(&other.namespace) => Ok(other.with_rank(self.rank)),
            _ => Ok(Proc::new(self.nspace.as_str()?, self.rank)),
        }
    }
}

impl Default for CProc {
    fn default() -> Self {
        Self { nspace: Namespace::default(), rank: Rank::UNDEF }
    }
}

impl Element for CProc {
    const TYPE: DataType = DataType::PROC;
    const INLINE: bool = false;

    fn convert(&self) -> Result<Value> {
        self.to_proc().map(Value::Proc)
    }

    fn from_value(value: &Value) -> Result<Self> {
        let Value::Proc(proc) = value else { return Err(Status::ERR_TYPE_MISMATCH) };
        Self::new(proc)
    }
}

/// An array of processes that the client reads in place.
pub struct CProcs<'a> {
    procs: &'a [CProc],
    own_namespace: &'a str,
}

impl<'a> CProcs<'a> {
    /// # Safety
    /// As for [`slice()`].
    pub unsafe fn new(procs: *const CProc, count: usize, own_proc: &'a Proc) -> Result<Self> {
        // SAFETY: the caller's contract.
        Ok(Self { procs: unsafe { slice(procs, count) }?, own_namespace: &own_proc.namespace })
    }
}

impl Procs for CProcs<'_> {
    fn each(&self, mut visit: impl FnMut(&str, Rank) -> Result) -> Result {
        self.procs.iter().try_for_each(|proc| match proc.nspace.equals(self.own_namespace) {
            true => visit(self.own_namespace, proc.rank),
            false => visit(proc.nspace.as_str()?, proc.rank),
        })
    }
}

/// Copies a group's members into C's form.
pub fn write_members(members: &Membership) -> Result<MallocArray<CProc>> {
    let (mut members, count) = (members.iter(), members.len());
    let (mut last_namespace, mut nspace) = (std::ptr::null(), Namespace::default());
    MallocArray::collect((0..count).map(|_| {
        let (namespace, rank) = members.next().ok_or(Status::ERROR)?;
        if last_namespace != namespace.as_ptr() {
            (last_namespace, nspace) = (namespace.as_ptr(), Namespace::new(namespace)?);
        }
        Ok(CProc { nspace: nspace.clone(), rank })
    }))
}

/// Copies an array of processes. Most share their neighbour's namespace, or that of `own_proc`.
///
/// # Safety
/// As for [`slice()`].
pub unsafe fn read_procs(procs: *const CProc, count: usize, own_proc: &Proc) -> Result<Vec<Proc>> {
    // SAFETY: the caller's contract.
    let procs = unsafe { slice(procs, count) }?;
    // In the worst case each process has a different namespace.
    alloc_check::check_available(size_of_val(procs) / 4 * 5)?;
    let mut copies = try_with_capacity(procs.len())?;
    for proc in procs {
        copies.push(proc.to_proc_sharing_namespace(copies.last().or(Some(own_proc)))?);
    }
    Ok(copies)
}
