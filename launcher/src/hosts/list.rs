//! Parses the host lists of `--host` and of host files.

use std::{
    io,
    net::{IpAddr, Ipv6Addr},
    path::Path,
};

use super::{
    Host, HostListError, HostOrigin, MAX_FILE_BYTES, MAX_HOSTS, attributes::Attributes,
    identity::strip_user, ranges,
};
use crate::text_file::{number_lines, read_text_file};

type Result<T> = std::result::Result<T, HostListError>;

/// Parses a list such as `a:2,b,n[1-4]:8`, or the lines of a host file.
pub fn parse_list(text: &str) -> Result<Vec<Host>> {
    let mut hosts = Vec::new();
    split_lines(text).try_for_each(|line| parse_line(line, &mut hosts))?;
    remove_hosts_without_slots(hosts)
}

/// Reads a host file in the format of Open MPI, MPICH or PBS.
pub fn read_file(path: &Path) -> Result<Vec<Host>> {
    read_file_with(path, parse_file)
}

/// Returns the names in a host file as a list. It must be a regular file, because the job is
/// running, and a pipe would block the launcher.
pub(crate) fn read_host_names(path: &Path) -> Result<String> {
    if path.exists() && !path.is_file() {
        return Err(HostListError::InFile(path.into(), HostListError::NotRegularFile.into()));
    }
    Ok(Vec::from_iter(read_file(path)?.iter().map(|host| strip_user(&host.name))).join(","))
}

/// Reads the host file at `path`, and converts its text with `parse`.
pub(super) fn read_file_with(
    path: &Path,
    parse: fn(&str) -> Result<Vec<Host>>,
) -> Result<Vec<Host>> {
    let add_path = |error| HostListError::InFile(path.into(), Box::new(error));
    let text = read_text_file(path, MAX_FILE_BYTES).map_err(|error| match error.kind() {
        io::ErrorKind::FileTooLarge => HostListError::FileTooLarge,
        _ => HostListError::Read(error),
    });
    text.and_then(|text| parse(&text)).map_err(add_path)
}

fn parse_file(text: &str) -> Result<Vec<Host>> {
    let mut hosts = Vec::new();
    for (number, line) in (1..).zip(split_lines(text)) {
        parse_line(line, &mut hosts)
            .map_err(|error| HostListError::OnLine(number, error.into()))?;
    }
    remove_hosts_without_slots(hosts)
}

/// Iterates over the lines of `text`, without their comments.
fn split_lines(text: &str) -> impl Iterator<Item = &str> {
    number_lines(text)
        .map(|(_, line)| line.split_once('#').map_or(line, |(entries, _comment)| entries))
}

/// This runs last, so that hosts without slots count towards [`MAX_HOSTS`] too.
fn remove_hosts_without_slots(mut hosts: Vec<Host>) -> Result<Vec<Host>> {
    hosts.retain(|host| host.slots > 0);
    if hosts.is_empty() { Err(HostListError::Empty) } else { Ok(hosts) }
}

/// Appends the comma-separated entries of `line` to `hosts`.
fn parse_line(line: &str, hosts: &mut Vec<Host>) -> Result<()> {
    for entry in ranges::split_outside_brackets(line, |c| c == ',') {
        let mut entry = trim_around(entry, "=");
        // The colons that end an IPv6 address do not introduce a count.
        if !entry.split_whitespace().next().is_some_and(|word| word.ends_with("::")) {
            entry = trim_around(&entry, ":");
        }
        let mut words = ranges::split_outside_brackets(&entry, char::is_whitespace);
        let Some(login) = words.next() else { continue };
        let (user_prefix, host) = login.split_at(login.find('@').map_or(0, |index| index + 1));
        let (pattern, count) = split_count(host);
        let Attributes { slots, max_slots, port, user, interface_name } =
            Attributes::parse(count, words)?;
        let pattern = interface_name.unwrap_or(pattern);
        let login_pattern = match user {
            None => format!("{user_prefix}{pattern}"),
            Some(user) if user_prefix.is_empty() => format!("{user}@{pattern}"),
            Some(user) => return Err(HostListError::DuplicateAttribute(format!("user={user}"))),
        };
        for name in ranges::expand_pattern(&login_pattern)? {
            check_name(&name)?;
            hosts.push(Host {
                name,
                slots: slots.unwrap_or(1),
                may_oversubscribe: slots.is_none(),
                max_slots,
                port,
                origin: HostOrigin::User,
            });
        }
        if hosts.len() > MAX_HOSTS {
            return Err(HostListError::TooManyHosts);
        }
    }
    Ok(())
}

/// Removes the whitespace around each `separator`.
fn trim_around(text: &str, separator: &str) -> String {
    text.split(separator).map(str::trim).collect::<Vec<_>>().join(separator)
}

