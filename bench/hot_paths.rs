//! Measures each step of a collective in one process, so that no time is spent waiting for peers.

use std::hint::black_box;

use criterion::Criterion;
use wireup_client::{Client, Scope, Value};
use wireup_collectives::{AlgorithmConfig, Engine, EngineTypes, OperationId, Output, Team};
use wireup_shm::{Pipe, PipeReader, PipeWriter, ShmBarrier};
use wireup_types::NodeId;

fn bench_shared_memory(criterion: &mut Criterion) {
    let barrier = ShmBarrier::default();
    criterion.bench_function("barrier of 32 ranks", |bencher| {
        bencher.iter(|| (0..32).for_each(|_| _ = black_box(barrier.arrive(7, 32, || 0))));
    });
    let (pipe, mut writer, mut reader) =
        (Pipe::<4096>::default(), PipeWriter::default(), PipeReader::default());
    for size in [32, 16 << 10] {
        let (message, mut received) = (vec![1; size], Vec::new());
        criterion.bench_function(&format!("pipe of {size} bytes"), |bencher| {
            bencher.iter(|| {
                received.clear();
                writer.write(&pipe, &message);
                reader.read(&pipe, &mut received)
            });
        });
    }
}

fn bench_client(criterion: &mut Criterion) {
    let client = Client::alone().unwrap();
    let members = [client.me().clone()];
    client.put(Scope::Global, "key", &Value::Bytes(vec![1; 1024])).unwrap();
    criterion.bench_function("get of 1 KiB", |bencher| {
        bencher.iter(|| client.get(&members[0], "key", &[]).unwrap().wait().unwrap());
    });
    criterion.bench_function("fence", |bencher| {
        bencher.iter(|| client.fence(&[], &[]).unwrap().wait().unwrap())
    });
    criterion.bench_function("construct and destruct", |bencher| {
        bencher.iter(|| {
            client.construct("group", &members, &[]).unwrap().wait().unwrap();
            client.destruct("group", &[]).unwrap().wait().unwrap();
        });
    });
    client.finalize().unwrap();
}

struct UnitTypes;

impl EngineTypes for UnitTypes {
    type Annotation = ();
    type Signature = ();
    type RemoteBuffer = ();
}

fn bench_agreement(criterion: &mut Criterion) {
    for nodes in [2, 16, 256] {
        let (team, operation_id): (Team, _) =
            ((0..nodes).map(NodeId).collect(), OperationId([0; 16]));
        let mut engines: Vec<Engine<UnitTypes>> =
            (0..nodes).map(|node| Engine::new(NodeId(node), AlgorithmConfig::AUTO)).collect();
        criterion.bench_function(&format!("agreement of {nodes} nodes"), |bencher| {
            bencher.iter(|| {
                for engine in &mut engines {
                    engine.open(operation_id, team.clone(), ());
                    engine.vote(operation_id, Vec::new(), None);
                }
                let mut pending_nodes = team.nodes().to_vec();
                while let Some(from) = pending_nodes.pop() {
                    while let Some(output) = engines[from.0 as usize].poll_output() {
                        if let Output::Send(to, message) = output {
                            engines[to.0 as usize].handle_message(from, message);
                            pending_nodes.push(to);
                        }
                    }
                }
            });
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    [bench_shared_memory, bench_client, bench_agreement]
        .iter()
        .for_each(|benches| benches(&mut criterion));
    criterion.final_summary();
}
