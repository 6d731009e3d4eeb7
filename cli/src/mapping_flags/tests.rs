//! Tests of mapping, ranking and binding, from the flags to each rank's host, CPUs and GPU.
//!
//! Every host is like `four-gpus.xml`. It has two packages of four cores, and core N has the CPUs N
//! and N + 8. GPUs 2 and 3 are in the first package.

use clap::Parser;
use wireup_launcher::hosts::{HostOrigin, parse_list};
use wireup_topology::{
    CpuSet,
    hwloc::{Source, Topology},
};

use super::*;

const MACHINE: &str = include_str!("../../../topology/tests/machines/four-gpus.xml");

#[derive(Parser)]
struct TestArgs {
    /// The rank count of each program.
    #[arg(short)]
    n: Vec<u32>,
    #[arg(short = 'H', default_value = "a:8")]
    hosts: String,
    #[arg(short = 'x')]
    exports: Vec<String>,
    #[command(flatten)]
    mapping: MappingArgs,
}

fn preview_job(xml: &str, flags: &str) -> CliResult<Vec<(String, Assignment)>> {
    let arguments =
        TestArgs::try_parse_from(["wireup"].into_iter().chain(flags.split_whitespace()))?;
    // A scheduler's names are not resolved.
    let mark_allocated = |host| Host { origin: HostOrigin::Scheduler, ..host };
    let hosts = &Vec::from_iter(parse_list(&arguments.hosts)?.into_iter().map(mark_allocated));
    let requirements = &Vec::from_iter(
        (0..arguments.n.len().max(1))
            .map(|app| AppRequirements { rank_count: arguments.n.get(app).copied(), hosts: None }),
    );
    let exports = arguments.exports.iter().filter_map(|export| export.split_once('='));
    let exports = exports.map(|(name, value)| (name.into(), value.into())).collect();
    let apps = &vec![AppContext { exports, ..AppContext::default() }; requirements.len()];
    let options = &arguments.mapping.to_options(apps)?;
    let topologies =
        &TopologySource::Assumed(Topology::load(Source::Xml(xml.as_bytes()))?.machine());
    let request = JobRequest { hosts, requirements, apps, options, topologies };
    let (placement, binding) = request.place()?;
    let assignments = match &binding.policy {
        Some(policy) => request.preview(&placement, policy)?,
        None => vec![Assignment::default(); placement.rank_count() as usize],
    };
    Ok(placement.iter_ranks().map(|(_, host, _)| host.to_owned()).zip(assignments).collect())
}

/// Formats each rank as its host, then its cores, or `t` and its CPUs if those are not whole cores,
/// and then `/` and its GPU. Returns the message of an error instead.
fn format_job(flags: &str) -> String {
    let format_cpus = |cpus: CpuSet| {
        let cores: CpuSet = cpus.iter().map(|cpu| cpu % 8).collect();
        if cpus.len() == 2 * cores.len() { cores.to_string() } else { format!("t{cpus}") }
    };
    let format_rank = |(host, assignment): (String, Assignment)| {
        let gpu = assignment.gpu.map(|gpu| format!("/{}", gpu.id));
        host + &assignment.cpus.map(format_cpus).unwrap_or_default() + &gpu.unwrap_or_default()
    };
    preview_job(MACHINE, flags).map_or_else(
        |error| error.to_string(),
        |ranks| Vec::from_iter(ranks.into_iter().map(format_rank)).join(" "),
    )
}

#[track_caller]
fn check_jobs(defaults: &str, cases: &[(&str, &str)]) {
    let format_case = |flags| format_job(&format!("--mapping-defaults {defaults} {flags}"));
    let results = cases.iter().map(|&(flags, expected)| (flags, expected, format_case(flags)));
    let failures = Vec::from_iter(results.filter(|(_, expected, actual)| expected != actual));
    assert!(failures.is_empty(), "flags, expected, actual: {failures:#?}");
}