/// Splits `host:N`. An IPv6 address takes a count only in brackets.
fn split_count(word: &str) -> (&str, Option<&str>) {
    fn match_ipv6(text: &str) -> Option<&str> {
        let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
        bare.parse::<Ipv6Addr>().is_ok().then_some(bare)
    }
    match (match_ipv6(word), word.rsplit_once(':')) {
        (Some(address), _) => (address, None),
        (None, Some((host, count))) => (match_ipv6(host).unwrap_or(host), Some(count)),
        (None, None) => (word, None),
    }
}

/// A name becomes an argument of ssh, so it must never parse as an option or as shell syntax.
fn check_name(name: &str) -> Result<()> {
    let is_safe = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let (user, host) = name.split_once('@').unwrap_or(("user", name));
    // A bare number is a misplaced slot count, although resolvers accept it as an IPv4 address.
    let is_host = (is_safe(host) && host.parse::<u64>().is_err()) || host.parse::<IpAddr>().is_ok();
    if is_safe(user) && is_host { Ok(()) } else { Err(HostListError::InvalidName(name.into())) }
}

/// Formats each host as its name, followed by `*SLOTS` if its slots are stated.
#[cfg(test)]
pub(super) fn format_hosts(hosts: &[Host]) -> String {
    let format_host = |host: &Host| match host.may_oversubscribe {
        true => host.name.clone(),
        false => format!("{}*{}", host.name, host.slots),
    };
    hosts.iter().map(format_host).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_file_reads_limits_ports_users_and_interfaces() {
        let text = "a np=2 max_slots=4 port=2222\nb:3 user=me ifhn=b-ib\nc max-slots=5";
        let hosts = parse_file(text).unwrap();
        assert_eq!(format_hosts(&hosts), "a*2 me@b-ib*3 c*5");
        let attributes = hosts.iter().map(|host| (host.max_slots, host.port.map(u16::from)));
        assert_eq!(
            Vec::from_iter(attributes),
            [(Some(4), Some(2222)), (None, None), (Some(5), None)]
        );
        assert_eq!(parse_list(text).unwrap(), hosts);
        let error = parse_file("a slots=3 max_slots=2").unwrap_err().to_string();
        assert_eq!(error, "line 1: slots=3 exceeds max_slots=2");
    }

    #[test]
    fn parse_list_accepts_counts_ranges_users_and_addresses() {
        let hosts =
            parse_list("a:2, b,n[1,3]:4,me@c,10.0.0.1:3,fd00::1,[fd00::2]:5,off:0").unwrap();
        assert_eq!(format_hosts(&hosts), "a*2 b n1*4 n3*4 me@c 10.0.0.1*3 fd00::1 fd00::2*5");
    }

    #[test]
    fn parse_list_distinguishes_ipv6_groups_from_counts() {
        let hosts = parse_list("fd00:: 3,fd01:: slots=2,me@fd00::1:2,me@[fd00::2] : 4").unwrap();
        assert_eq!(format_hosts(&hosts), "fd00::*3 fd01::*2 me@fd00::1:2 me@fd00::2*4");
    }

    #[test]
    fn parse_file_accepts_every_supported_syntax() {
        for text in [
            "a slots=2\nb slots=3\n",
            "a:2\r\nb:3",
            "a : 2\rb 3\r",
            "# rack 1\n\n  a\tSlots = 2 max_slots=8 # new\nb cpu=3\n",
            "a max-slots=2, b:3,\n",
        ] {
            assert_eq!(format_hosts(&parse_file(text).unwrap()), "a*2 b*3", "{text:?}");
        }
    }

    #[test]
    fn parse_file_counts_hosts_without_slots_towards_the_limit() {
        let error = parse_file(&"n[1-99999]:0\n".repeat(1 << 16)).unwrap_err().to_string();
        assert_eq!(error, "line 2: there are more than the limit of 131072 hosts");
    }

    #[test]
    fn parse_file_error_names_the_line_and_the_word() {
        for (line, word) in [
            ("b slots=two", "two"),
            ("b slot=2", "slot"),
            ("b:2 slots=3", "slots=3"),
            ("b port=0", "0"),
            ("me@b user=you", "user=you"),
            ("b user=-o", "-o@b"),
            ("b ifhn=-b", "-b"),
            ("b c", "c"),
            ("b,2", "2"),
            ("b:-1", "-1"),
            ("-b", "-b"),
            ("b;c", "b;c"),
        ] {
            let error = parse_file(&format!("a\n\n{line}\n")).unwrap_err().to_string();
            assert!(
                error.starts_with("line 3: ") && error.contains(&format!("{word:?}")),
                "{error}"
            );
        }
        assert_eq!(parse_file("# nothing\n").unwrap_err().to_string(), "it names no host");
    }
}
