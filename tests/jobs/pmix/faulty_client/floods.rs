//! Scenarios in which a rank floods its agent with requests and reads no responses.

use std::{fs, sync::Arc, time::Duration};

use rustix::process::{Pid, Signal, kill_process};
use wireup_protocol::{
    client::{ClientRequest, DmodexRequest, DmodexWait, RequestId},
    collective::{Annotation, CollectiveKind, ContextId, Contribution, Signature},
    service::{DirectoryRequest, Persistence, ServiceRequest},
};
use wireup_types::{
    Range, Scope,
    limits::{ABANDONED_GROUPS, TIMEOUTS},
};

use crate::{
    CORRECT_RANK_COUNT,
    invalid_requests::make_event,
    raw_client::{RawClient, make_members, make_proc_id},
    read_status_mib,
};

const MIB: usize = 1 << 20;

pub fn run_scenario(name: &str) {
    let mut client = RawClient::connect();
    let own_id = client.id;
    let fence = |count, contribution| {
        let (kind, members) = (
            CollectiveKind::Fence { group: None, count: Some(count) },
            make_members(&[own_id.rank.0 - 1, own_id.rank.0]),
        );
        ClientRequest::Collective(RequestId(0), Arc::new(Signature { kind, members }), contribution)
    };
    let directory_request = |request| {
        ClientRequest::Service(RequestId(0), Box::new(ServiceRequest::Directory(request)))
    };
    let max_peak_mib = match name {
        "events" => {
            let notification = ClientRequest::Notify(
                Some(make_members(&[own_id.rank.0])),
                make_event(vec![0; 30_000]),
            );
            (0..5000).for_each(|_| assert!(client.send(&notification)));
            let key = Some("exchange_complete".to_owned());
            for owner in (0..CORRECT_RANK_COUNT).map(make_proc_id) {
                let request =
                    DmodexRequest { owner, key: key.clone(), wait: DmodexWait::Unlimited };
                client
                    .send_and_wait(|request_id| ClientRequest::Dmodex(request_id, request))
                    .unwrap();
            }
            client.finalize();
            100
        }
        "events_for_a_stopped_node" => {
            flood_stopped_node(&mut client);
            client.finalize();
            40
        }
        "responses" => {
            let data = vec![("large".into(), vec![0; 8 * MIB].into())];
            client.send(&directory_request(DirectoryRequest::Publish(
                Range::Session,
                Persistence::Session,
                data,
            )));
            let (range, keys) = (Range::Session, vec!["large".into()]);
            let lookup = directory_request(DirectoryRequest::Lookup {
                range,
                keys,
                wait_for: 1,
                timeout: None,
            });
            (0..1000).for_each(|_| _ = client.send(&lookup));
            while client.poll_connection() {}
            450
        }
        "timeouts" => {
            let zero_timeout =
                Contribution { timeout: Some(Duration::ZERO), ..Contribution::default() };
            for count in 0..=TIMEOUTS.max as u64 {
                client.send(&fence(count, zero_timeout.clone()));
                if count % 20_000 == 0 {
                    client.is_connected();
                }
            }
            while client.poll_connection() {}
            250
        }
        "large_collectives" => {
            let annotations =
                vec![Annotation::GroupInfo(own_id, "key".into(), vec![0; 30 * MIB].into())];
            let contribution = Contribution { annotations, ..Contribution::default() };
            (0..).find(|&count| !client.send(&fence(count, contribution.clone())));
            450
        }
        "abandoned_groups" => {
            let groups = (0..=ABANDONED_GROUPS.max as u64).map(|n| ContextId(n << 40)).collect();
            client.send(&ClientRequest::Finalize(Default::default(), groups));
            while client.poll_connection() {}
            450
        }
        "same_value" => {
            let commit =
                ClientRequest::Commit(vec![(Scope::Global, "key".into(), vec![0; 20_000].into())]);
            (0..2000).for_each(|_| assert!(client.send(&commit)));
            assert!(client.is_connected() && read_status_mib(client.agent_pid, "RssShmem:") < 4);
            client.finalize();
            40
        }
        "replaced_values" => {
            let put = |fill| vec![(Scope::Global, "key".into(), vec![fill as u8; 20_000].into())];
            (0..2000).for_each(|fill| assert!(client.send(&ClientRequest::Commit(put(fill)))));
            assert!(client.is_connected() && read_status_mib(client.agent_pid, "RssShmem:") < 4);
            client.finalize();
            40
        }
        "new_values" => {
            let put =
                |number| vec![(Scope::Global, format!("key {number}"), vec![1; 200_000].into())];
            (0..).find(|&number: &u32| !client.send(&ClientRequest::Commit(put(number))));
            return;
        }
        "reconnections" => {
            let mut old_connections = Vec::new();
            for _ in 0..200 {
                client.finalize();
                old_connections.push(std::mem::replace(&mut client, RawClient::connect()));
            }
            assert!(fs::read_dir(format!("/proc/{}/fd", client.agent_pid)).unwrap().count() < 40);
            client.finalize();
            40
        }
        _ => panic!("unknown flood scenario {name:?}"),
    };
    let peak = read_status_mib(client.agent_pid, "VmHWM:");
    assert!(
        peak < max_peak_mib,
        "the agent's peak RSS is {peak} MiB, expected less than {max_peak_mib}"
    );
}

/// Sends 60 MB of events to rank 0 while rank 0's agent is stopped for one second.
fn flood_stopped_node(client: &mut RawClient) {
    let (owner, key) = (make_proc_id(0), Some("exchange_complete".into()));
    client.send_and_wait(|request_id| {
        ClientRequest::Dmodex(request_id, DmodexRequest { owner, key, wait: DmodexWait::Unlimited })
    });
    let agent = fs::read_to_string("agent-of-0").unwrap().trim().parse().unwrap();
    let agent = Pid::from_raw(agent).unwrap();
    kill_process(agent, Signal::STOP).unwrap();
    let resume_thread = std::thread::spawn(move || {
        std::thread::sleep(Duration::from_secs(1));
        kill_process(agent, Signal::CONT).unwrap();
    });
    let mut notification = make_event(vec![0; 100_000]);
    notification.info.push(wireup_types::Info::new(wireup_types::keys::EVENT_DO_NOT_CACHE, true));
    let notification = ClientRequest::Notify(Some(make_members(&[0])), notification);
    (0..600).for_each(|_| assert!(client.send(&notification)));
    resume_thread.join().unwrap();
    assert!(client.is_connected());
}
