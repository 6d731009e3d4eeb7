//! Tests of the programs and the output options that a command line gives.

use wireup_launcher::Pattern;

use super::*;
use crate::personality::Personality::{Hydra, OpenMpi, Wireup};

fn parse_line(personality: Personality, line: &str) -> (JobArgs, Vec<String>) {
    let variables = [("PATH", "/bin"), ("UCX_A", "1"), ("UCX_B", "2")];
    let environment = variables.map(|(name, value)| (name.into(), value.into())).into();
    let (words, mut warnings) = (line.split(' ').map(Into::into).collect(), Vec::new());
    let result = parse_job("launcher", personality, words, &environment, &mut warnings);
    (result.unwrap_or_else(|error| panic!("{line}: {error}")).1, warnings)
}

/// Formats the program's variables in the order in which they are applied, and its directory.
fn format_app(app: &AppContext) -> String {
    let variables =
        app.exports.iter().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let directory = app.directory.iter().map(|path| path.display().to_string());
    Vec::from_iter(variables.chain(directory)).join(" ")
}

#[test]
fn later_programs_inherit_what_their_launcher_passes_on() {
    for (personality, expected) in
        [(Wireup, "G=0 A=1 B=2 /x"), (OpenMpi, "G=0 A=1 B=2"), (Hydra, "G=0 B=2")]
    {
        let (job, _) = parse_line(personality, "-env A 1 -wdir /x a : -genv G 0 -env B 2 b");
        assert_eq!(format_app(&job.first_app), "G=0 A=1 /x");
        assert_eq!(format_app(&job.other_apps[0].1), expected, "{personality:?}");
    }
}

#[test]
fn export_accepts_patterns_and_warns_of_an_unset_variable() {
    let (job, warnings) = parse_line(OpenMpi, "-x UCX_* -x UNSET -x PATH -x NONE_* a");
    assert_eq!(format_app(&job.first_app), "UCX_A=1 UCX_B=2 PATH=/bin");
    assert_eq!(warnings, ["UNSET is not set, so it is not exported"]);
}

#[test]
fn prefix_and_append_env_extend_the_current_values() {
    let (job, _) =
        parse_line(OpenMpi, "--prefix /p --append-env PATH /z --prepend-env UCX_A[,] 0 a");
    let expected = "PATH=/p/bin:/bin LD_LIBRARY_PATH=/p/lib UCX_A=0,1 PATH=/p/bin:/bin:/z";
    assert_eq!(format_app(&job.first_app), expected);
}

#[test]
fn output_filename_is_text_and_not_a_pattern() {
    let (job, _) = parse_line(OpenMpi, "--output file=100%r:nocopy a");
    assert_eq!(job.output.stderr_file, Some(Pattern::parse(".%J%R").unwrap().with_prefix("100%r")));
    assert!(!job.output.copy_to_console);
}