#[test]
fn open_mpi_defaults_give_the_map_of_prterun() {
    check_jobs(
        "openmpi",
        &[
            ("-n 3", "a0 a1 a2"),
            ("-H a", "a0 a1 a2 a3 a4 a5 a6 a7"),
            ("-H a,b -n 9", "a0 a1 a2 a3 a4 a5 a6 a7 b0"),
            ("-H a -n 9 --use-hwthread-cpus", "at0 at8 at1 at9 at2 at10 at3 at11 at4"),
            ("-H a:16,b:16 -n 9 --bind-to core", "a0 a1 a2 a3 a4 a5 a6 a7 b0"),
            ("-n 2 --map-by slot", "a0 a1"),
            ("-n 5 --map-by slot", "a0-3 a0-3 a0-3 a0-3 a4-7"),
            ("-n 2 --oversubscribe", "a a"),
            ("-n 3 --map-by package", "a0-3 a0-3 a4-7"),
            ("-n 3 --bind-to l3cache", "a0-1 a2-3 a4-5"),
            ("-n 4 --map-by socket --bind-to core", "a0 a1 a4 a5"),
            ("-n 4 --map-by numa --bind-to core --rank-by slot", "a0 a4 a1 a5"),
            ("-n 3 --map-by hwthread", "at0 at8 at1"),
            ("-n 3 --map-by package:PE=2", "a0-1 a2-3 a4-5"),
            ("-n 2 --map-by slot:PE=3", "a0-2 a4-6"),
            ("-n 2 --map-by slot:PE=3:hwtcpus", "at0-1,8 at2,9-10"),
            ("--cpus-per-proc 4", "a0-3 a4-7"),
            ("-H a:8,b:8 -n 3 --map-by slot:PE=4", "a0-3 a4-7 b0-3"),
            ("-H a:8,b:8 -n 3 --map-by node --bind-to core", "a0 b0 a1"),
            ("-H a:8,b:8 -n 5 --map-by package:span --bind-to core", "a0 a4 b0 b4 a1"),
            ("-H a:8,b:8 --npersocket 1", "a0-3 a4-7 b0-3 b4-7"),
            ("-H a:8,b:8 --pernode", "a0 b0"),
            ("-H a:8,b:8 --map-by ppr:2:node --rank-by node --bind-to core", "a0 b0 a1 b1"),
            ("--map-by ppr:2:package:PE=2", "a0-1 a2-3 a4-5 a6-7"),
            ("--map-by ppr:2:package --rank-by span --bind-to core", "a0 a4 a1 a5"),
            ("-n 2 --cpu-set 1,3 --bind-to core", "a1,3 a1,3"),
            ("--map-by pe-list=3,1,2:ordered", "a3 a1 a2"),
            ("-H a:9 --map-by slot --bind-to core:overload-allowed", "a0 a1 a2 a3 a4 a5 a6 a7 a0"),
            ("-H a:9 --map-by slot", "a a a a a a a a a"),
            ("-n 1 -n 2 --map-by package --bind-to core", "a0 a1 a4"),
        ],
    );
}

#[test]
fn hydra_defaults_repeat_the_hosts_and_keep_the_order_of_mapping() {
    check_jobs(
        "hydra",
        &[
            ("-H a,b -n 4", "a b a b"),
            ("-H a:2,b:1,a:1 -n 6", "a a b a a a"),
            ("-H a,b -n 5 --ppn 2", "a a b b a"),
            ("-H a:2,b:2 -n 3 -n 2", "a a b b a"),
            ("-n 3 --bind-to core:3", "a0-2 a3-5 a0,6-7"),
            ("-n 3 --bind-to socket", "a0-3 a4-7 a0-3"),
            ("-n 4 --map-by socket --bind-to core", "a0 a4 a1 a5"),
            ("-n 5 --bind-to user:0+8,,2-3x2", "a0 a at2-3 at2-3 a"),
        ],
    );
}

