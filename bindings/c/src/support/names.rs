//! Loading and comparing keys, namespaces and process names. None of these functions returns a
//! status, so NULL is treated as the empty string and a string that is too long is truncated.

use wireup_types::{MAX_KEY_LEN, MAX_NAME_LEN, Rank, keys};

use crate::boundary::{Out, Str, guard_or};
use crate::types::{CProc, Key, Namespace};

/// An empty namespace is a wildcard.
fn namespaces_match(a: &[u8], b: &[u8]) -> bool {
    a.is_empty() || b.is_empty() || a == b
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Load_key(key: Out<Key>, text: Str) {
    key.set_optional(Key::truncated(text.prefix(MAX_KEY_LEN)));
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Check_key(a: Str, b: Str) -> bool {
    a.prefix(MAX_KEY_LEN) == b.prefix(MAX_KEY_LEN)
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Check_reserved_key(key: Str) -> bool {
    key.key().is_ok_and(keys::is_reserved)
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Load_nspace(namespace: Out<Namespace>, text: Str) {
    namespace.set_optional(Namespace::truncated(text.prefix(MAX_NAME_LEN)));
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Check_nspace(a: Str, b: Str) -> bool {
    namespaces_match(a.prefix(MAX_NAME_LEN), b.prefix(MAX_NAME_LEN))
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Nspace_invalid(namespace: Str) -> bool {
    namespace.prefix(1).is_empty()
}

/// Writes `cluster:job` to `joined`, or the empty string if that does not fit.
#[unsafe(no_mangle)]
extern "C" fn PMIx_Multicluster_nspace_construct(joined: Out<Namespace>, cluster: Str, job: Str) {
    let parts = [cluster.prefix(MAX_NAME_LEN), job.prefix(MAX_NAME_LEN)];
    let text = guard_or(Vec::new(), || Ok(parts.join(&b':')));
    joined.set_optional(Namespace::truncated(if text.len() <= MAX_NAME_LEN { &text } else { &[] }));
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Multicluster_nspace_parse(
    joined: Str,
    cluster: Out<Namespace>,
    job: Out<Namespace>,
) {
    let mut parts = joined.prefix(MAX_NAME_LEN).splitn(2, |&byte| byte == b':');
    let [first, second] = [(); 2].map(|()| Namespace::truncated(parts.next().unwrap_or_default()));
    cluster.set_optional(first);
    job.set_optional(second);
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Load_procid(proc: Out<CProc>, namespace: Str, rank: Rank) {
    proc.set_optional(CProc { nspace: Namespace::truncated(namespace.prefix(MAX_NAME_LEN)), rank });
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Proc_load(proc: Out<CProc>, namespace: Str, rank: Rank) {
    PMIx_Load_procid(proc, namespace, rank);
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Xfer_procid(target: Out<CProc>, source: Option<&CProc>) {
    target.set_optional(source.cloned().unwrap_or_default());
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Check_procid(a: Option<&CProc>, b: Option<&CProc>) -> bool {
    a.zip(b).is_some_and(|(a, b)| {
        namespaces_match(a.nspace.bytes(), b.nspace.bytes()) && PMIx_Check_rank(a.rank, b.rank)
    })
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Procid_invalid(proc: Option<&CProc>) -> bool {
    proc.is_none_or(|proc| proc.nspace.bytes().is_empty() || proc.rank == Rank::INVALID)
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Check_rank(a: Rank, b: Rank) -> bool {
    a == b || a == Rank::WILDCARD || b == Rank::WILDCARD
}

#[unsafe(no_mangle)]
extern "C" fn PMIx_Rank_valid(rank: Rank) -> bool {
    rank.is_valid()
}
