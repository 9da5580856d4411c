//! How ranks find rank 0: through a store, on several networks, and beside other jobs and earlier tries.

use crate::{
    harness::{Job, Port, all_fail_with, all_succeed, eventually, given},
    namespaces::in_namespaces,
    reference::check_sum,
    starting::{assert_places, sum_and_tell},
};
use std::{net::TcpListener, time::Duration};
use tierce::{HeterParallelContext, Result};

/// A file for each key.
struct Folder(std::path::PathBuf);

type StoreResult<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

impl tierce::Store for Folder {
    fn set(&self, key: &str, value: &[u8]) -> StoreResult<()> {
        std::fs::write(self.0.join("partial"), value)?;
        Ok(std::fs::rename(self.0.join("partial"), self.0.join(key.replace('/', "-")))?)
    }

    fn get(&self, key: &str, _: Duration) -> StoreResult<Vec<u8>> {
        Ok(eventually(key, || std::fs::read(self.0.join(key.replace('/', "-"))).ok()))
    }
}

/// Through the folder `STORE` if there is one, and otherwise by the launcher's variables.
fn join() -> Result<HeterParallelContext> {
    if given("STORE").is_empty() {
        return HeterParallelContext::from_env();
    }
    let [rank, size] = ["RANK", "WORLD_SIZE"].map(|name| given(name).parse().unwrap());
    HeterParallelContext::from_store(&Folder(given("STORE").into()), rank, size, Default::default())
}

#[test]
fn ranks_can_meet_through_a_store_whatever_addresses_rank_0_has() {
    let job = Job::of_process(|| sum_and_tell(join()?));
    let folders = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let in_folder = |i: usize| job.with("STORE", folders[i].path().display());
    assert_places(in_folder(0).succeeds(), &[0, 1, 0, 1], 2);
    assert_places(in_folder(1).with("TIERCE_IFACE", "").succeeds(), &[0, 1, 2, 3], 1);
    all_fail_with(
        [job.with("STORE", "/no/such/folder").start_rank(0)],
        &["cannot use \"tierce/rank0\""],
    );
    let script = format!("export STORE={:?}\n{}", folders[2].path(), include_str!("cluster.sh"));
    let Some(text) = in_namespaces(&job, &script) else { return };
    assert_eq!(text.matches("on one of 2 nodes").count(), 4, "{text}");
}

#[test]
fn what_an_earlier_try_left_in_the_store_does_no_harm() {
    let job = Job::of_process(|| sum_and_tell(join()?)).with("TIERCE_LOG", "debug");
    let folder = tempfile::tempdir().unwrap();
    let key = folder.path().join("tierce-rank0");
    let job = job.with("STORE", folder.path().display()).with("TIERCE_TIMEOUT", 60);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let other = job.again().with("STORE", "").with("TIERCE_TOKEN", "another job's");
    let _other_root = other.start_rank(0);

    // The old port now leads to nobody, to another program, or to another job.
    let closed = Port::reserve();
    let ports = [closed.0, silent.local_addr().unwrap().port(), other.port.0];
    let notices = ports.map(|port| format!("1 old {port} 127.0.0.1"));
    for stale in notices.iter().map(String::as_str).chain(["2 of a later release"]) {
        std::fs::write(&key, stale).unwrap();
        let mut ranks: Vec<_> = (1..4).map(|rank| job.start_rank(rank)).collect();
        // This only makes it likely that they have read the old value.
        std::thread::sleep(Duration::from_millis(700));
        ranks.push(job.start_rank(0));
        all_succeed(ranks);
    }
}

#[test]
fn a_restarted_job_forms_whatever_each_node_has_counted() {
    let job = Job::of_process(|| sum_and_tell(join()?));
    let job = job.with_on(2, "TORCHELASTIC_RESTART_COUNT", 2).with_on(3, "SLURM_RESTART_COUNT", 1);
    job.succeeds();
    let folder = tempfile::tempdir().unwrap();
    job.with("STORE", folder.path().display()).with_on(1, "TORCHELASTIC_RUN_ID", "own").succeeds();
}

/// See `networks.sh`. Returns the addresses of the job's two nodes.
fn nodes_with(job: &Job, variables: &str) -> Option<String> {
    let text = in_namespaces(job, &format!("export {variables}\n{}", include_str!("networks.sh")))?;
    Some(text.lines().find_map(|line| line.strip_prefix("nodes: ")).expect(&text).into())
}

