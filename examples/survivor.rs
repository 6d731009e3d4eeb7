//! Exchanges addresses, forms a group, and destructs it although a member has died.
//!
//! ```text
//! cargo build --example survivor
//! wireup run --keep-going --local-nodes 2 -n 4 target/debug/examples/survivor
//! ```

use std::{error::Error, process, sync::mpsc};

use wireup_client::Client;

fn main() -> Result<(), Box<dyn Error>> {
    let client = Client::connect()?;
    let (rank, size) = (client.rank(), client.size());

    client.share("address", format!("port-{}", 4000 + rank))?;
    client.exchange()?.wait()?;
    let address: String = client.get_as(&client.peer((rank + 1) % size), "address")?;

    let group = client.group("solvers").survive_losses().construct()?.wait()?;
    let (sender, losses) = mpsc::channel();
    group.on_loss(move |member| _ = sender.send(member))?;
    if rank == size - 1 {
        process::exit(9);
    }
    group.destruct()?.wait()?;

    println!("rank {rank}: next is at {address}, outlived rank {}", losses.recv()?.rank);
    Ok(client.finalize()?)
}
