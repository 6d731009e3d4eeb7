//! Finds `--no-kill` in the command line of `srun`. Slurm passes that flag to no compute node.

/// The short options that take no value.
const SHORT_FLAGS: &str = "EHlOQsuvXZ";
/// The short options whose value is optional, and must be attached.
const SHORT_OPTIONAL_VALUES: &str = "IkK";
/// The long options that never take the next word as their value.
const LONG_FLAGS: &str = "bcast compress consolidate-segments contiguous disable-status exact \
    exclusive external-launcher hold immediate interactive kill-on-bad-exit label multi-prog nice \
    no-allocate oom-kill-step overcommit overlap oversubscribe preserve-env propagate pty quiet \
    quit-on-interrupt reboot resv-ports send-libs spread-job spread-segments stepmgr unbuffered \
    use-min-nodes verbose wait-for-children whole x11";

/// The variable that `srun` reads if its command line has no `--no-kill`. The tasks inherit it.
pub const VARIABLE: &str = "SLURM_NO_KILL";

/// Parses the value of the flag or of [`VARIABLE`].
pub fn parse_value(value: &str) -> bool {
    !["off", "no"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

/// Returns the value of the last `--no-kill` or `-k` before the executable in `submit_line`, whose
/// words are joined by spaces without quoting.
pub fn parse_submit_line(submit_line: &str) -> Option<bool> {
    let (mut words, mut no_kill) = (submit_line.split(' ').skip(1).peekable(), None);
    while let Some(option) = words.next().and_then(|word| word.strip_prefix('-')) {
        let takes_next_word = match option.strip_prefix('-') {
            Some("") => break,
            Some(option) => {
                let (name, value) = option.split_once('=').unwrap_or((option, ""));
                // A long option may be abbreviated.
                let is_no_kill = name.starts_with("no-k") && "no-kill".starts_with(name);
                no_kill = if is_no_kill { Some(parse_value(value)) } else { no_kill };
                let is_flag = LONG_FLAGS.split(' ').any(|flag| flag.starts_with(name));
                // `--wait` takes a value, and is no abbreviation of `--wait-for-children`.
                name == option && !is_no_kill && (!is_flag || name == "wait")
            }
            None => {
                let option = option.trim_start_matches(|letter| SHORT_FLAGS.contains(letter));
                no_kill = option.strip_prefix('k').map(parse_value).or(no_kill);
                option.len() == 1 && !SHORT_OPTIONAL_VALUES.contains(option)
            }
        };
        words.next_if(|word| takes_next_word && !word.starts_with('-'));
    }
    no_kill
}

#[test]
fn parse_submit_line_reads_only_the_options_of_srun() {
    for (submit_line, expected) in [
        ("srun --no-kill ./a", Some(true)),
        ("srun -N 2 --mpi pmix --wait 5 -J job --exclusive -lk ./a", Some(true)),
        ("/usr/bin/srun --kill-on-bad-exit=0 -n4 --no-ki ./a", Some(true)),
        ("srun -k --no-kill=off ./a", Some(false)),
        ("srun ./a --no-kill", None),
        ("srun --overlap -l sort -k 2", None),
        ("srun --label sort -k 2", None),
        ("srun -K sort -k 2", None),
        ("srun -Jkk -- -k", None),
        ("", None),
    ] {
        assert_eq!(parse_submit_line(submit_line), expected, "{submit_line}");
    }
}
