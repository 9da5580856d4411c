//! The example as real processes, against PyTorch's result.

use candle_core::{Device, Tensor, safetensors};
use socket2::{Domain, Socket, Type};
use std::{
    io::{BufRead, BufReader},
    net::{Ipv4Addr, SocketAddr},
    process::{Child, Command, Stdio},
};

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/data");

/// From now on the kernel lends this port to nobody else, though a rank can listen on it.
fn reserve_port() -> u16 {
    let socket = Box::leak(Box::new(Socket::new(Domain::IPV4, Type::STREAM, None).unwrap()));
    socket.set_reuse_address(true).unwrap();
    socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into()).unwrap();
    socket.local_addr().unwrap().as_socket().unwrap().port()
}

fn command(node: usize, mode: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_digits"));
    command.args(mode.split(' ')).args(arguments).stdout(Stdio::piped()).env_clear();
    command.env("TIERCE_IFACE", format!("127.0.0.{}", node + 1)).env("TIERCE_TIMEOUT", "120");
    command
}

/// One process for each entry of `nodes`, which gives its node.
fn start(nodes: &[usize], mode: &str, arguments: &[&str]) -> Vec<Child> {
    start_at(reserve_port(), nodes, mode, arguments)
}

fn start_at(port: u16, nodes: &[usize], mode: &str, arguments: &[&str]) -> Vec<Child> {
    let rank = |(rank, node): (usize, &usize)| {
        command(*node, mode, arguments)
            .envs(
                [("RANK", rank), ("WORLD_SIZE", nodes.len()), ("MASTER_PORT", port.into())]
                    .map(|(name, value)| (name, value.to_string())),
            )
            .env("MASTER_ADDR", "127.0.0.1")
            .spawn()
            .unwrap()
    };
    nodes.iter().enumerate().map(rank).collect()
}

/// Gives what they printed.
fn succeed(ranks: Vec<Child>) -> String {
    let outputs: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
    assert!(outputs.iter().all(|output| output.status.success()), "{outputs:?}");
    outputs.into_iter().map(|output| String::from_utf8(output.stdout).unwrap()).collect()
}

fn accuracy(printed: &str) -> f32 {
    printed.split_once("test accuracy: ").unwrap().1.trim_end_matches(['%', '\n']).parse().unwrap()
}

#[test]
fn thirty_steps_end_within_a_ten_thousandth_of_pytorch_in_every_synchronous_mode() {
    let folder = tempfile::tempdir().unwrap();
    let init = format!("{DATA}/init.safetensors");
    let saved = folder.path().join("model");
    let expected =
        safetensors::load(format!("{DATA}/after-30-steps.safetensors"), &Device::Cpu).unwrap();
    for (mode, nodes) in [
        ("data-parallel", &[0][..]),
        ("data-parallel", &[0, 0, 1, 1]),
        ("data-parallel", &[0, 0, 0, 0, 1, 1, 2]),
        ("parameter-server --servers 2 --sync sync", &[0, 0, 0, 0, 1, 1, 1, 2, 2]),
        ("pipeline --stages 2 --shards 2 --micro-batches 4", &[0, 0, 0, 0, 1, 1, 1, 1]),
        ("pipeline --stages 4 --micro-batches 7", &[0, 0, 1, 1]),
        ("pipeline --stages 5 --micro-batches 1", &[0, 0, 0, 1, 1]),
        ("pipeline --stages 1 --shards 3 --micro-batches 2", &[0, 0, 1]),
    ] {
        succeed(start(
            nodes,
            mode,
            &["--init", &init, "--steps", "30", "--save", saved.to_str().unwrap()],
        ));
        let found = safetensors::load(&saved, &Device::Cpu).unwrap();
        let furthest = |(name, expected): (&String, &Tensor)| {
            let difference = (&found[name] - expected).unwrap();
            difference.abs().unwrap().max_all().unwrap().to_scalar::<f32>().unwrap()
        };
        let furthest = expected.iter().map(furthest).max_by(f32::total_cmp).unwrap();
        std::fs::remove_file(&saved).unwrap();
        println!("{mode} on {nodes:?}: {furthest:e}");
        assert!(furthest < 1e-4 && found.len() == expected.len());
    }
}

#[test]
fn training_reaches_its_accuracy_through_the_death_of_rank_0() {
    let mut ranks = start(
        &[0, 0, 1, 1],
        "data-parallel --survive",
        &["--init", &format!("{DATA}/init.safetensors")],
    );
    let mut first = ranks.remove(0);
    let mut progress = BufReader::new(first.stdout.take().unwrap());
    progress.read_line(&mut String::new()).unwrap();
    first.kill().and_then(|()| first.wait()).unwrap();
    let printed = succeed(ranks);
    assert!(
        printed.contains("going on with ranks [1, 2, 3]") && accuracy(&printed) >= 88.0,
        "{printed}"
    );
}

#[test]
fn a_newcomer_gets_the_model_and_finishes_alone() {
    let port = reserve_port();
    let mode = "data-parallel --survive";
    let init = ["--init", &format!("{DATA}/init.safetensors")];
    let newcomer = command(2, mode, &[]).env("TIERCE_JOIN", format!("127.0.0.2:{port}")).spawn();
    let mut founders = start_at(port, &[0, 1], mode, &init);
    let mut lines = BufReader::new(founders[0].stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("going on with 3 ranks")));
    assert!(lines.any(|line| line.starts_with("step ")));
    for founder in &mut founders {
        founder.kill().and_then(|()| founder.wait()).unwrap();
    }
    let printed = succeed(vec![newcomer.unwrap()]);
    assert!(accuracy(&printed) >= 88.0, "{printed}");
}

#[test]
fn the_asynchronous_modes_reach_their_accuracy() {
    for mode in ["async", "async --replicas 4", "half-async --replicas 3"] {
        let mode = format!("parameter-server --servers 2 --sync {mode}");
        let init = ["--init", &format!("{DATA}/init.safetensors")];
        let printed = succeed(start(&[0, 0, 1, 1], &mode, &init));
        assert!(accuracy(&printed) >= 88.0, "{mode}: {printed}");
    }
}
