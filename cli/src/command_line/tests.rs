//! Tests of the translation to wireup's flags.

use std::fs;

use super::{foreign_flags::*, parameters::PARAMETER_RULES, rule::Action, variables::*, *};
use crate::{
    personality::Personality::{Hydra, OpenMpi, Wireup},
    run::build_command,
};

/// Returns the translation of `line`, or its error. Words before `!` are environment variables.
fn translate_line(personality: Personality, line: &str) -> String {
    let (variables, line) = line.split_once('!').unwrap_or(("", line));
    let split_words = |text| shlex::split(text).unwrap().into_iter();
    let environment = Environment::from_iter(split_words(variables).map(|assignment| {
        assignment.split_once('=').map(|(name, value)| (name.into(), value.into())).unwrap()
    }));
    let mut command = build_command("launcher", personality);
    let words = split_words(line).map(Into::into).collect();
    let CommandLine { job_words, other_apps, warnings } =
        match translate(&mut command, personality, words, &environment) {
            Ok(command_line) => command_line,
            Err(error) => return error.to_string(),
        };
    if let Err(error) = command.try_get_matches_from(&job_words) {
        panic!("{line}: {error}");
    }
    assert_eq!(job_words[0], *format!("--mapping-defaults={}", personality.get_name()));
    let apps = [&job_words[1..]].into_iter().chain(other_apps.iter().map(Vec::as_slice));
    let apps = apps.map(|words| words.join(OsStr::new(" ")).into_string().unwrap());
    let text = Vec::from_iter(apps).join(" : ");
    warnings.iter().fold(text, |text, warning| format!("{text} ({warning})"))
}

#[track_caller]
fn assert_translations(personality: Personality, cases: &[(&str, &str)]) {
    for (line, expected) in cases {
        assert_eq!(translate_line(personality, line), *expected, "{line}");
    }
}

#[test]
#[rustfmt::skip]
fn translate_accepts_each_spelling_and_leaves_the_program_unchanged() {
    assert_translations(Wireup, &[
        ("-np 2 -tag-output -wdir=/ -host b app -np 3", "--np=2 --tag-output --wdir=/ --host=b -- app -np 3"),
        ("-n4 -Ha -xA -xb=1 -vv -vN2 app", "--np=4 --host=a --export=A --export=b=1 --verbose --verbose --verbose --ranks-per-node=2 -- app"),
        ("-mca k -np -c 2 -- -app", "--mca k -np --np=2 -- -app"),
        ("--literal echo : -np", "--literal -- echo : -np"),
        ("-x : a : -n 2 --tag-output b", "--export=: --tag-output -- a : --np=2 -- b"),
    ]);
}

#[test]
#[rustfmt::skip]
fn translate_rewrites_open_mpi_flags() {
    assert_translations(OpenMpi, &[
        ("--allow-run-as-root -q --oversubscribe -np 4 a", "--oversubscribe --np=4 -- a"),
        ("-bynode -bind-to-core --timeout 0 a", "--map-by=node --bind-to=core -- a"),
        ("--output TAG,merge,time a", "--tag-output --merge-stderr-to-stdout --timestamp-output -- a"),
        ("--output dir=x:copyright,tag-d:NOCOPY a", "--output-directory=x:copyright:nocopy --tag-output-detailed -- a"),
        ("--display map,bind,alloc a", "--display-map --report-bindings --display-allocation -- a"),
        ("--runtime-options donotlaunch,recoverable=false,timeout=9 a", "--dry-run --timeout=9 -- a"),
        ("a : --mca pml ob1 b", "--global-export=OMPI_MCA_pml=ob1 -- a : -- b"),
        ("--tmpdir /x a", "-- a (--tmpdir has no effect; each host uses its own TMPDIR)"),
    ]);
}

#[test]
#[rustfmt::skip]
fn translate_rewrites_hydra_flags() {
    assert_translations(Hydra, &[
        ("-n 4 -ppn 2 -f hosts a", "--np=4 --ranks-per-node=2 --hostfile=hosts -- a"),
        ("-genv A '{1} --b' -genv B=2 -env C= -genvall -l a", "--global-export=A={1} --b --global-export=B=2 --export=C= --genvall --prepend-pattern=[%r]  -- a"),
        ("-genvlist A,B -perhost 3 a", "--genvnone --global-export=A --global-export=B --ranks-per-node=3 -- a"),
        ("-launcher ssh -launcher-exec /bin/agent a", "--launcher=ssh --launch-agent=/bin/agent -- a"),
        ("a : -genv A 1 -env B 2 b", "--global-export=A=1 -- a : --export=B=2 -- b"),
        ("HYDRA_HOST_FILE=h HYDRA_BINDING=core MPIEXEC_TIMEOUT=-1 ! -bind-to none a", "--default-hostfile=h --bind-to=none -- a"),
        ("HYDRA_BOOTSTRAP=slurm HYDRA_LAUNCHER_EXTRA_ARGS=--external-launcher ! a", "--launcher=slurm -- a"),
    ]);
}

