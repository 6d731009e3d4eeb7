//! Bindings and device distances.

use std::{mem::ManuallyDrop, ptr};

use pyo3::{prelude::*, types::PyDict};
use wireup_abi::types::{
    Element,
    hwloc::{CCpuset, CTopology},
};
use wireup_types::Status;

use super::Client;
use crate::{
    Object,
    arguments::{Infos, Str, StructArg},
    call,
    results::DistanceResult,
    to_python,
};

blocking_and_nb! {
    /// Computes the distance to each device from pycpus, or from the caller's CPUs if that is None.
    compute_distances, compute_distances_nb(pycpus: Option<StructArg<CCpuset>>, dicts: Infos) -> DistanceResult
        = PMIx_Compute_distances_nb(ptr::null(), StructArg::or_null(&pycpus), dicts.as_ptr(), dicts.len());
}

/// Returns the status of `fill` and the CPUs that it stores.
fn read_cpuset(
    py: Python<'_>,
    fill: impl FnOnce(&mut CCpuset) -> Status,
) -> PyResult<(i32, Object<'_>)> {
    let mut cpus = CCpuset::default();
    match fill(&mut cpus).into_result().and_then(|()| cpus.to_value()) {
        Ok(cpus) => Ok((Status::SUCCESS.0, to_python::convert_value(py, &cpus)?)),
        Err(status) => Ok((status.0, PyDict::new(py).into_any())),
    }
}

#[pymethods]
impl Client {
    /// Loads this node's topology, which compute_distances would otherwise do.
    fn load_topology(&self, py: Python<'_>) -> i32 {
        // Not dropped: this module's copy of `Drop` cannot tell that the library owns the topology.
        let mut topology = ManuallyDrop::new(CTopology::default());
        let status = call::run_detached(py, || pmix!(PMIx_Load_topology(&mut *topology)));
        pmix!(PMIx_Topology_destruct(&mut *topology));
        status.0
    }

    /// Returns the status and the CPUs of PMIX_CPUBIND_PROCESS or PMIX_CPUBIND_THREAD.
    fn get_cpuset<'py>(&self, py: Python<'py>, r#ref: u8) -> PyResult<(i32, Object<'py>)> {
        read_cpuset(py, |cpus| pmix!(PMIx_Get_cpuset(cpus, r#ref)))
    }

    /// Returns the status and the CPUs of a string such as "hwloc:0-3".
    fn parse_cpuset_string<'py>(
        &self,
        py: Python<'py>,
        csetstr: Str,
    ) -> PyResult<(i32, Object<'py>)> {
        read_cpuset(py, |cpus| pmix!(PMIx_Parse_cpuset_string(csetstr.as_ptr(), cpus)))
    }

    /// Returns the status and the PMIX_LOCALITY_* that hold between two locality strings.
    fn get_relative_locality(&self, loc1: Str, loc2: Str) -> (i32, Vec<u16>) {
        let mut shared = 0;
        let status = pmix!(PMIx_Get_relative_locality(loc1.as_ptr(), loc2.as_ptr(), &mut shared));
        let bits = (0..u16::BITS).map(|shift| 1 << shift);
        (status.0, bits.filter(|bit| shared & bit != 0).collect())
    }
}