#[test]
fn wireup_defaults_bind_only_on_request() {
    check_jobs(
        "wireup",
        &[
            ("-n 2", "a a"),
            ("-n 3 --bind-to package", "a0-3 a4-7 a0-3"),
            ("-H a -n 9 --bind-to core", "a0 a1 a2 a3 a4 a5 a6 a7 a0"),
            ("-H a,b -N 2 --bind-to numa", "a0-3 a4-7 b0-3 b4-7"),
            ("-n 2 --map-by core:PE=2", "a0-1 a2-3"),
            ("-n 1 --cpus-per-rank 6", "a0-5"),
            ("-n 2 --cpu-list 2-5", "a2-5 a2-5"),
            ("-n 2 --cpu-list 2-5 --bind-to core", "a2 a3"),
            ("-H localhost:2,b:2 --map-by :nolocal", "b b"),
            ("-H a,b,a,c --map-by seq -n 3", "a b a"),
            ("-H a:1,b:1 -n 5 --map-by l3cache:oversubscribe --bind-to none", "a a a b b"),
        ],
    );
}

#[test]
fn openmp_binding_gives_each_rank_its_own_cpus() {
    check_jobs(
        "wireup",
        &[
            ("-n 2 -x OMP_PROC_BIND=spread", "a0-3 a4-7"),
            ("-n 1 -n 2 -x OMP_PLACES=cores", "a0-1 a2-3 a4-5"),
            ("-H a -n 9 -x OMP_PLACES=threads", "at0 at8 at1 at9 at2 at10 at3 at11 at4"),
            ("-n 3 -x OMP_PLACES=cores --map-by package", "a0-1 a2-3 a4-7"),
            ("-n 2 -x OMP_PLACES=cores -x OMP_PROC_BIND=FALSE", "a a"),
            ("-n 2 -x OMP_PLACES=cores --bind-to none", "a a"),
        ],
    );
}

#[test]
fn nearest_gpu_divides_the_cores_near_each_gpu() {
    check_jobs(
        "wireup",
        &[
            ("--nearest-gpu", "a4-5/0 a6-7/1 a0-1/2 a2-3/3"),
            ("--nearest-gpu -n 1", "a4-7/0"),
            ("--nearest-gpu -n 8", "a4/0 a5/0 a6/1 a7/1 a0/2 a1/2 a2/3 a3/3"),
            ("--nearest-gpu -H a:8,b:8 -n 5", "a4-5/0 a6-7/1 a0-1/2 a2-3/3 b4-7/0"),
            ("--map-by ppr:2:gpu -n 4", "a4/0 a5/0 a6/1 a7/1"),
            ("--map-by gpu:PE=1 -n 3", "a4/0 a5/1 a0/2"),
            ("--nearest-gpu --map-by ppr:1:l3cache", "a0-1/2 a2-3/3 a4-5/0 a6-7/1"),
            ("--nearest-gpu -n 2 --bind-to none", "a/0 a/1"),
            ("--nearest-gpu -n 2 --cpu-list 0-3", "a0-1/2 a2-3/3"),
            ("--nearest-gpu -x CUDA_VISIBLE_DEVICES=3,0,9,1", "a0-3/3 a4-7/0"),
            ("--nearest-gpu -x CUDA_VISIBLE_DEVICES=MIG-x,MIG-y", "a0-3/MIG-x a4-7/MIG-y"),
        ],
    );
}

#[test]
fn nearest_gpu_sets_the_variables_of_the_vendor_and_the_adapter() {
    let format_variables = |vendor_id: &str, exports: &str, rank: usize| {
        let ranks =
            preview_job(&MACHINE.replace("10de", vendor_id), &format!("--nearest-gpu {exports}"));
        let variables = ranks.unwrap().swap_remove(rank).1.gpu.unwrap().variables;
        Vec::from_iter(variables.iter().map(|(name, value)| format!("{name}={value}"))).join(" ")
    };
    // The adapter beside GPU 1 is down, and the one beside GPU 3 is active on its second port.
    assert_eq!(
        format_variables("10de", "", 1),
        "CUDA_VISIBLE_DEVICES=1 CUDA_DEVICE_ORDER=PCI_BUS_ID UCX_NET_DEVICES=mlx5_2:1 \
         NCCL_IB_HCA==mlx5_2:1 FI_VERBS_DEVICE_NAME=mlx5_2"
    );
    assert_eq!(
        format_variables("10de", "-x CUDA_VISIBLE_DEVICES=3 -x NCCL_IB_HCA=mlx5", 0),
        "CUDA_VISIBLE_DEVICES=3 UCX_NET_DEVICES=mlx5_1:2 FI_VERBS_DEVICE_NAME=mlx5_1"
    );
    for (vendor_id, exports, expected) in [
        ("1002", "", "ROCR_VISIBLE_DEVICES=1 UCX"),
        (
            "1002",
            "-x ROCR_VISIBLE_DEVICES=1,2,3 -x HIP_VISIBLE_DEVICES=0,2",
            "ROCR_VISIBLE_DEVICES=3 HIP_VISIBLE_DEVICES=0 UCX",
        ),
        (
            "1002",
            "-x ROCR_VISIBLE_DEVICES=2,3 -x CUDA_VISIBLE_DEVICES=2,3",
            "ROCR_VISIBLE_DEVICES=3 CUDA_VISIBLE_DEVICES=0 UCX",
        ),
        ("8086", "", "ZE_AFFINITY_MASK=1 ZE_ENABLE_PCI_ID_DEVICE_ORDER=1 ZE_FLAT"),
        ("8086", "-x ZE_AFFINITY_MASK=2.0,2.1", "ZE_AFFINITY_MASK=2.1 UCX"),
    ] {
        let actual = format_variables(vendor_id, exports, 1);
        assert!(actual.starts_with(expected), "{exports}: {actual}");
    }
}

