//! Sets the library's soname and linker options.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libpmix.so.2");
    // MPI libraries `dlclose` their plugins, while the progress thread may still be in our code.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // Every rank loads this library, so link the unwinder statically instead of also loading
    // libgcc_s.
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    println!("cargo::rerun-if-changed=build.rs");
}
