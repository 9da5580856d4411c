//! Launching on several hosts, through a mock of ssh. `launchers.rs` uses the real one.
#![cfg(feature = "cli")]

use crate::{
    command::{STUBBORN, await_death, await_pids, sorted_lines, tierce},
    harness::{IS_RANK, Job, Process, all_succeed},
    recovery::{die, recover},
    reference::check_sum,
};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::PathBuf,
    process::Command,
};
use tempfile::TempDir;

/// As ssh does, it prints a banner, and starts a shell with another folder and no variables.
const RSH: &str = r#"
folder=$(dirname "$0")
[ "$1" != -p ] || { echo "port $2 for $3" >> "$folder/ports"; shift 2; }
echo "$1 $$ $2" >> "$folder/calls"
case $1 in
down) echo "connect to host down: No route to host" >&2; exit 255 ;;
old) echo "tierce agent 0.0.1"; exec sleep 100 ;;
bare) exec sh -c "exec no-tierce agent" ;;
asks) echo -n password: > /dev/tty || exit 255 ;;
denies) echo "Permission denied (publickey). Connection closed by UNKNOWN port 65535" >&2; exit 255 ;;
behind*)
    for place in 1 2 3 4 5 6 7 8 9 10 none; do mkdir "$folder/login-$place" 2> /dev/null && break; done
    [ $place != none ] || { echo "kex_exchange_identification: read: Connection reset by peer" >&2; exit 255; }
    sleep 0.3; rmdir "$folder/login-$place" ;;
esac
printf 'Welcome'
cd / && exec env -i PATH=/usr/bin:/bin OMP_NUM_THREADS=7 sh -c "$2"
"#;

pub struct Hosts(TempDir);

pub fn send(pid: &str, signal: Signal) {
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal).unwrap();
}

impl Hosts {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("rsh"), RSH).unwrap();
        Self(folder)
    }

    pub fn tierce(&self, flags: &str) -> Command {
        let mut command = tierce(flags);
        command.current_dir(self.0.path()).arg(format!("--rsh=sh {}/rsh", self.0.path().display()));
        command
    }

    pub fn shell(&self, flags: &str, line: &str) -> Process {
        Process::start(self.tierce(flags).args(["--", "sh", "-c", line]))
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    /// The number of the process that was started for this host.
    pub fn agent(&self, host: &str) -> String {
        let calls = self.read("calls");
        let call = calls.lines().find_map(|call| call.strip_prefix(&format!("{host} ")));
        call.unwrap().split(' ').next().unwrap().into()
    }

    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.0.path().join(file)).unwrap_or_default()
    }
}

#[test]
fn a_host_file_starts_a_job_over_one_connection_a_host() {
    let job = Job::of(|ctx| {
        assert_eq!((ctx.node_count(), ctx.local_rank()), (2, [0, 1, 0, 2][ctx.rank()]));
        check_sum(&ctx)
    });
    let hosts = Hosts::new();
    std::fs::write(
        hosts.0.path().join("hosts"),
        "\u{feff}127.0.0.1 slots=2\r\n127.0.0.2 # spare\r\n127.0.0.1",
    )
    .unwrap();
    let mut run = hosts.tierce(&format!("run --hostfile hosts -x {IS_RANK}=1"));
    all_succeed([Process::start(run.arg("--").args(&job.program).env("TIERCE_TOKEN", "hush"))]);
    assert!(hosts.read("calls").lines().count() == 2 && !hosts.read("calls").contains("hush"));
}

#[test]
fn the_folder_the_chosen_variables_and_any_arguments_arrive_as_they_are() {
    let hosts = Hosts::new();
    let odd = ["two  words", "it's \"so\"", "$(touch oops) `id` *", "", "-n"];
    let mut run = hosts.tierce("run --hosts a:1 -x KEPT");
    run.args([
        "--",
        "sh",
        "-c",
        r#"echo "$PWD $KEPT $TIERCE_LOG ${LEFT-}"; printf '<%s>' "$@""#,
        "sh",
    ])
    .args(odd);
    let text = all_succeed([Process::start(run.envs([
        ("KEPT", "a 'b'"),
        ("LEFT", "x"),
        ("TIERCE_LOG", "info"),
    ]))]);
    let folder = hosts.0.path().canonicalize().unwrap();
    assert_eq!(
        text[0],
        format!("[rank 0] {} a 'b' info \n[rank 0] <{}>\n", folder.display(), odd.join("><"))
    );
}

#[test]
fn every_host_that_cannot_be_used_is_named_and_nothing_starts() {
    let hosts = Hosts::new();
    let (status, text) =
        hosts.shell("run --hosts good:1,down,old,bare,asks,denies", "touch started").end();
    for words in [
        "use down: tierce did not start there: connect to",
        "use old: it has tierce \"0.0.1\"",
        "use bare: ",
        "use asks: ",
        "use denies: tierce did not start there: Permission denied",
    ] {
        assert!(status.code() == Some(1) && text.contains(words), "{text}");
    }
    assert!(!hosts.path("started").exists() && hosts.read("calls").lines().count() == 6);
    await_death(
        &hosts
            .read("calls")
            .lines()
            .map(|call| call.split(' ').nth(1).unwrap().into())
            .collect::<Vec<_>>(),
    );

    let (status, text) =
        Process::start(hosts.tierce("run --hosts a:1").args(["--", "no-such"])).end();
    assert!(
        status.code() == Some(127) && text.contains("on a, cannot start \"no-such\""),
        "{text}"
    );
    let (status, text) = hosts.shell("run --hosts -oProxyCommand=x", "true").end();
    assert!(status.code() == Some(2) && text.contains("is no host"), "{text}");
}