#[test]
fn rankfile_gives_the_host_and_the_cores_of_each_rank() {
    let path = std::env::temp_dir().join(format!("wireup-rankfile-{}", std::process::id()));
    for (text, expected) in [
        ("rank 1=a slot=1:0-1\nrank 0=b slot=3,5\nrank 2=+n1 slot=P1", "b3,5 a4-5 b4-7"),
        ("\u{feff}# ranks\r\n\r\n RANK 0 = B  Slot = 0:* # all\r\nrank\t1=a\r\n", "b0-3 a"),
        ("rank 0=a slot=0:1;1:1", "a1,5"),
        (
            "rank 0=a slot=8",
            "there is no core 8: the job may use 8 of them, which are numbered from 0",
        ),
        ("rank 0=a\nrank 0=b", "line 2: rank 0 is listed twice"),
        ("rank 1=a slot=0", "rank 0 is not listed"),
        ("rank 0=a slot=x", "line 1: expected indices such as 0-3,8, but found \"x\""),
        ("rank 0=+n2", "out of range for a list of 2"),
        ("a slots=2", "line 1: expected `rank N=HOST slot=LIST`"),
    ] {
        std::fs::write(&path, text).unwrap();
        let actual = format_job(&format!("-H a,b --rankfile {}", path.display()));
        assert!(actual.ends_with(expected), "{text}: {actual}");
    }
    std::fs::remove_file(path).unwrap();
}

#[test]
fn impossible_mapping_names_its_cause() {
    for (flags, expected) in [
        ("--map-by board", "\"board\" is not supported"),
        ("--map-by core:PE=0", "a count from 1"),
        ("--map-by ppr:2", "expected node, a level"),
        ("--map-by rankfile", "rankfile:file=PATH"),
        ("--bind-to core:sideways", "\"sideways\" is not supported"),
        ("--cpus-per-rank 2 --bind-to package", "PE=N needs"),
        ("--map-by :ordered", "needs a CPU list"),
        ("--map-by l2cache", "no L2"),
        ("-n 1 --map-by l3cache:PE=3", "each rank needs 3 cores"),
        ("-n 5 --cpus-per-rank 2", "only 4 of 5 ranks fit"),
        ("-n 5 --npersocket 2", "-N or ppr allows 4"),
        ("-n 1 --cpu-list 7-8", "there is no core 8"),
        ("-n 1 --bind-to user:16", "CPUs 16 are not all among CPUs 0-15"),
        ("-n 2 --map-by seq", "has entries for 1"),
        ("--nearest-gpu -x CUDA_VISIBLE_DEVICES=", "no GPU is visible"),
        ("--mapping-defaults openmpi -H a -n 9", "9 ranks in 8 free slots"),
        ("--mapping-defaults openmpi -H a:9 --bind-to core", ":overload-allowed"),
    ] {
        let actual = format_job(flags);
        assert!(actual.contains(expected), "{flags}: {actual}");
    }
}
