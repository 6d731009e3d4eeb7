//! Finds Open MPI's parameter files, and whether the user has set a parameter.

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

/// The variables that list parameter files, separated by commas or colons.
const FILE_LIST_VARIABLES: [&str; 3] = [
    "OMPI_MCA_mca_base_envar_file_prefix",
    "OMPI_MCA_mca_base_param_files",
    "OMPI_MCA_mca_param_files",
];
/// An installation's parameter file, relative to its prefix.
const INSTALLATION_FILE: &str = "etc/openmpi-mca-params.conf";
const DEBIAN_FILE: &str = "/etc/openmpi/openmpi-mca-params.conf";

/// Returns whether a rank with these `variables` has any of the parameters `names` set.
pub fn is_any_set(names: &[&str], variables: &BTreeMap<OsString, OsString>) -> bool {
    names.iter().any(|name| variables.contains_key(OsStr::new(&format!("OMPI_MCA_{name}"))))
        || list_files(variables).iter().filter_map(|file| fs::read(file).ok()).any(|contents| {
            let text = String::from_utf8_lossy(&contents);
            let mut words = (text.lines().filter_map(|line| line.split('#').next()))
                .flat_map(|line| line.split(['=', ' ', '\t']));
            words.any(|word| names.contains(&word))
        })
}

/// Returns the files that Open MPI's launcher reads under these `variables`, in ascending order of
/// precedence. The installation is the first that `variables` name.
pub fn list_open_mpi_files(variables: &BTreeMap<OsString, OsString>) -> Vec<PathBuf> {
    let listed_files = Vec::from_iter(iter_listed_files(variables));
    if !listed_files.is_empty() {
        return listed_files.into_iter().rev().collect();
    }
    let installation_file = iter_installation_files(variables).find(|file| file.is_file());
    installation_file.into_iter().chain(iter_user_files(variables)).collect()
}

/// The rank's Open MPI is unknown, so this includes every installation that `variables` name.
fn list_files(variables: &BTreeMap<OsString, OsString>) -> Vec<PathBuf> {
    let files = iter_installation_files(variables).chain(iter_user_files(variables));
    files.chain(iter_listed_files(variables)).collect()
}

fn iter_installation_files(
    variables: &BTreeMap<OsString, OsString>,
) -> impl Iterator<Item = PathBuf> {
    let get_value = |name: &str| variables.get(OsStr::new(name));
    let entries =
        ["PATH", "LD_LIBRARY_PATH"].into_iter().filter_map(get_value).flat_map(env::split_paths);
    let files = entries.map(|entry| match entry == Path::new("/usr/bin") {
        true => DEBIAN_FILE.into(),
        false => entry.with_file_name(INSTALLATION_FILE),
    });
    get_value("OPAL_PREFIX")
        .map(|prefix| Path::new(prefix).join(INSTALLATION_FILE))
        .into_iter()
        .chain(files)
}

fn iter_user_files(variables: &BTreeMap<OsString, OsString>) -> impl Iterator<Item = PathBuf> {
    let home = variables.get(OsStr::new("HOME")).map(Path::new);
    [".prte/mca-params.conf", ".openmpi/mca-params.conf"]
        .into_iter()
        .filter_map(move |file| Some(home?.join(file)))
}

fn iter_listed_files(variables: &BTreeMap<OsString, OsString>) -> impl Iterator<Item = PathBuf> {
    let lists = FILE_LIST_VARIABLES.into_iter().filter_map(|name| variables.get(OsStr::new(name)));
    let paths = lists.flat_map(|list| list.as_bytes().split(|byte| b",:".contains(byte)));
    paths.map(|path| PathBuf::from(OsStr::from_bytes(path)))
}