#[test]
#[rustfmt::skip]
fn translate_prefers_flags_to_parameters_and_parameters_to_variables() {
    assert_translations(OpenMpi, &[
        ("--prtemca plm_ssh_agent 'agent -q : rsh' a", "--launch-agent=agent -q -- a"),
        ("OMPI_MCA_plm_rsh_agent=one ! --prtemca plm_ssh_agent two a", "--launch-agent=two -- a"),
        ("OMPI_MCA_plm_rsh_agent=one WIREUP_LAUNCH_AGENT=two ! a", "-- a"),
        ("OMPI_MCA_orte_default_hostfile=h PRTE_MCA_plm_ssh_args=-4 ! a", "--default-hostfile=h --launch-agent-args=-4 -- a"),
        ("PRTE_MCA_rmaps_default_mapping_policy=node:OVERSUBSCRIBE ! -N 2 a", "--oversubscribe --ranks-per-node=2 -- a"),
        ("--bind-to none --prtemca hwloc_default_binding_policy core a", "--bind-to=none -- a"),
        ("OMPI_MCA_rmaps_base_oversubscribe=no OMPI_MCA_btl=self ! a", "-- a"),
        ("'OMPI_MCA_mca_base_env_list=A=1;B' ! a", "--global-export=A=1 --global-export=B -- a"),
        ("MPIEXEC_TIMEOUT=5 ! a", "--timeout=5 -- a"),
        ("MPIEXEC_TIMEOUT=5 ! --timeout 7 a", "--timeout=7 -- a"),
        ("PRTE_MCA_ras_x=1 ! a", "-- a (PRTE_MCA_ras_x is not supported; the manual's page on mpirun lists the parameters that wireup follows)"),
    ]);
}

#[test]
#[rustfmt::skip]
fn translate_names_a_rejected_flag_as_typed() {
    assert_translations(OpenMpi, &[
        ("-nolocl a", "-nolocl is unknown; the most similar flag is --nolocal"),
        ("--hostfil=x a", "--hostfil is unknown; the most similar flag is --hostfile"),
        ("-xterm 0 a", "-xterm is not supported; --output-filename gives each rank a file"),
        ("--display cpus a", "--display cpus is not supported; the directives are allocation, bindings and map"),
        ("--mca plm_x 1 a", "--mca plm_x is not supported; the manual's page on mpirun lists the parameters that wireup follows"),
        ("-mca pml", "-mca needs 2 values"),
        ("-bynode=1 a", "-bynode takes no value"),
        ("--map-by node a : --map-by core b", "--map-by applies to the whole job, so it cannot differ between programs"),
        ("--app file a", "a file of programs (--app, -configfile) must be the end of the command line"),
    ]);
}

#[test]
#[rustfmt::skip]
fn translate_expands_files() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join(".openmpi/mca-params.conf");
    fs::create_dir(path.parent().unwrap()).unwrap();
    for (line, text, expected) in [
        ("-x A --app FILE", "\u{feff}# two\r\n-np 1 a 'b c'\r\n\r\n-H h d # last\r\n", "--export=A --np=1 -- a b c : --host=h -- d"),
        ("-configfile FILE", "-genv A 1\n-n 1 a : -n 2 b :\n", "--global-export=A=1 --np=1 -- a : --np=2 -- b"),
        ("--app FILE", "a\n-np 2\n", "FILE does not end with a program"),
        ("--app FILE", "a\n-nolocl b\n", "FILE, line 2: -nolocl is unknown; the most similar flag is --nolocal"),
        ("--tune FILE -mca btl self a", "btl = \"tcp\"\n-x A=1\n", "--global-export=OMPI_MCA_btl=tcp --global-export=A=1 --global-export=OMPI_MCA_btl=self -- a"),
        ("--tune FILE a", "btl tcp\n", "FILE, line 1: expected NAME = VALUE, -x VAR[=VALUE] or --mca NAME VALUE"),
        ("HOME=DIRECTORY ! a", "btl = tcp\nrmaps_default_mapping_policy = :oversubscribe\n", "--oversubscribe -- a"),
    ] {
        fs::write(&path, text).unwrap();
        let (path, directory) = (path.to_str().unwrap(), directory.path().to_str().unwrap());
        let line = line.replace("FILE", path).replace("DIRECTORY", directory);
        assert_eq!(translate_line(OpenMpi, &line).replace(path, "FILE"), expected, "{text}");
    }
}

