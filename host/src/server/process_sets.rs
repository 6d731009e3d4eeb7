//! The named sets of processes that the resource manager has defined.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use wireup_protocol::upcall::UpcallQuery;
use wireup_types::{Info, JobSpec, Proc, Rank, Status, Value, keys};

use super::Result;

#[derive(Default)]
pub(super) struct ProcessSets(Mutex<BTreeMap<String, Vec<Proc>>>);

impl ProcessSets {
    pub fn define(&self, name: &str, members: Vec<Proc>) {
        self.0.lock().insert(name.into(), members);
    }

    pub fn delete(&self, name: &str) -> Result<Vec<Proc>> {
        self.0.lock().remove(name).ok_or(Status::ERR_NOT_FOUND)
    }

    /// Answers `queries` for a rank that can see `jobs`. The results cover the sets that have a
    /// member in those jobs, and the `PMIX_PSET_NAME` values that the jobs were registered with.
    pub fn query(&self, jobs: &[&JobSpec], queries: &[UpcallQuery]) -> Vec<Info> {
        let is_visible = |proc: &Proc| jobs.iter().any(|job| job.namespace == *proc.namespace);
        let mut sets = self.0.lock().clone();
        sets.retain(|_, members| members.iter().any(is_visible));
        for job in jobs {
            for (rank, _, name) in job.info.iter().filter(|entry| entry.1 == keys::PSET_NAME) {
                let ranks = if *rank == Rank::WILDCARD {
                    0..job.proc_map.size()
                } else {
                    rank.0..rank.0.saturating_add(1)
                };
                let members = ranks.map(|rank| Proc::new(job.namespace.as_str(), Rank(rank)));
                sets.entry(name.as_str().unwrap_or_default().into()).or_default().extend(members);
            }
        }
        let evaluate = |key: &str, qualifiers: &[Info]| -> Option<Value> {
            Some(match key {
                keys::QUERY_NUM_PSETS => sets.len().into(),
                keys::QUERY_PSET_NAMES => {
                    Vec::from_iter(sets.keys().map(String::as_str)).join(",").into()
                }
                _ => sets.get(Info::find(qualifiers, keys::PSET_NAME)?.as_str()?)?.clone().into(),
            })
        };
        // A repeated key is answered once, so that a short query cannot have a huge result.
        let mut results: Vec<(Option<&Value>, Info)> = Vec::new();
        for (key, qualifiers) in
            queries.iter().flat_map(|(keys, info)| keys.iter().map(move |key| (key, info)))
        {
            let is_membership = key == keys::QUERY_PSET_MEMBERSHIP;
            let name = Info::find(qualifiers, keys::PSET_NAME).filter(|_| is_membership);
            let is_known =
                is_membership || [keys::QUERY_NUM_PSETS, keys::QUERY_PSET_NAMES].contains(&&**key);
            if is_known
                && !results.iter().any(|(other, result)| *other == name && result.key == **key)
            {
                results.extend(
                    evaluate(key, qualifiers).map(|value| (name, Info::new(key.clone(), value))),
                );
            }
        }
        results.into_iter().map(|(_, result)| result).collect()
    }
}
