//! Host lists: `--host`, host files, allocations, and a resource manager's node and process maps.
#![cfg_attr(fuzzing, no_main)]

use std::{env, fs::File, io::Write, os::fd::AsRawFd, path::PathBuf};

use wireup_fuzz::tagged;
use wireup_host::server::{NamespaceRegistration, parse_registration};
use wireup_launcher::hosts::{self, Host, HostOrigin, MAX_HOSTS};
use wireup_types::{Info, Rank, keys};

wireup_fuzz::target!(check, seeds);

fn seeds() -> Vec<Vec<u8>> {
    let lists = ["a:2, b,n[01-03,7]:4,me@c", "10.0.0.1:3,fd00::1,[fd00::2]:5,r[1-2]n[0,1].x:0"];
    let files = ["\u{feff}# rack\r\na slots=2 max_slots=8\r\nb cpu=3 # new\n", "a\na\nb 3\rc:1"];
    [
        tagged(0, lists),
        tagged(1, files),
        tagged(2, files),
        tagged(3, ["n[1-3],gpu7\n2(x3),16", "n1"]),
        tagged(4, ["a,b,c\n0,3;;1-2", "raw:a\nraw:0-70"]),
    ]
    .concat()
}

fn check(input: &[u8]) {
    let Some((&input_kind, bytes)) = input.split_first() else { return };
    let text = String::from_utf8_lossy(bytes);
    let (first, second) = text.split_once('\n').map_or((&*text, None), |(a, b)| (a, Some(b)));
    let hosts = match input_kind {
        0 => hosts::parse_list(&text).ok(),
        1 => hosts::read_file(&create_memory_file(bytes).1).ok(),
        2 => {
            let (_file, path) = create_memory_file(bytes);
            read_allocation([None, None, path.to_str()])
        }
        3 if !text.contains('\0') => read_allocation([Some(first), second, None]),
        4 => return check_maps(first, second.unwrap_or_default()),
        _ => None,
    };
    hosts.inspect(|hosts| check_hosts(hosts));
}

fn create_memory_file(bytes: &[u8]) -> (File, PathBuf) {
    let flags = rustix::fs::MemfdFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::memfd_create("hosts", flags).unwrap());
    file.write_all(bytes).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    (file, path.into())
}

fn read_allocation(values: [Option<&str>; 3]) -> Option<Vec<Host>> {
    let names = ["SLURM_JOB_NODELIST", "SLURM_TASKS_PER_NODE", "PBS_NODEFILE"];
    for (name, value) in names.into_iter().zip(values) {
        // SAFETY: no other thread uses the environment.
        #[expect(unsafe_code)]
        unsafe {
            value.map_or_else(|| env::remove_var(name), |value| env::set_var(name, value));
        }
    }
    let hosts = hosts::read_allocation().ok()?.expect("a variable is set");
    assert!(
        hosts.iter().all(|host| host.origin == HostOrigin::Scheduler && !host.may_oversubscribe)
    );
    Some(hosts)
}

/// Each name is safe as an argument of ssh, and the list round-trips through its text form.
fn check_hosts(hosts: &[Host]) {
    assert!((1..=MAX_HOSTS).contains(&hosts.len()));
    let sample = &hosts[..hosts.len().min(64)];
    let mut text = String::new();
    for Host { name, slots, may_oversubscribe, .. } in sample {
        assert!(name.len() <= wireup_types::MAX_NAME_LEN && !name.starts_with('-'), "{name}");
        assert!(name.chars().all(|c| c.is_ascii_alphanumeric() || "._-@:".contains(c)), "{name}");
        text +=
            &if *may_oversubscribe { format!("{name},") } else { format!("{name} slots={slots},") };
    }
    let typed = sample.iter().map(|host| Host {
        origin: HostOrigin::User,
        max_slots: None,
        port: None,
        ..host.clone()
    });
    assert_eq!(hosts::parse_list(&text).unwrap(), Vec::from_iter(typed));
}

/// Each rank is placed on the node whose part of the map lists it.
fn check_maps(nodes: &str, ranks: &str) {
    let info = [Info::new(keys::NODE_MAP, nodes), Info::new(keys::PROC_MAP, ranks)];
    let Ok(NamespaceRegistration { job, hostnames, .. }) = parse_registration("job", 0, &info)
    else {
        return;
    };
    let mut rank_count = 0;
    for (node, list) in (0..).zip(ranks.trim_start_matches("raw:").split(';')) {
        for range in list.split(',').filter(|range| !range.is_empty()) {
            let bounds = Vec::from_iter(range.split('-').map(|end| end.parse::<u32>().unwrap()));
            rank_count += bounds[bounds.len() - 1] - bounds[0] + 1;
            assert!(bounds.iter().all(|&end| job.proc_map.node_of(Rank(end)).unwrap().0 == node));
            assert!((node as usize) < hostnames.len());
        }
    }
    assert_eq!(job.proc_map.size(), rank_count);
}