fn iter_flag_rules() -> impl Iterator<Item = &'static rule::Rule> {
    COMMON_RULES.iter().chain(get_overrides(OpenMpi)).chain(get_overrides(Hydra))
}

#[test]
fn rules_rewrite_only_to_defined_flags() {
    let command = build_command("launcher", Wireup);
    let is_defined = |name: &str| command.get_arguments().any(|flag| flag.get_long() == Some(name));
    for rule in iter_flag_rules().chain(PARAMETER_RULES).chain(HYDRA_VARIABLES) {
        if let Action::Rewrite(template) | Action::RewriteIfTrue(template) = rule.action() {
            for Flag { name, .. } in
                rule::expand_template(template, &vec!["1".into(); rule.value_count()])
            {
                assert!(is_defined(&name) || ["gmca", "version"].contains(&&*name), "{name}");
            }
        }
    }
    assert_eq!(
        COMMON_RULES.iter().flat_map(|rule| rule.iter_names()).find(|name| is_defined(name)),
        None
    );
}

#[test]
fn manual_lists_each_flag_that_is_refused_or_has_no_effect() {
    let manual = include_str!("../../../docs/mpirun.md");
    let rules = iter_flag_rules()
        .filter(|rule| !matches!(rule.action(), Action::Rewrite(_) | Action::Convert(_)));
    let names = rules.flat_map(|rule| rule.iter_names());
    let missing = Vec::from_iter(names.filter(|name| !manual.contains(&format!("-{name}`"))));
    assert_eq!(missing, [""; 0]);
}

#[test]
#[rustfmt::skip]
fn translate_names_a_rejected_setting_as_it_was_typed() {
    let launchers = "expected one of ssh, rsh, slurm, lsf, sge, fork";
    assert_translations(Hydra, &[
        ("-bootstrap pbsdsh a", &format!("invalid value \"pbsdsh\" for -bootstrap: {launchers}")),
        ("HYDRA_LAUNCHER=x ! a", &format!("-- a (invalid value \"x\" for HYDRA_LAUNCHER: {launchers})")),
        ("-genv I_MPI_PERHOST 2 a", "--ranks-per-node=2 --global-export=I_MPI_PERHOST=2 -- a"),
        ("HYDRA_ENV=none ! a", "--genvnone -- a"),
        ("HYDRA_ENV=none ! -envall a", "--genvall -- a"),
        ("-umask 22 a", "-umask is unknown; --help lists the flags"),
    ]);
    assert_translations(OpenMpi, &[
        ("--xterm=0 a", "--xterm is not supported; --output-filename gives each rank a file"),
        ("--prtemca rmaps seq a :", "--map-by=seq -- a"),
        ("--prtemca rmaps_base_oversubscribe off a", "-- a"),
        ("--prtemca prte_tag_output flase a", "--prtemca prte_tag_output flase is not supported; the value must be true, false or a number"),
        ("--hostfile f --hostfile g a", "--hostfile is given twice for one program; combine the files"),
        ("a : --map-by node b", "--map-by applies to the whole job, so it cannot differ between programs"),
        ("I_MPI_PIN_DOMAIN=omp ! a", "-- a (I_MPI_PIN_DOMAIN has no effect; call wireup as mpiexec.hydra for Intel MPI)"),
    ]);
}

#[test]
fn translate_reads_listed_and_site_parameter_files_without_their_comments() {
    let prefix = tempfile::tempdir().unwrap();
    let file = prefix.path().join("etc/openmpi-mca-params.conf");
    fs::create_dir(file.parent().unwrap()).unwrap();
    fs::write(&file, "hwloc_base_binding_policy = none  # hybrid\nplm_rsh_args = \"a #b\" # c\n")
        .unwrap();
    let variables = [
        format!("OMPI_MCA_mca_base_param_files={}", file.display()),
        format!("PATH={}/bin", prefix.path().display()),
    ];
    for variable in variables {
        assert_eq!(
            translate_line(OpenMpi, &format!("{variable} ! a")),
            "--bind-to=none --launch-agent-args=a #b -- a"
        );
    }
}
