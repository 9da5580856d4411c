//! Real launchers, which `scripts/test-launchers` installs before it runs these.
#![cfg(feature = "cli")]

use crate::{
    command::{STUBBORN, await_death, await_pids, tierce},
    harness::{IS_RANK, Job, Port, Process, all_succeed, clean_command, eventually, given},
    hosts::{Logged, send},
    namespaces::in_namespaces,
    reference::check_sum,
};
use rustix::process::Signal;
use std::{net::TcpStream, process::Command};
use tempfile::TempDir;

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

/// A real sshd at 127.0.0.x, with its default limit on logins that are under way.
struct Sshd {
    folder: TempDir,
    port: Port,
    _server: Process,
}

impl Sshd {
    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let port = Port::reserve();
        let at = folder.path().display();
        let script = format!(include_str!("sshd.sh"), folder = at, port = port.0);
        let _server = clean_command("sh").args(["-c", &script]).spawn_logged();
        eventually("sshd", || TcpStream::connect(("127.0.0.2", port.0)).ok());
        Self { folder, port, _server }
    }

    /// The launcher finds this folder's `ssh` first, so it uses its own options and none of the user's.
    fn run(&self, flags: &str) -> Command {
        let mut command = tierce(&format!("run -x {IS_RANK}=1 {flags} --"));
        command.env("PATH", format!("{}:{}", self.folder.path().display(), given("PATH")));
        command
    }
}

#[test]
#[ignore = "needs sshd: scripts/test-launchers"]
fn under_sshd() {
    let job = job();
    let sshd = Sshd::start();
    let hosts = "--hosts 127.0.0.1:2,127.0.0.2:1";
    assert_starts_three(&job, &mut sshd.run(hosts));
    let list = sshd.folder.path().join("hosts");
    std::fs::write(&list, format!("Alias:2\nwrong-port port={}", sshd.port.0)).unwrap();
    assert_starts_three(&job, &mut sshd.run(&format!("--hostfile {}", list.display())));

    let launcher = sshd.run(hosts).args(["sh", "-c", STUBBORN]).spawn_logged();
    let pids = await_pids(&launcher, 6);
    launcher.signal(Signal::KILL);
    await_death(&pids);

    for (flags, words) in [
        ("--hosts stranger", "Permission denied"),
        ("--hosts stranger --rsh ssh", "Permission denied"),
        ("--hosts 127.0.0.1,127.0.0.3", "cannot use 127.0.0.3"),
        ("--hosts 127.0.0.1,gone-behind", "open failed"),
    ] {
        let (status, text) = Process::start(sshd.run(flags).arg("true")).end();
        assert!(
            !status.success() && text.contains("cannot use ") && text.contains(words),
            "{text}"
        );
    }
}

#[test]
#[ignore = "needs sshd: scripts/test-launchers"]
fn under_sshd_a_job_restarts_after_losing_a_connection() {
    let job = Job::of(|ctx| {
        check_sum(&ctx)?;
        if given("TIERCE_RESTART_COUNT") == "0" {
            if ctx.rank() == 2 {
                println!("pids {}", std::os::unix::process::parent_id());
            }
            ctx.recv(&mut [0], (ctx.rank() + 1) % 3)?;
        }
        check_sum(&ctx).map(|()| println!("one of 3 ranks"))
    });
    let sshd = Sshd::start();
    let mut run = sshd.run("--hosts 127.0.0.1:2,127.0.0.2:1 --max-restarts 1");
    let launcher = run.args(&job.program).spawn_logged();
    let agent = await_pids(&launcher, 1).remove(0);
    let status = std::fs::read_to_string(format!("/proc/{agent}/status")).unwrap();
    let session = status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap();
    send(session.trim(), Signal::KILL);
    let text = all_succeed([launcher]).concat();
    assert!(text.contains("127.0.0.2 was lost") && text.matches("one of 3").count() == 3, "{text}");
}