#[test]
fn data_take_the_network_that_the_user_has_named() {
    let job = Job::of_process(|| {
        let ctx = join()?;
        let mut nodes: Vec<_> = ctx.endpoints().iter().map(|at| at.ip().to_string()).collect();
        nodes.dedup();
        check_sum(&ctx).map(|()| println!("nodes: {}", nodes.join(" ")))
    });
    for (master, expected) in [
        ("10.9.0.1", "10.9.0.1 10.9.0.2"),
        ("10.9.1.1", "10.9.1.1 10.9.1.2"),
        ("fd00::1", "fd00::1 fd00::2"),
        ("169.254.0.1", "169.254.0.1 169.254.0.2"),
        ("fe80::1%fast", "fe80::1 fe80::2"),
        ("many", "10.9.1.1 10.9.1.2"),
    ] {
        for store in ["", "/run"] {
            let Some(nodes) = nodes_with(&job, &format!("MASTER_ADDR={master} STORE={store}"))
            else {
                return;
            };
            assert_eq!(nodes, expected, "with {master} and {store:?}");
        }
    }
    // A store may be on a third machine, and without any hint the default route decides.
    assert_eq!(nodes_with(&job, "MASTER_ADDR=10.9.1.77 STORE=/run").unwrap(), "10.9.1.1 10.9.1.2");
    assert_eq!(nodes_with(&job, "STORE=/run").unwrap(), "10.9.0.1 10.9.0.2");
    // Each node's ranks then listen on the same two ports.
    let narrow = "MASTER_ADDR=10.9.1.1 STORE=/run TIERCE_PORTS=7000-7001";
    assert_eq!(nodes_with(&job, narrow).unwrap(), "10.9.1.1 10.9.1.2");
}

#[test]
fn slurms_task_0_may_be_on_any_of_the_steps_nodes() {
    let job = Job::of_process(|| {
        let ctx = join()?;
        check_sum(&ctx).map(|()| println!("nodes: {}", ctx.node_count()))
    });
    let step = "SLURM_STEP_NUM_TASKS=4 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=10.9.0.2,10.9.5.[1-20],10.9.0.1";
    assert!(nodes_with(&job, step).is_none_or(|nodes| nodes == "2"));
}

#[test]
fn under_torchrun_rank_0_takes_another_port_if_the_first_is_busy() {
    let job = Job::of(|ctx| check_sum(&ctx).map(|()| println!("nodes: {}", ctx.endpoints()[0])));
    // A second job, which never forms, has the port that follows from 29500.
    let other =
        "BESIDE=16000 MASTER_PORT=29500 MASTER_ADDR=10.9.0.1 TORCHELASTIC_USE_AGENT_STORE=True";
    assert!(nodes_with(&job, other).is_none_or(|root| root == "10.9.0.1:16001"));
}

#[test]
fn a_wrong_token_is_refused_where_rank_0_has_a_choice_of_ports() {
    let job = Job::of(sum_and_tell);
    let script = r#"ip link set lo up
        export MASTER_ADDR=127.0.0.1 WORLD_SIZE=2 TORCHELASTIC_USE_AGENT_STORE=True
        RANK=0 TIERCE_TOKEN=right "$@" &
        ! RANK=1 TIERCE_TOKEN=wrong "$@""#;
    let Some(text) = in_namespaces(&job, script) else { return };
    assert!(
        text.contains("rank 1 was refused by rank 0 (127.0.0.1:16000): the tokens differ"),
        "{text}"
    );
}

#[test]
fn paddles_own_address_need_not_be_the_one_in_its_lists() {
    let job = Job::of(|ctx| check_sum(&ctx).map(|()| assert_eq!(ctx.server_count(), Some(1))));
    let ports = [(); 2].map(|()| Port::reserve());
    let job = (job.on(&[2]).after_shell("unset RANK WORLD_SIZE TIERCE_IFACE"))
        .with("PADDLE_TRAINER_ENDPOINTS", format!("127.0.0.1:{}", ports[0].0))
        .with("PADDLE_PSERVERS_IP_PORT_LIST", format!("127.0.0.1:{}", ports[1].0))
        .with("POD_IP", "127.0.1.1");
    job.with_on(0, "PADDLE_PORT", ports[0].0).with_on(1, "PADDLE_PORT", ports[1].0).succeeds();
}
