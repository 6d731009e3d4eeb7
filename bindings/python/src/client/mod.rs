//! `PMIxClient`. Its methods, and the names of their arguments, are those of OpenPMIx's binding.
//!
//! # Safety
//!
//! Each call into the library passes pointers to arguments that outlive the call, and each array
//! with its own length. The library copies what it needs before it returns, also in the `_nb`
//! forms.

/// Defines a blocking method and its `_nb` form, from the library's function and its arguments.
macro_rules! blocking_and_nb {
    ($(
        $(#[$doc:meta])*
        $blocking:ident, $nb:ident($($name:ident: $type:ty),*) -> $result:ident
            = $function:ident($($argument:expr),*);
    )*) => {
        #[pymethods]
        impl Client {$(
            $(#[$doc])*
            fn $blocking<'py>(&self, py: Python<'py>, $($name: $type),*) -> PyResult<Object<'py>> {
                call::build_return_value(py, call::wait_for_call::<$result>(py, start!($function($($argument),*)))?)
            }

            $(#[$doc])*
            ///
            /// If this returns PMIX_SUCCESS, cbfunc is later called with the status, the results
            /// and cbdata.
            #[pyo3(signature = ($($name,)* cbfunc, cbdata = None))]
            #[allow(clippy::too_many_arguments, reason = "OpenPMIx's binding fixes them")]
            fn $nb(
                &self,
                py: Python<'_>,
                $($name: $type,)*
                cbfunc: $crate::arguments::Callable,
                cbdata: Option<Py<PyAny>>,
            ) -> i32 {
                call::start_with_callback::<$result>(py, start!($function($($argument),*)), cbfunc, cbdata)
            }
        )*}
    };
}

/// Calls a function of the library.
macro_rules! pmix {
    ($function:ident($($argument:expr),*)) => {{
        // SAFETY: see this module's documentation.
        unsafe { ($crate::library::pmix().$function)($($argument),*) }
    }};
}

/// Builds a [`StartCall`](call::StartCall) for an `_nb` function, from all its arguments but the
/// last two.
macro_rules! start {
    ($function:ident($($argument:expr),*)) => {
        |callback, cbdata| pmix!($function($($argument,)* callback, cbdata))
    };
}

mod data;
mod event;
mod group;
mod server;
mod service;
mod strings;
mod tool;
mod topology;

use std::ptr;

use pyo3::{prelude::*, types::PyDict};
pub use server::Server;
pub use tool::Tool;
use wireup_abi::{
    UNLISTED,
    types::{CProc, Element},
};
use wireup_types::{Status, keys};

use crate::{
    Object,
    arguments::{Directives, Procs, Str},
    call,
    identity::get_own_proc,
    results::OpResult,
    to_python,
};

/// This process's connection to its job. All instances share it, with each other and with MPI.
#[pyclass(name = "PMIxClient", module = "pmix", frozen, subclass)]
pub struct Client;

/// Implements `PMIX_EMBED_BARRIER` here, because a signal could not interrupt it inside the
/// library.
fn run_embedded_barrier(py: Python<'_>, is_requested: bool) -> PyResult<Status> {
    if !is_requested {
        return Ok(Status::SUCCESS);
    }
    Ok(call::wait_for_call::<OpResult>(py, start!(PMIx_Fence_nb(ptr::null(), 0, ptr::null(), 0)))?
        .0)
}

#[pymethods]
impl Client {
    #[new]
    fn new() -> Self {
        Self
    }

    /// Connects to the job, and returns the status and this process's name. PMIX_ERR_UNREACH means
    /// that no launcher started the process, which then runs as a singleton.
    fn init<'py>(&self, py: Python<'py>, mut dicts: Directives) -> PyResult<(i32, Object<'py>)> {
        let has_barrier = dicts.take_flag(keys::EMBED_BARRIER);
        let (info, mut me) = (dicts.to_infos_with_flag(Some(UNLISTED))?, CProc::default());
        let mut status =
            call::run_detached(py, || pmix!(PMIx_Init(&mut me, info.as_ptr(), info.len())));
        if status == Status::SUCCESS {
            status = run_embedded_barrier(py, has_barrier)?;
            if status != Status::SUCCESS {
                self.finalize(py, Directives::default())?;
            }
        }
        let name = match (status, me.to_value()) {
            (Status::SUCCESS | Status::ERR_UNREACH, Ok(me)) => to_python::convert_value(py, &me)?,
            _ => PyDict::new(py).into_any(),
        };
        Ok((status.0, name))
    }

    /// Returns 1 between init and the last finalize, and otherwise 0.
    fn initialized(&self) -> i32 {
        get_own_proc().is_some().into()
    }

    /// Undoes one init. The last one runs the callbacks that are due, and disconnects from the job.
    fn finalize(&self, py: Python<'_>, mut dicts: Directives) -> PyResult<i32> {
        let has_barrier = dicts.take_flag(keys::EMBED_BARRIER);
        let info = dicts.to_infos_with_flag(Some(UNLISTED))?;
        let barrier_status = run_embedded_barrier(py, has_barrier)?;
        let status = call::run_detached(py, || pmix!(PMIx_Finalize(info.as_ptr(), info.len())));
        if self.initialized() == 0 {
            event::remove_all_handlers();
        }
        Ok(if barrier_status == Status::SUCCESS { status.0 } else { barrier_status.0 })
    }

    /// Makes the launcher terminate peers, or the whole job if peers is empty.
    fn abort(&self, py: Python<'_>, status: i32, msg: Option<Str>, peers: Procs) -> i32 {
        let message = Str::or_null(&msg);
        call::run_detached(py, || pmix!(PMIx_Abort(status, message, peers.as_ptr(), peers.len()))).0
    }

    /// Does nothing, since the progress thread always runs.
    fn progress(&self) {}
}
