//! Builds the description of a namespace that nodes receive.

use std::rc::Rc;

use wireup_pmi::ProcessMapping;
use wireup_protocol::{
    spawn::{SPAWN_DIRECTIVES, StopPoint},
    tool::URI_PREFIX,
    upcall::{UPCALLS_KEY, UpcallKind},
};
use wireup_types::{JobId, JobSpec, NodeId, ProcMap, Rank, keys};

use crate::{
    channel::{AppSpec, NamespaceSpec},
    environment::Variables,
    placement::Placement,
    plan::LaunchPlan,
};

/// What the namespaces of one job share. The driver fills it from the launcher's process.
pub struct NamespaceBuilder {
    /// A random number. Libraries derive the names of shared files from a namespace's name, so it
    /// must differ between jobs.
    pub name_seed: u64,
    /// The number of names that have been generated.
    pub name_count: u64,
    /// The forwarded part of the launcher's environment.
    pub environment: Rc<Variables>,
    /// The variables that the ranks get unless the user has set them.
    pub defaults: Rc<Variables>,
    pub stdout_is_terminal: bool,
}

impl NamespaceBuilder {
    /// Describes namespace `id` under a new name. `app_starts` holds the first rank of each of
    /// `apps`, and `count_live_ranks` counts a node's ranks of earlier namespaces.
    pub fn build(
        &mut self,
        plan: &LaunchPlan,
        id: JobId,
        apps: Vec<AppSpec>,
        (proc_map, app_starts): (ProcMap, Vec<Rank>),
        count_live_ranks: impl Fn(NodeId) -> u32,
    ) -> NamespaceSpec {
        let uri = format!("{URI_PREFIX}{}", self.format_name(0));
        let mut info = vec![
            (Rank::WILDCARD, keys::SERVER_URI.to_owned(), uri.into()),
            (Rank::WILDCARD, keys::SESSION_ID.to_owned(), (self.name_seed as u32).into()),
            (Rank::WILDCARD, UPCALLS_KEY.to_owned(), UpcallKind::NotifyHost.to_bit().into()),
            (
                Rank::WILDCARD,
                keys::QUERY_SPAWN_SUPPORT.to_owned(),
                SPAWN_DIRECTIVES.join(",").into(),
            ),
            (
                Rank::WILDCARD,
                keys::QUERY_DEBUG_SUPPORT.to_owned(),
                StopPoint::ALL.map(StopPoint::key).join(",").into(),
            ),
        ];
        let app_ends = app_starts.iter().skip(1).map(|rank| rank.0).chain([proc_map.size()]);
        for ((app, start), end) in apps.iter().zip(&app_starts).zip(app_ends) {
            let Some(name) = app.process_set.as_deref() else { continue };
            for key in [keys::PSET_NAME, keys::PSET_NAMES] {
                info.extend((start.0..end).map(|rank| (Rank(rank), key.to_owned(), name.into())));
            }
        }
        if let Some(slot_count) = plan.placement.universe_size {
            let size = slot_count.max(proc_map.size());
            info.push((Rank::WILDCARD, keys::UNIV_SIZE.to_owned(), size.into()));
        }
        let mut defaults = self.defaults.clone();
        if let Some((name, value)) = ProcessMapping::new(&proc_map).get_fallback_variable() {
            Rc::make_mut(&mut defaults).push((name.into(), value.into()));
        }
        NamespaceSpec {
            machine_rank_counts: count_machine_ranks(&plan.placement, &proc_map, count_live_ranks),
            binding: None,
            job: JobSpec { id, namespace: self.generate_name(), proc_map, app_starts, info },
            apps,
            environment: self.environment.clone(),
            defaults,
            stdin_rank: plan.stdin_rank.filter(|_| id == JobId(0)),
            output_format: plan.output.format.clone(),
            stdout_is_terminal: self.stdout_is_terminal,
        }
    }

    fn generate_name(&mut self) -> String {
        self.name_count += 1;
        self.format_name(self.name_count - 1)
    }

    /// Open MPI 5 derives a job ID from `FAMILY@NUMBER`: a 16-bit hash of the family, followed by
    /// the 16-bit number. The IDs of one family are therefore distinct.
    fn format_name(&self, serial: u64) -> String {
        /// Number 0 denotes a launcher's daemons, and the highest two form reserved job IDs.
        const FAMILY_SIZE: u64 = 0xfffd;
        let (family, index) = (serial / FAMILY_SIZE, serial % FAMILY_SIZE);
        format!("wireup-{:016x}@{}", self.name_seed.wrapping_add(family), index + 1)
    }
}

/// Returns, by node, the number of ranks on its machine once the ranks of `proc_map` have started.
fn count_machine_ranks(
    placement: &Placement,
    proc_map: &ProcMap,
    count_live_ranks: impl Fn(NodeId) -> u32,
) -> Vec<u32> {
    let mut counts: Vec<_> =
        (0..placement.nodes.len() as u32).map(NodeId).map(count_live_ranks).collect();
    for (NodeId(node), ranks) in proc_map.split_by_node(0..proc_map.size()) {
        counts[node as usize] += ranks.len() as u32;
    }
    let iter_nodes = || placement.nodes.iter().zip(counts.iter().copied());
    let local_count =
        iter_nodes().filter(|(node, _)| node.is_local()).map(|(_, count)| count).sum();
    iter_nodes().map(|(node, count)| if node.is_local() { local_count } else { count }).collect()
}

#[test]
fn generate_name_starts_a_new_family_before_the_number_overflows() {
    let mut builder = NamespaceBuilder {
        name_seed: 0xab,
        name_count: 0,
        environment: Rc::default(),
        defaults: Rc::default(),
        stdout_is_terminal: false,
    };
    let names: Vec<_> = (0..=0xfffd).map(|_| builder.generate_name()).collect();
    assert_eq!(names[..2], ["wireup-00000000000000ab@1", "wireup-00000000000000ab@2"]);
    assert_eq!(names[0xfffc..], ["wireup-00000000000000ab@65533", "wireup-00000000000000ac@1"]);
}