#[test]
fn no_process_outlives_the_launcher_or_its_connection() {
    for (victim, signal) in [
        ("launcher", Signal::INT),
        ("launcher", Signal::KILL),
        ("launcher", Signal::STOP),
        ("b", Signal::KILL),
    ] {
        let hosts = Hosts::new();
        let launcher = hosts
            .tierce("run --hosts a:1,b:1 --grace 1")
            .args(["--", "sh", "-c", STUBBORN])
            .env("TIERCE_PEER_TIMEOUT", "3")
            // The kernel would resume a stopped launcher in the test's group if that were orphaned.
            .process_group(0)
            .spawn_logged();
        let pids = await_pids(&launcher, 4);
        println!("sending {signal:?} to {victim}");
        match victim {
            "launcher" => launcher.signal(signal),
            host => send(&hosts.agent(host), signal),
        }
        await_death(&pids);
        assert!(victim == "launcher" || launcher.end().1.contains("b was lost"));
    }
}

#[test]
fn a_failure_is_named_with_its_host_and_the_job_can_start_again() {
    let hosts = Hosts::new();
    let line = "echo try $TIERCE_RESTART_COUNT; [ $RANK$TIERCE_RESTART_COUNT != 10 ] || kill -9 $$";
    let (status, text) = hosts.shell("run --hosts a:1,b:1", line).end();
    assert!(status.code() == Some(137) && text.contains("rank 1 failed on b: signal: 9"), "{text}");
    let text =
        all_succeed([hosts.shell("run --hosts a:1,b:1 --max-restarts 3 --output-dir logs", line)])
            .concat();
    assert!(
        text.ends_with("restart 1 of 3\n") && hosts.read("logs/rank-1.log") == "try 0\ntry 1\n",
        "{text}"
    );
    assert_eq!(hosts.shell("run --hosts a:1 --max-restarts 2", "exit 5").end().0.code(), Some(5));
}

#[test]
fn survivors_may_be_left_to_go_on() {
    let job = Job::of(|ctx| {
        (ctx.rank() == 0).then(die);
        std::thread::sleep(std::time::Duration::from_secs(2));
        recover(ctx).map(|ranks| assert_eq!(ranks, [1, 2]))
    });
    let mut run = tierce("run --layout 2,1 --keep-going --");
    let text = all_succeed([Process::start(run.args(&job.program).env(IS_RANK, "1"))]).concat();
    assert!(text.contains("rank 0 failed on") && text.contains("the others go on"), "{text}");
}

#[test]
fn a_slurm_allocation_needs_no_list_and_a_dry_run_starts_nothing() {
    let hosts = Hosts::new();
    let allocation = [
        ("SLURM_JOB_NODELIST", "n[09-10]"),
        ("SLURM_NTASKS", "3"),
        ("SLURM_TASKS_PER_NODE", "2,1"),
    ];
    let run = |flags| {
        all_succeed([hosts
            .tierce(flags)
            .args(["--", "sh", "-c", "echo $LOCAL_RANK"])
            .envs(allocation)
            .spawn_logged()])
        .concat()
    };
    let plan = run("run --dry-run");
    assert!(
        plan.contains("n09: ranks [0, 1]")
            && plan.contains("n10: ranks [2]")
            && hosts.read("calls").is_empty(),
        "{plan}"
    );
    assert_eq!(sorted_lines(&run("run")), ["[rank 0] 0", "[rank 1] 1", "[rank 2] 0"]);
}

#[test]
fn a_pbs_allocation_needs_no_list() {
    let hosts = Hosts::new();
    std::fs::write(hosts.path("nodes"), "a\na\nb\n").unwrap();
    let mut run = hosts.tierce("run");
    run.args(["--", "sh", "-c", "echo $LOCAL_RANK"]).env("PBS_NODEFILE", hosts.path("nodes"));
    let text = all_succeed([run.spawn_logged()]).concat();
    assert_eq!(sorted_lines(&text), ["[rank 0] 0", "[rank 1] 1", "[rank 2] 0"]);
}

#[test]
fn a_launcher_that_srun_has_started_on_every_node_starts_nothing() {
    let hosts = Hosts::new();
    let run = |flags, tasks| {
        let step = [("SLURM_JOB_NODELIST", "a,b"), ("SLURM_PROCID", "0"), ("SLURM_STEP_ID", "0")];
        let mut run = hosts.tierce(flags);
        run.args(["--", "true"]).envs(step).env("SLURM_STEP_NUM_TASKS", tasks).spawn_logged().end()
    };
    let (status, text) = run("run", "2");
    assert!(status.code() == Some(2) && text.contains("without srun"), "{text}");
    assert!(hosts.read("calls").is_empty());
    let (status, text) = run("run -n 2", "2");
    assert!(status.success() && text.contains("each starts a separate job"), "{text}");
    assert_eq!(run("run", "1").1, "");
}

