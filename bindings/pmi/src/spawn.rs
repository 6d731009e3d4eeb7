//! The `spawn` command. A parent passes its "preput" key-value pairs to its children by publishing
//! them.

use std::{path::Path, time::Duration};

use bstr::ByteSlice;
use wireup_protocol::service::{DirectoryRequest, Persistence};
use wireup_protocol::spawn::{SpawnApp, format_preput_key};
use wireup_types::{Info, Range, Status};

use crate::{
    error::CommandResult,
    request::{Pair, Request, Syntax, find_value},
};

/// The keys of one version. Those after `rank_count` are followed by a number.
struct SpawnKeys {
    program: &'static str,
    rank_count: &'static str,
    argument: &'static str,
    info: [&'static str; 2],
    preput: [&'static str; 2],
}

const PMI_1_KEYS: SpawnKeys = SpawnKeys {
    program: "execname",
    rank_count: "nprocs",
    argument: "arg",
    info: ["info_key_", "info_val_"],
    preput: ["preput_key_", "preput_val_"],
};

const PMI_2_KEYS: SpawnKeys = SpawnKeys {
    program: "subcmd",
    rank_count: "maxprocs",
    argument: "argv",
    info: ["infokey", "infoval"],
    preput: ["ppkey", "ppval"],
};

/// Collects the programs of one spawn. PMI-1 sends a request for each, and PMI-2 one for all.
#[derive(Debug, Default)]
pub struct SpawnBuilder {
    pub apps: Vec<CommandResult<SpawnApp>>,
    pub preput: Vec<Info>,
    pub size_bytes: usize,
}

impl SpawnBuilder {
    /// Adds the programs of `request`, and returns whether it is the last of its spawn.
    pub fn add_request(&mut self, request: &Request<'_>, parent_directory: &[u8]) -> bool {
        let is_pmi_2 = request.syntax == Syntax::Fields;
        let keys = if is_pmi_2 { &PMI_2_KEYS } else { &PMI_1_KEYS };
        self.size_bytes += request.size_bytes;
        if self.apps.is_empty() {
            let pairs = list_numbered_pairs(&request.pairs, keys.preput);
            self.preput = pairs.map(|(key, value)| Info::new(key.to_owned(), value)).collect();
        }
        let segments = request.pairs.chunk_by(|_, (key, _)| !is_pmi_2 || *key != keys.program);
        let segments = segments.skip(usize::from(is_pmi_2));
        self.apps.extend(segments.map(|pairs| parse_app(pairs, keys, parent_directory)));
        request.get("spawnssofar") == request.get("totspawns")
    }
}

fn parse_app(
    pairs: &[Pair<'_>],
    keys: &SpawnKeys,
    parent_directory: &[u8],
) -> CommandResult<SpawnApp> {
    let program = find_value(pairs, keys.program).filter(|program| !program.is_empty());
    let program = program.ok_or(Status::ERR_JOB_NO_EXE_SPECIFIED)?;
    let rank_count = find_value(pairs, keys.rank_count).and_then(|count| count.parse().ok());
    let find_info = |names: &[&str]| {
        let mut info = list_numbered_pairs(pairs, keys.info);
        info.find(|(key, _)| names.contains(key)).map(|(_, value)| value)
    };
    let find_path = |name| {
        find_info(&[name]).filter(|path| !path.is_empty()).map(|path| {
            match Path::new(path).is_absolute() {
                true => path.into(),
                false => {
                    bstr::join("/", [parent_directory.trim_end_with(|c| c == '/'), path.as_bytes()])
                }
            }
        })
    };
    let directory = find_path("wdir").unwrap_or_else(|| parent_directory.to_vec());
    let arguments = list_numbered(pairs, keys.argument);
    Ok(SpawnApp {
        argv: [program].into_iter().chain(arguments).map(Into::into).collect(),
        environment: vec![("PMI_SPAWNED".into(), "1".into())],
        directory: directory.into(),
        rank_count: rank_count.filter(|&count| count > 0).ok_or(Status::ERR_BAD_PARAM)?,
        hosts: find_info(&["host", "hosts"]).map(str::to_owned),
        host_file: find_path("hostfile").map(Into::into),
        search_path: find_info(&["path"]).map(Into::into),
        process_set: None,
        stop_point: None,
        daemons: None,
    })
}

/// Returns the values of the keys that consist of `prefix` and a number. Clients send them in
/// order, but differ in the first number.
fn list_numbered<'a>(pairs: &'a [Pair<'_>], prefix: &'a str) -> impl Iterator<Item = &'a str> {
    let is_numbered =
        move |key: &str| key.strip_prefix(prefix).is_some_and(|rest| rest.parse::<u32>().is_ok());
    pairs.iter().filter(move |(key, _)| is_numbered(key)).map(|(_, value)| &**value)
}

fn list_numbered_pairs<'a>(
    pairs: &'a [Pair<'_>],
    [key_prefix, value_prefix]: [&'a str; 2],
) -> impl Iterator<Item = (&'a str, &'a str)> {
    list_numbered(pairs, key_prefix).zip(list_numbered(pairs, value_prefix))
}

/// The pairs must persist, because the parent may exit before its children read them.
pub fn build_preput_publication(namespace: &str, pairs: Vec<Info>) -> DirectoryRequest {
    let values = vec![(format_preput_key(namespace), pairs.into())];
    DirectoryRequest::Publish(Range::Session, Persistence::Session, values)
}

/// The lookup needs a timeout, because a parent that uses PMIx publishes no pairs.
pub fn build_preput_lookup(namespace: &str) -> DirectoryRequest {
    DirectoryRequest::Lookup {
        range: Range::Session,
        keys: vec![format_preput_key(namespace)],
        wait_for: 1,
        timeout: Some(Duration::from_secs(10)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn describe_apps(builder: SpawnBuilder) -> Vec<String> {
        let describe = |app: SpawnApp| {
            format!("{} {:?} in {} on {:?}", app.rank_count, app.argv, app.directory, app.hosts)
        };
        builder.apps.into_iter().map(|app| describe(app.unwrap())).collect()
    }

    #[test]
    fn add_request_reads_the_host_file_and_the_search_path() {
        let text = "cmd=spawn\nnprocs=1\nexecname=a\n\
            info_key_0=hostfile\ninfo_val_0=hosts\ninfo_key_1=path\ninfo_val_1=/a:/b";
        let mut builder = SpawnBuilder::default();
        builder.add_request(&Request::parse(Syntax::Lines, text), b"/home");
        let app = builder.apps.pop().unwrap().unwrap();
        assert_eq!(
            (app.host_file, app.search_path),
            (Some("/home/hosts".into()), Some("/a:/b".into()))
        );
    }

    #[test]
    fn add_request_reads_the_same_spawn_from_both_versions() {
        let pmi_1 = [
            "cmd=spawn\nnprocs=2\nexecname=a\ntotspawns=2\nspawnssofar=1\nargcnt=2\narg1=x y\n\
             arg2=z\npreput_key_0=k\npreput_val_0=v\ninfo_key_0=host\ninfo_val_0=n1",
            "cmd=spawn\nnprocs=1\nexecname=b\ntotspawns=2\nspawnssofar=2\n\
             info_key_0=wdir\ninfo_val_0=run",
        ];
        let pmi_2 = ["cmd=spawn;ncmds=2;preputcount=1;ppkey0=k;ppval0=v;\
             subcmd=a;maxprocs=2;argc=2;argv0=x y;argv1=z;infokeycount=1;infokey0=host;infoval0=n1;\
             subcmd=b;maxprocs=1;argc=0;infokeycount=1;infokey0=wdir;infoval0=run;"];
        for (syntax, requests) in [(Syntax::Lines, &pmi_1[..]), (Syntax::Fields, &pmi_2)] {
            let mut builder = SpawnBuilder::default();
            for (index, text) in requests.iter().enumerate() {
                let is_last = builder.add_request(&Request::parse(syntax, text), b"/home");
                assert_eq!(is_last, index + 1 == requests.len());
            }
            assert_eq!(builder.preput, [Info::new("k", "v")]);
            assert_eq!(
                describe_apps(builder),
                [
                    r#"2 ["a", "x y", "z"] in /home on Some("n1")"#,
                    r#"1 ["b"] in /home/run on None"#
                ]
            );
        }
    }
}
