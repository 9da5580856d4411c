//! Launching on several hosts, through a mock of ssh. `launchers.rs` uses the real one.
#![cfg(feature = "cli")]

use crate::{
    command::{STUBBORN, await_death, await_pids, sorted_lines, tierce},
    harness::{IS_RANK, Job, Process, all_succeed},
    recovery::{die, recover},
    reference::check_sum,
};
use rustix::process::{Pid, Signal, kill_process};
use std::process::Command;
use tempfile::TempDir;

/// As ssh does, it prints a banner, and starts a shell with another folder and no variables.
const RSH: &str = r#"
folder=$(dirname "$0")
echo "$1 $$ $2" >> "$folder/calls"
case $1 in
down) echo "connect to host down: No route to host" >&2; exit 255 ;;
old) echo "tierce agent 0.0.1"; exec sleep 100 ;;
bare) exec sh -c "exec no-tierce agent" ;;
asks) echo -n password: > /dev/tty || exit 255 ;;
esac
printf 'Welcome'
cd / && exec env -i PATH="$PATH" sh -c "$2"
"#;

struct Hosts(TempDir);

impl Hosts {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("rsh"), RSH).unwrap();
        Self(folder)
    }

    fn tierce(&self, flags: &str) -> Command {
        let mut command = tierce(flags);
        command.current_dir(self.0.path()).arg(format!("--rsh=sh {}/rsh", self.0.path().display()));
        command
    }

    fn shell(&self, flags: &str, line: &str) -> Process {
        Process::start(self.tierce(flags).args(["--", "sh", "-c", line]))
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
        hosts.shell("run --hosts good:1,down,old,bare,asks", "touch started").end();
    for words in [
        "use down: tierce did not start there: connect to",
        "use old: it has tierce \"0.0.1\"",
        "use bare: ",
        "use asks: ",
    ] {
        assert!(status.code() == Some(1) && text.contains(words), "{text}");
    }
    assert!(!hosts.0.path().join("started").exists());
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
            .tierce("run --hosts a:1,b:1")
            .args(["--", "sh", "-c", STUBBORN])
            .env("TIERCE_PEER_TIMEOUT", "3")
            .spawn_logged();
        let pids = await_pids(&launcher, 4);
        match hosts.read("calls").lines().find_map(|call| call.strip_prefix(victim)) {
            Some(call) => kill_process(
                Pid::from_raw(call.split(' ').nth(1).unwrap().parse().unwrap()).unwrap(),
                signal,
            )
            .unwrap(),
            None => launcher.signal(signal),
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