#[test]
fn one_machine_under_several_names_is_one_node_and_ssh_gets_each_as_typed() {
    let hosts = Hosts::new();
    std::fs::write(hosts.path("hosts"), "GPU1 user=Me port=2222\nlocalhost:2\n").unwrap();
    let text =
        all_succeed([hosts.shell("run --hostfile hosts", "echo $LOCAL_RANK/$LOCAL_WORLD_SIZE")]);
    assert_eq!(sorted_lines(&text[0]), ["[rank 0] 0/3", "[rank 1] 1/3", "[rank 2] 2/3"]);
    assert_eq!(hosts.read("ports"), "port 2222 for Me@GPU1\n");
}

#[test]
fn every_host_runs_the_program_of_the_active_environment() {
    let hosts = Hosts::new();
    let program = hosts.path("uname");
    let line = "#!/bin/sh\necho $VIRTUAL_ENV $PYTHONPATH $NCCL_DEBUG $OMP_NUM_THREADS ${NCCL_SOCKET_IFNAME-}";
    // Written by another process, since a fork in this one could hold the file open while it is run.
    all_succeed([Command::new("sh")
        .args(["-c", "printf %s \"$1\" > $0"])
        .arg(&program)
        .arg(line)
        .spawn_logged()]);
    std::fs::set_permissions(&program, PermissionsExt::from_mode(0o755)).unwrap();
    let mut run = hosts.tierce("run --hosts a:1");
    run.args(["--", "uname"]).env("PATH", format!("{}:/usr/bin:/bin", hosts.0.path().display()));
    let settings =
        [("NCCL_DEBUG", "WARN"), ("OMP_NUM_THREADS", "1"), ("NCCL_SOCKET_IFNAME", "ib0")];
    run.envs([("VIRTUAL_ENV", "/venv"), ("PYTHONPATH", "/code")]).envs(settings);
    assert_eq!(all_succeed([run.spawn_logged()]), ["[rank 0] /venv /code WARN 7\n"]);
}

#[test]
fn a_hundred_hosts_start_behind_a_jump_host_that_drops_logins() {
    let hosts = Hosts::new();
    std::fs::create_dir(hosts.path("login-none")).unwrap();
    let text = all_succeed([hosts.shell("run --hosts behind[1-100]:1 --master-addr a", "echo up")]);
    assert_eq!(text[0].matches("] up").count(), 100, "{text:?}");
    assert!(hosts.read("calls").lines().count() > 100);
}

#[test]
fn rank_0_reads_the_input_and_there_is_a_rank_for_each_gpu() {
    let line = format!("head -c 300000 /dev/zero | {} run -- wc -c", env!("CARGO_BIN_EXE_tierce"));
    let machine = crate::gpu::Machine::new();
    let mut shell = crate::harness::clean_command("sh");
    let text = all_succeed([shell
        .args(["-c", &line])
        .envs(machine.variables())
        .env("MOCK_GPU_COUNT", "2")
        .spawn_logged()]);
    assert_eq!(sorted_lines(&text[0]), ["[rank 0] 300000", "[rank 1] 0"]);
}

#[test]
fn completions_name_the_flags() {
    assert!(all_succeed([tierce("completions bash").spawn_logged()])[0].contains("--hostfile"));
}

#[test]
fn the_doctor_shows_the_nodes_and_points_at_a_slow_link() {
    let text = tierce("doctor --layout 2,1").spawn_logged().end().1;
    for words in [
        "3 ranks on 2 nodes",
        "(127.0.0.2): ranks [2]",
        "interface: lo",
        "(127.0.0.1) -> ",
        "Gbit/s",
    ] {
        assert!(text.contains(words), "{text}");
    }
    let mut job = Job::of(|_| Ok(()));
    job.program =
        ["sh", "-c", "\"$0\" doctor || true", env!("CARGO_BIN_EXE_tierce")].map(Into::into).into();
    let throttle =
        "tc -n n2 qdisc add dev eth0 root tbf rate 20mbit burst 32kb latency 50ms\nranks=\"\"";
    let script = include_str!("three_nodes.sh").replace("ranks=\"\"", throttle);
    let Some(text) = crate::namespaces::in_namespaces(&job, &script) else { return };
    let problem =
        text.lines().find(|line| line.starts_with("problem: ") && line.contains("(10.9.0.2) -> "));
    assert!(
        problem.is_some_and(|line| line.contains("(10.9.0.3) is slow"))
            && text.contains("remedy: "),
        "{text}"
    );
}

pub trait Logged {
    fn spawn_logged(&mut self) -> Process;
}

impl Logged for Command {
    fn spawn_logged(&mut self) -> Process {
        Process::start(self)
    }
}
