//! Fuzzes the PMI-1 and PMI-2 sessions of a real agent, and the process mapping.
#![cfg_attr(fuzzing, no_main)]

use std::{
    io::{Read, Write},
    iter,
    net::Shutdown,
    os::{fd::AsFd, unix::net::UnixStream},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use wireup_fuzz::{
    agent::{Agent, create_link_settings},
    tagged,
};
use wireup_pmi::{MAX_VALUE_BYTES, ProcessMapping};
use wireup_protocol::{
    frame,
    host::{AgentCommand, AgentEvent, Algorithm},
    service::ServiceResponse,
};
use wireup_types::{JobId, ProcId, Rank};

wireup_fuzz::target!(check, seeds);

const INIT: &str = "cmd=init pmi_version=1 pmi_subversion=1\n";

fn seeds() -> Vec<Vec<u8>> {
    let pmi_1_scripts = [
        "cmd=get_maxes\ncmd=get_appnum\ncmd=get_universe_size\ncmd=get_my_kvsname\n",
        "cmd=put kvsname=wireup-fuzz key=P0-card value=a b\ncmd=barrier_in\n\
         cmd=get kvsname=wireup-fuzz key=P0-card\ncmd=get key=PMI_process_mapping\ncmd=finalize\n",
        "cmd=publish_name service=s port=p\ncmd=lookup_name service=s\n\
         cmd=unpublish_name service=s\ncmd=abort exitcode=3 message=oh dear\n",
        "mcmd=spawn\nnprocs=2\nexecname=a\ntotspawns=2\nspawnssofar=1\narg1=x y\n\
         preput_key_0=k\npreput_val_0=v\ninfo_key_0=host\ninfo_val_0=n0\nendcmd\n\
         mcmd=spawn\nnprocs=1\nexecname=b\ntotspawns=2\nspawnssofar=2\n\
         info_key_0=wdir\ninfo_val_0=/\nendcmd\ncmd=lookup_name service=wireup.pmi.wireup-fuzz\n",
    ];
    let pmi_2_scripts = [
        "cmd=fullinit;pmirank=0;\ncmd=job-getid;thrid=0x1;\ncmd=info-getjobattr;key=universeSize;",
        "cmd=kvs-put;key=k;value=a;;b;\ncmd=kvs-fence;\ncmd=kvs-get;jobid=;key=k;\ncmd=finalize;",
        "cmd=info-getnodeattr;key=k;wait=TRUE;\ncmd=info-putnodeattr;key=k;value=v;\ncmd=ring;",
        "cmd=name-publish;name=s;port=p;\ncmd=name-lookup;name=s;\ncmd=name-unpublish;name=s;",
        "cmd=spawn;ppkey0=k;ppval0=v;subcmd=a;maxprocs=1;argv0=x;\ncmd=abort;isworld=TRUE;msg=m;",
    ];
    [
        tagged(0, pmi_1_scripts),
        tagged(0, pmi_2_scripts.map(|script| String::from_iter(script.lines().map(add_length)))),
        tagged(1, ["", "a;b=c;;", "; \n"]),
        tagged(2, [[0, 0, 1, 1, 0, 0, 1], [0, 1, 2, 2, 3, 3, 3]]),
    ]
    .concat()
}

fn check(input: &[u8]) {
    match input {
        [0, script @ ..] => check_framing(&run_script(script)),
        [1, value @ ..] if value.len() < 100_000 => {
            check_round_trip(&String::from_utf8_lossy(value))
        }
        [2, nodes @ ..] => check_mapping(&Vec::from_iter(nodes.iter().map(|&node| node.into()))),
        _ => {}
    }
}

fn add_length(body: &str) -> String {
    format!("{:<6}{body}", body.len())
}

/// Sends `init` and `script` as the only rank of a job, and returns all replies.
fn run_script(script: &[u8]) -> String {
    let agent = Agent::start(0, &[0], &create_link_settings(), Algorithm::Auto);
    let ((rank_end, agent_end), mut command) = (UnixStream::pair().unwrap(), Vec::new());
    let id = ProcId { job: JobId(0), rank: Rank(0) };
    frame::encode(&AgentCommand::AdoptPmiSocket(id), &mut command);
    wireup_sys::send_with_descriptors(&agent.host, &command, &[agent_end.as_fd()]).unwrap();
    drop(agent_end);

    let (mut host, mut replies) = (agent.host.try_clone().unwrap(), Vec::new());
    let is_written = AtomicBool::new(false);
    thread::scope(|scope| {
        // The mock host starts nothing: it answers each spawn with the existing job.
        scope.spawn(move || {
            while let Ok(event) = frame::read(&mut host) {
                if let AgentEvent::HostRequest(request_id, ..) = event {
                    let result = Ok(ServiceResponse::Namespace("child".into()));
                    frame::write(&mut host, &AgentCommand::HostResponse(request_id, result))
                        .unwrap();
                }
            }
        });
        // After an invalid request the agent closes the socket, which fails the write and the read.
        scope.spawn(|| {
            let _ = (&rank_end).write_all(&[INIT.as_bytes(), script].concat());
            is_written.store(true, Ordering::SeqCst);
            let _ = rank_end.shutdown(Shutdown::Write);
        });
        let mut buffer = [0; 4096];
        while let Ok(size_bytes @ 1..) = (&rank_end).read(&mut buffer) {
            replies.extend(&buffer[..size_bytes]);
            // The agent does not read again after a reply, so it misses a half-close that arrived
            // together with the request. Repeating it raises another event.
            if is_written.load(Ordering::SeqCst) {
                let _ = rank_end.shutdown(Shutdown::Write);
            }
        }
        agent.stop();
    });
    String::from_utf8(replies).unwrap()
}

/// Checks that each reply is one line, or has the length that precedes it. The last may be cut off,
/// because the agent does not wait for a rank whose socket it closes.
fn check_framing(mut replies: &str) {
    assert!(replies.starts_with("cmd=response_to_init "));
    while replies.len() > 10 {
        let end = match replies.starts_with("cmd=") {
            true => replies.find('\n').map(|newline| newline + 1),
            false => {
                assert!(replies[6..].starts_with("cmd="));
                Some(6 + replies[..6].trim().parse::<usize>().unwrap())
            }
        };
        replies = end.and_then(|end| replies.get(end..)).unwrap_or_default();
    }
}

/// Checks that a value that was put is read back unchanged, in both versions.
fn check_round_trip(value: &str) {
    let (line, escaped) = (value.replace('\n', ""), value.replace(';', ";;"));
    let script = [
        format!("cmd=put key=a value={line}\ncmd=get key=a\n"),
        add_length(&format!("cmd=kvs-put;key=b;value={escaped};")),
        add_length("cmd=kvs-get;key=b;"),
    ];
    let expected = [
        format!("cmd=put_result rc=0\ncmd=get_result rc=0 value={line}\n"),
        add_length("cmd=kvs-put-response;rc=0;"),
        add_length(&format!("cmd=kvs-get-response;rc=0;found=TRUE;value={escaped};")),
    ];
    let replies = run_script(script.concat().as_bytes());
    assert_eq!(replies.split_once('\n').unwrap().1, expected.concat());
}

/// Checks that the mapping fits a client's buffer, and that MPICH's decoding yields `nodes`.
fn check_mapping(nodes: &[usize]) {
    let mapping = ProcessMapping::from_nodes(nodes);
    let Some(text) = mapping.as_str() else { return };
    assert!(text.len() < MAX_VALUE_BYTES);
    let numbers = text.split(['(', ',', ')']).filter_map(|word| word.parse::<usize>().ok());
    let numbers = Vec::from_iter(numbers);
    let read = numbers.as_chunks().0.iter().flat_map(|&[first, count, ranks_per_node]| {
        (first..first + count).flat_map(move |node| iter::repeat_n(node, ranks_per_node))
    });
    assert_eq!(Vec::from_iter(read.cycle().take(nodes.len())), nodes);
}
