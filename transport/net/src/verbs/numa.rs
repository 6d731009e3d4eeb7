//! NUMA locality of a device: which CPUs are local to it, and allocating memory on its node.
//!
//! This reads sysfs directly, because loading hwloc would take longer than the whole device
//! selection.

#![allow(unsafe_code, reason = "the C library has no wrappers for memory policies")]

use std::{
    ffi::{c_int, c_ulong},
    fs,
    path::{Path, PathBuf},
    ptr,
};

use rustix::thread::CpuSet;

/// The sysfs directory of the PCI function behind a verbs device.
pub(super) struct DeviceLocality(PathBuf);

impl DeviceLocality {
    pub fn for_device(device: &str) -> Self {
        Self(Path::new("/sys/class/infiniband").join(device).join("device"))
    }

    /// `None` for a software device, and where the firmware reports no node.
    fn numa_node(&self) -> Option<usize> {
        fs::read_to_string(self.0.join("numa_node")).ok()?.trim().parse().ok()
    }

    /// How many of `cpus` are on the device's NUMA node.
    pub fn count_local_cpus(&self, cpus: &CpuSet) -> usize {
        let mask =
            self.numa_node().and_then(|_| fs::read_to_string(self.0.join("local_cpus")).ok());
        let digits = mask.iter().flat_map(|mask| mask.chars().rev().filter_map(|c| c.to_digit(16)));
        let local = digits.flat_map(|digit| (0..4).map(move |bit| digit >> bit & 1 == 1));
        (0..CpuSet::MAX_CPU).zip(local).filter(|&(cpu, local)| local && cpus.is_set(cpu)).count()
    }

    /// Makes this thread allocate new pages on the device's NUMA node while that has free memory,
    /// including the queues that the provider allocates. A policy that the user has set is kept.
    pub fn prefer_local_memory(&self) {
        const BITS: usize = c_ulong::BITS as usize;
        let Some(node) = self.numa_node().filter(|_| get_memory_policy() == libc::MPOL_DEFAULT)
        else {
            return;
        };
        let mut mask: Vec<c_ulong> = vec![0; node / BITS + 1];
        mask[node / BITS] = 1 << (node % BITS);
        // SAFETY: the kernel reads `bits - 1` bits of `mask`. A failure costs only performance.
        unsafe {
            let bits = mask.len() * BITS + 1;
            libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_PREFERRED, mask.as_ptr(), bits);
        }
    }
}

/// Returns this thread's memory policy, or -1 if the system call is denied.
fn get_memory_policy() -> c_int {
    let (mut mode, null) = (-1, ptr::null_mut::<c_ulong>());
    // SAFETY: only `mode` is written.
    unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, null, 0usize, null, 0usize) };
    mode
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_locality(numa_node: &str, local_cpus: &str) -> (tempfile::TempDir, DeviceLocality) {
        let directory = tempfile::tempdir().unwrap();
        let locality = DeviceLocality(directory.path().into());
        fs::write(locality.0.join("numa_node"), numa_node).unwrap();
        fs::write(locality.0.join("local_cpus"), local_cpus).unwrap();
        (directory, locality)
    }

    #[test]
    fn count_local_cpus_intersects_affinity_with_device_mask() {
        let mut cpus = CpuSet::new();
        [1, 32, 35].into_iter().for_each(|cpu| cpus.set(cpu));
        assert_eq!(create_locality("0\n", "00000000,ffffffff\n").1.count_local_cpus(&cpus), 1);
        assert_eq!(create_locality("1\n", "0000000f,00000000\n").1.count_local_cpus(&cpus), 2);
        assert_eq!(create_locality("-1\n", "ffffffff,ffffffff\n").1.count_local_cpus(&cpus), 0);
    }

    #[test]
    fn prefer_local_memory_sets_policy_only_for_known_numa_node() {
        let before = get_memory_policy();
        create_locality("-1\n", "f\n").1.prefer_local_memory();
        assert_eq!(get_memory_policy(), before);
        create_locality("0\n", "f\n").1.prefer_local_memory();
        let expected = if before == libc::MPOL_DEFAULT { libc::MPOL_PREFERRED } else { before };
        assert_eq!(get_memory_policy(), expected);
    }
}
