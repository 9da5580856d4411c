//! Real launchers, which `scripts/test-launchers` installs before it runs these.
#![cfg(feature = "cli")]

use crate::{
    command::{STUBBORN, await_death, await_pids, tierce},
    harness::{IS_RANK, Job, Port, Process, all_succeed, clean_command, eventually, given},
    hosts::Logged,
    namespaces::in_namespaces,
    reference::check_sum,
};
use rustix::process::Signal;
use std::process::Command;

fn job() -> Job {
    Job::of(|ctx| check_sum(&ctx).map(|()| println!("one of {} ranks", ctx.world_size())))
}

fn installed(program: &str, flags: &str) -> Command {
    let mut command = clean_command(format!("{}/{program}", given("TEST_TOOLS")));
    command.args(flags.split_whitespace());
    command
}

/// The launcher has the variables of another one around it.
fn assert_starts_three(job: &Job, launcher: &mut Command) {
    let outer =
        [("RANK", "5"), ("WORLD_SIZE", "9"), ("SLURM_PROCID", "5"), ("SLURM_STEP_NUM_TASKS", "9")];
    let launcher =
        launcher.args(&job.program).envs(outer).env(IS_RANK, "1").env("TIERCE_TIMEOUT", "30");
    let text = all_succeed([launcher.spawn_logged()]).concat();
    assert_eq!(text.matches("one of 3 ranks").count(), 3, "{text}");
}

#[test]
#[ignore = "needs sshd: scripts/test-launchers"]
fn under_sshd() {
    let job = job();
    let folder = tempfile::tempdir().unwrap();
    let port = Port::reserve();
    let path = |name: &str| folder.path().join(name).display().to_string();
    for key in ["host", "user", "stranger"] {
        all_succeed([clean_command("ssh-keygen")
            .args(["-q", "-t", "ed25519", "-N", "", "-f", &path(key)])
            .spawn_logged()]);
    }
    let host = path("host");
    let keys = path("user.pub");
    let settings = format!(
        "Port {}\nListenAddress 127.0.0.1\nListenAddress 127.0.0.2\nHostKey {host}\nAuthorizedKeysFile {keys}\n\
         StrictModes no\nPidFile none\nUsePAM yes\n",
        port.0
    );
    std::fs::write(path("sshd_config"), settings).unwrap();
    std::fs::create_dir_all("/run/sshd").unwrap();
    let _server = clean_command("/usr/sbin/sshd")
        .args(["-D", "-e", "-f", &path("sshd_config")])
        .spawn_logged();
    eventually("sshd", || std::net::TcpStream::connect(("127.0.0.2", port.0)).ok());

    // The launcher finds this `ssh` first, so it uses its own options and none of the user's.
    let ssh = format!(
        "#!/bin/sh\nexec /usr/bin/ssh -F none -p {} -i {}/$KEY -o IdentitiesOnly=yes -o StrictHostKeyChecking=no \
         -o UserKnownHostsFile=/dev/null \"$@\"",
        port.0,
        folder.path().display()
    );
    all_succeed([clean_command("sh")
        .args(["-c", "echo \"$1\" > $0 && chmod +x $0", &path("ssh"), &ssh])
        .spawn_logged()]);
    let run = |key: &str, flags: &str| {
        let mut command = tierce(&format!("run -x {IS_RANK}=1 {flags} --"));
        command.env("PATH", path("") + ":" + &given("PATH")).env("KEY", key);
        command
    };
    let hosts = "--hosts 127.0.0.1:2,127.0.0.2:1";
    assert_starts_three(&job, &mut run("user", hosts));

    let launcher = run("user", hosts).args(["sh", "-c", STUBBORN]).spawn_logged();
    let pids = await_pids(&launcher, 6);
    launcher.signal(Signal::KILL);
    await_death(&pids);

    for (key, flags, words) in [
        ("stranger", "--hosts 127.0.0.2", "Permission denied"),
        ("stranger", "--hosts 127.0.0.2 --rsh ssh", "Permission denied"),
        ("user", "--hosts 127.0.0.1,127.0.0.3", "cannot use 127.0.0.3"),
    ] {
        let (status, text) = Process::start(run(key, flags).arg("true")).end();
        assert!(
            !status.success() && text.contains("cannot use 127.0.0.") && text.contains(words),
            "{text}"
        );
    }
}

#[test]
#[ignore = "needs PyTorch: scripts/test-launchers"]
fn under_torchrun() {
    let job = job();
    let flags = format!(
        "--nproc-per-node 3 --master-addr 127.0.0.1 --master-port {} --no-python",
        job.port.0
    );
    assert_starts_three(&job, &mut installed("torch-newest/bin/torchrun", &flags));
}

fn under_mpirun(program: &str, flags: &str) {
    let job = job();
    let text =
        installed(program, flags).args(&job.program).env(IS_RANK, "1").spawn_logged().end().1;
    assert!(text.contains("set MASTER_ADDR"), "{text}");
    let address = [("MASTER_ADDR", "127.0.0.1".into()), ("MASTER_PORT", job.port.0.to_string())];
    assert_starts_three(&job, installed(program, flags).envs(address));
}

#[test]
#[ignore = "needs Open MPI: scripts/test-launchers"]
fn under_openmpi() {
    under_mpirun("openmpi/bin/mpirun", "--allow-run-as-root --oversubscribe -n 3");
}

#[test]
#[ignore = "needs MPICH: scripts/test-launchers"]
fn under_mpich() {
    under_mpirun("mpich/bin/mpirun", "-n 3");
}

#[test]
#[ignore = "needs Paddle: scripts/test-launchers"]
fn under_paddle() {
    let job = job();
    let logs = tempfile::tempdir().unwrap();
    let mut launch = installed(
        "paddle/bin/python",
        "-m paddle.distributed.launch --host 127.0.0.1 --nproc_per_node 3 --log_dir",
    );
    all_succeed([launch.arg(logs.path()).args(&job.program).env(IS_RANK, "1").spawn_logged()]);
    let log =
        |rank| std::fs::read_to_string(logs.path().join(format!("workerlog.{rank}"))).unwrap();
    assert!((0..3).all(|rank| log(rank).contains("one of 3 ranks")));
}

#[test]
#[ignore = "needs Paddle: scripts/test-launchers"]
fn under_paddle_with_servers() {
    let job = Job::of(|ctx| {
        check_sum(&ctx).map(|()| println!("rank {}, servers {:?}", ctx.rank(), ctx.server_count()))
    });
    let logs = tempfile::tempdir().unwrap();
    let mut launch = installed(
        "paddle/bin/python",
        "-m paddle.distributed.launch --host 127.0.0.1 --server_num 2 --trainer_num 3 --log_dir",
    );
    all_succeed([launch.arg(logs.path()).args(&job.program).env(IS_RANK, "1").spawn_logged()]);
    let log = std::fs::read_to_string(logs.path().join("serverlog.1")).unwrap();
    assert!(log.contains("rank 4, servers Some(2)"), "{log}");
}

#[test]
#[ignore = "needs Slurm: scripts/test-launchers"]
fn under_slurm() {
    let script = include_str!("slurm.sh").replace("TIERCE", env!("CARGO_BIN_EXE_tierce"));
    let text = in_namespaces(&job(), &script).unwrap();
    assert_eq!(text.matches("one of 3 ranks").count(), 6, "{text}");
}
