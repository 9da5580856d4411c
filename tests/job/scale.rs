//! Jobs with hundreds of ranks.

use crate::{harness::Job, starting::sum_and_tell};
use std::sync::Mutex;

/// On two cores, several such jobs at once leave rank 0 too little time to read its heartbeats.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

#[test]
fn two_hundred_ranks_need_fewer_than_1024_files() {
    let job = Job::of(sum_and_tell).after_shell("ulimit -n 1024");
    let _turn = ONE_AT_A_TIME.lock();
    job.on(&[200]).succeeds();
    job.on(&[1; 200]).succeeds();
}

#[test]
fn many_ranks_may_leave_while_the_last_are_still_joining() {
    let job = Job::of(|ctx| ctx.group(&(0..ctx.world_size()).collect::<Vec<_>>()).map(drop));
    let _turn = ONE_AT_A_TIME.lock();
    job.on(&[1; 200]).succeeds();
}
