//! The `pmix` module for Python. It converts types and holds no PMIx logic.
//!
//! It has no client of its own. It calls `libpmix.so.2` as a C program would, so that it shares one
//! connection to the agent with an MPI library in the same process.
//!
//! | Module | Holds |
//! |---|---|
//! | `library` | Loads the library and resolves its functions. |
//! | `client` | The methods of `PMIxClient`, `PMIxServer` and `PMIxTool`. |
//! | `identity`, `c_string` | This process's name, and the library's strings. |
//! | `call` | Blocking and non-blocking calls. |
//! | `results` | The results that the library's callbacks deliver. |
//! | `arguments` | Python arguments converted to C types. |
//! | `from_python`, `to_python`, `records` | Values as dictionaries. |
//! | `constants` | `PMIX_*`. |

#![allow(unsafe_code, reason = "this crate calls the C interface")]

mod arguments;
mod c_string;
mod call;
mod client;
mod constants;
mod from_python;
mod identity;
mod library;
mod records;
mod results;
mod to_python;

use std::path::PathBuf;

use pyo3::{exceptions::PyImportError, prelude::*};

/// Any Python object.
type Object<'py> = Bound<'py, PyAny>;

#[pymodule]
fn _pmix(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let file: PathBuf = module.filename()?.extract()?;
    library::open_library(&file).map_err(|error| PyImportError::new_err(error.to_string()))?;
    let on_exit = wrap_pyfunction!(call::stop_callbacks, module)?;
    module.py().import("atexit")?.call_method1("register", (on_exit,))?;
    module.add_class::<client::Client>()?;
    module.add_class::<client::Server>()?;
    module.add_class::<client::Tool>()?;
    constants::add_constants(module)
}
