//! Tests distances, localities and NIC affinities on the synthetic machines in
//! `machines/`.

use wireup_topology::{
    CpuSet, DeviceTypes, Filter, Locality, Machine, Route,
    hwloc::{Source, Topology},
};

fn load_machine(name: &str) -> Machine {
    let file = format!("{}/tests/machines/{name}.xml", env!("CARGO_MANIFEST_DIR"));
    Topology::load(Source::Xml(&std::fs::read(file).unwrap())).unwrap().machine()
}

fn parse_cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

fn filter_by_type(types: DeviceTypes) -> Filter {
    Filter { types: Some(types), ..Filter::default() }
}

/// Formats the device distances of machine `name`, such as `mlx5_0 4-9, mlx5_1 4-4`.
fn format_distances(name: &str, list: &str, filter: &Filter) -> String {
    let distances = load_machine(name).distances(&parse_cpus(list), filter, "n0").unwrap();
    let distances = distances
        .iter()
        .map(|distance| format!("{} {}-{}", distance.name, distance.min, distance.max));
    Vec::from_iter(distances).join(", ")
}

#[test]
fn distances_are_smallest_to_adapters_of_the_same_socket() {
    let distances_from =
        |list| format_distances("two-sockets", list, &filter_by_type(DeviceTypes::OPENFABRICS));
    assert_eq!(distances_from("5"), "mlx5_0 4-4, mlx5_1 4-4, mlx5_2 9-9, mlx5_3 9-9");
    assert_eq!(distances_from("2-3,6"), "mlx5_0 9-9, mlx5_1 9-9, mlx5_2 4-4, mlx5_3 4-4");
    for spanning_list in ["1-2", "0-7", "0-", ""] {
        assert_eq!(distances_from(spanning_list), "mlx5_0 4-9, mlx5_1 4-9, mlx5_2 4-9, mlx5_3 4-9");
    }
    assert_eq!(
        load_machine("two-sockets").distances(&parse_cpus("8"), &Filter::default(), "n0"),
        None
    );
}

#[test]
fn distances_and_locality_distinguish_the_halves_of_a_split_package() {
    let distances_from = |list| format_distances("split-l3", list, &Filter::default());
    assert_eq!(
        [distances_from("0"), distances_from("3"), distances_from("1-2")],
        ["mlx5_0 5-5", "mlx5_0 4-4", "mlx5_0 4-5"]
    );
    let machine = load_machine("split-l3");
    let (first, second) = (machine.locality(&parse_cpus("2")), machine.locality(&parse_cpus("3")));
    assert_eq!(first, "SK0:L32:CR2:HT2:NM1");
    assert_eq!(Locality::between(&first, &format!("hwloc:{second}")), Some(Locality(0x4060)));
    assert_eq!(Locality::between(&first, "XX0"), None);
}

#[test]
fn distances_include_devices_with_zero_or_missing_addresses() {
    let distances =
        load_machine("zero-guids").distances(&parse_cpus("0"), &Filter::default(), "n0").unwrap();
    let zeros = "fab://0000:0000:0000:0000::0000:0000:0000:0000";
    let uuids = Vec::from_iter(distances.into_iter().map(|distance| distance.uuid));
    assert_eq!(uuids, ["dev://n0::tun0", zeros, zeros, "dev://n0::nameless_0"]);
}

#[test]
fn distances_are_empty_without_devices() {
    assert_eq!(format_distances("no-devices", "", &Filter::default()), "");
}

#[test]
fn filter_selects_by_type_name_and_uuid() {
    let select = |filter| format_distances("two-sockets", "0", &filter);
    assert_eq!(select(filter_by_type(DeviceTypes::GPU)), "renderD128 4-4, nvml0 4-4, cuda1 9-9");
    assert_eq!(select(filter_by_type(DeviceTypes::COPROCESSOR)), "cuda1 9-9, cuda0 4-4");
    assert_eq!(select(filter_by_type(DeviceTypes::BLOCK)), "nvme0n1 4-4");
    let ids = ["MLX5_1", "ipv4://02:00:00:00:00:01", "gpu://n0::nvml0"].map(String::from).into();
    assert_eq!(select(Filter { types: None, ids }), "nvml0 4-4, eth0 9-9, mlx5_1 4-4");
}

#[test]
fn nic_affinities_prefer_the_nearest_adapter_that_is_up() {
    let machine = load_machine("two-sockets");
    let affinities = machine.nic_affinities().into_iter().map(|affinity| {
        let (adapter, route) = affinity.adapter.unwrap();
        (&*affinity.gpu.name, &*adapter.name, route)
    });
    let expected = [("nvml0", "mlx5_1", Route::Switch), ("cuda1", "mlx5_3", Route::Numa)];
    assert_eq!(Vec::from_iter(affinities), expected);
}

#[test]
fn from_pmix_rejects_invalid_cpu_lists() {
    assert_eq!(parse_cpus("8,0-2,3").to_pmix(), "hwloc:0-3,8");
    for invalid in ["0-3", "other:1", "hwloc:3-1", "hwloc:x", "hwloc:1,,2", "hwloc:0-99999999999"] {
        assert!(CpuSet::from_pmix(invalid).is_err(), "{invalid}");
    }
}
