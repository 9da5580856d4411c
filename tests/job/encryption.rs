//! Jobs that encrypt, on a network that reads, changes and repeats their bytes.

use crate::{
    harness::{Job, all_fail_with, eventually},
    healing::{check_every_call, work_until_healed},
    relay::{self, Harm, Relay},
};

fn encrypting(job: &Job) -> Job {
    job.with("TIERCE_ENCRYPT", 1).with("TIERCE_TOKEN", "a long secret")
}

#[test]
fn neither_data_nor_control_messages_can_be_read_on_the_way() {
    const DATA: &[u8] = b"the weights themselves";
    const REASON: &str = "a reason that the leader relays";
    const IDENTITY: &str = "the name that a rank applies with";
    let job = Job::of_process(|| {
        let ctx = relay::join()?;
        check_every_call(&ctx, 1000)?;
        ctx.broadcast(&mut DATA.repeat(10), 1)?;
        ctx.barrier()?;
        if ctx.rank() == 1 {
            ctx.abort(REASON);
        }
        assert!(ctx.barrier().unwrap_err().to_string().contains(REASON));
        Ok(())
    });
    let job = job.with("TIERCE_RESTART_COUNT", IDENTITY);
    for (job, is_readable) in [(job.clone(), true), (encrypting(&job), false)] {
        let relay = Relay::new(&job, 2, &[Harm::None]);
        relay.job.succeeds();
        eventually("the relay's connections to end", || {
            (relay.open_directions() == 0).then_some(())
        });
        let bytes = relay.recordings.lock().unwrap().concat();
        for text in [DATA, REASON.as_bytes(), IDENTITY.as_bytes()] {
            assert_eq!(bytes.windows(text.len()).any(|window| window == text), is_readable);
        }
    }
}

#[test]
fn a_changed_or_replayed_byte_breaks_only_its_connection() {
    let job = Job::of_process(|| work_until_healed(&relay::join()?, 200));
    Relay::new(&encrypting(&job), 3, &[Harm::Change, Harm::Replay]).job.succeeds();
}

#[test]
fn it_needs_a_token() {
    let job = Job::of(|_| Ok(())).on(&[1]);
    job.with("TIERCE_ENCRYPT", 1).fails_with(&["TIERCE_ENCRYPT needs a token"]);
}

#[test]
fn ranks_that_disagree_are_refused_and_never_fall_back() {
    let job = encrypting(&Job::of(|_| Ok(()))).with_on(0, "TIERCE_TIMEOUT", 3);
    for (rank, variable, words) in [
        (0, ("TIERCE_ENCRYPT", "0"), "set TIERCE_ENCRYPT alike on every rank"),
        (1, ("TIERCE_ENCRYPT", "0"), "set TIERCE_ENCRYPT alike on every rank"),
        (1, ("TIERCE_TOKEN", "another secret"), "the tokens differ"),
    ] {
        all_fail_with(job.on(&[1, 1]).with_on(rank, variable.0, variable.1).start(), &[words]);
    }
}