#[test]
#[ignore = "needs sshd: scripts/test-launchers"]
fn under_sshd_a_hundred_hosts_start_behind_one_jump_host() {
    let sshd = Sshd::start();
    let launcher = sshd.run("--hosts behind[1-100]:1").args(["echo", "up"]).spawn_logged();
    assert_eq!(all_succeed([launcher]).concat().matches("] up").count(), 100);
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

/// In its first try, the worker of agent `b` fails or loses its machine, while that of `a` computes. Only
/// one agent then counts a restart.
fn restarts_under_torchrun(is_replaced: bool) {
    let job = Job::of(|ctx| {
        check_sum(&ctx)?;
        let marker = format!("{}/struck", given("FOLDER"));
        let is_first_try = !std::fs::exists(&marker).unwrap();
        ctx.barrier()?;
        if is_first_try && given("AGENT") == "b" {
            std::fs::write(marker, "").unwrap();
            if given("IS_REPLACED") == "true" {
                send(&std::os::unix::process::parent_id().to_string(), Signal::KILL);
            }
            std::process::exit(1);
        }
        if is_first_try && given("IS_REPLACED") == "false" {
            std::thread::sleep(std::time::Duration::from_secs(1000));
        }
        ctx.barrier().map(|()| println!("formed again"))
    });
    let folder = tempfile::tempdir().unwrap();
    let agent = |name: &str| {
        let flags = format!(
            "--nnodes 2 --max-restarts 3 --rdzv-backend c10d --rdzv-id job --rdzv-endpoint 127.0.0.1:{} \
             --rdzv-conf is_host={},keep_alive_interval=1,keep_alive_max_attempt=10 --local-addr 127.0.0.1 --no-python",
            job.port.0,
            name == "a"
        );
        let mut agent = installed("torch-newest/bin/torchrun", &flags);
        agent.args(&job.program).env(IS_RANK, "1").env("AGENT", name).env("FOLDER", folder.path());
        // While torchrun shares its store, it never starts the workers of a new machine.
        agent.env("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", u8::from(is_replaced).to_string());
        agent.env("IS_REPLACED", is_replaced.to_string()).spawn_logged()
    };
    let first = agent("a");
    let mut second = agent("b");
    if is_replaced {
        assert!(!second.end().0.success());
        second = agent("c");
    }
    for text in all_succeed([first, second]) {
        assert!(text.contains("formed again"), "{text}");
    }
}

#[test]
#[ignore = "needs PyTorch: scripts/test-launchers"]
fn under_torchrun_a_job_forms_again_after_one_agents_worker_fails() {
    restarts_under_torchrun(false);
}

#[test]
#[ignore = "needs PyTorch: scripts/test-launchers"]
fn under_torchrun_a_replacement_machine_joins() {
    restarts_under_torchrun(true);
}

/// The launcher tells no size, so the ranks must refuse to train alone.
fn under_sizeless(program: &str, flags: &str) {
    let job = job();
    let launch = |size: &str| {
        let mut launcher = installed(program, flags);
        launcher.arg("env").args([&format!("{IS_RANK}=1"), "MASTER_ADDR=127.0.0.1", size]);
        launcher
            .arg(format!("MASTER_PORT={}", job.port.0))
            .args(&job.program)
            .spawn_logged()
            .end()
            .1
    };
    let text = launch("WORLD_SIZE=");
    assert!(text.contains("set WORLD_SIZE") && !text.contains("one of 1"), "{text}");
    let text = launch("WORLD_SIZE=3");
    assert_eq!(text.matches("one of 3 ranks").count(), 3, "{text}");
}

#[test]
#[ignore = "needs Open MPI: scripts/test-launchers"]
fn under_openmpis_prterun() {
    under_sizeless("openmpi/bin/prterun", "--allow-run-as-root --map-by :oversubscribe -n 3");
}

#[test]
#[ignore = "needs MPICH: scripts/test-launchers"]
fn under_mpich_with_a_pmi_port() {
    under_sizeless("mpich/bin/mpiexec", "-pmi-port -n 3");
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
    let script = include_str!("slurm.sh").replace("COMMAND", env!("CARGO_BIN_EXE_tierce"));
    let text = in_namespaces(&job(), &script).unwrap();
    assert_eq!(text.matches("one of 3 ranks").count(), 12, "{text}");
    assert!(text.contains("task 0 is on n2") && text.contains("without srun"), "{text}");
}
