//! Builds `libpmix.so.2` for embedding, when only the executable will be installed.
//!
//! Stable cargo cannot depend on a `cdylib`, so this runs a nested build. A development
//! checkout skips it, because there the library is beside the executable.

use std::{
    env, fs,
    hash::{DefaultHasher, Hasher},
    path::PathBuf,
    process::Command,
};

fn main() {
    println!("cargo::rustc-check-cfg=cfg(embedded_library)");
    println!("cargo::rerun-if-env-changed=WIREUP_EMBED");
    // A launch starts the executable twice in sequence, and each would load libgcc_s.
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    let get_variable = |name| env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"));
    let root = PathBuf::from(get_variable("CARGO_MANIFEST_DIR")).join("..");
    // Cargo creates this file in its own checkouts, as for `install --git`.
    let is_installing = root.join(".cargo-ok").exists();
    if !env::var_os("WIREUP_EMBED").map_or(is_installing, |value| value != "0") {
        return;
    }

    let (directory, target) =
        (PathBuf::from(get_variable("OUT_DIR")).join("build"), get_variable("TARGET"));
    let is_release = get_variable("PROFILE") == "release";
    let build_status = Command::new(get_variable("CARGO"))
        .args(["build", "--locked", "--package", "wireup-ffi", "--target"])
        .arg(&target)
        .args(is_release.then_some("--release"))
        .current_dir(&root)
        // The outer build holds the locks of its own directories.
        .env("CARGO_TARGET_DIR", &directory)
        .env("CARGO_BUILD_BUILD_DIR", &directory)
        .status();
    assert!(build_status.expect("cannot run cargo").success(), "cannot build libpmix.so.2");

    let output = directory.join(target).join(if is_release { "release" } else { "debug" });
    let library = output.join("libpmix.so");
    let mut hasher = DefaultHasher::new();
    hasher.write(&fs::read(&library).expect("cargo has built the library"));
    println!("cargo::rustc-cfg=embedded_library");
    println!("cargo::rustc-env=EMBEDDED_LIBRARY={}", library.display());
    println!("cargo::rustc-env=EMBEDDED_LIBRARY_HASH={:016x}", hasher.finish());

    // A make rule: the library, a colon, and its sources, with spaces in names escaped.
    let rule = fs::read_to_string(output.join("libpmix.d")).expect("cargo lists the sources");
    for source in rule.replace("\\ ", "\0").split_whitespace().skip(1) {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
    println!("cargo::rerun-if-changed=../Cargo.lock");
}
