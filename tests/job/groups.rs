//! Contexts of some of the ranks.

use crate::{
    harness::{Job, all_fail_with, all_succeed},
    messages::check_ring,
    reference::check_sum,
    table::{self, Host},
};
use rustix::process::Signal;
use tierce::ReduceOp::Sum;

#[test]
fn overlapping_groups_work_at_once_from_several_threads() {
    let job = Job::of(|ctx| {
        let lists = [&[0, 1, 2, 3, 4][..], &[4, 3, 2, 1, 0], &[3, 0], &[1, 4, 2], &[2]];
        let work = |list: &[usize]| {
            let group = ctx.group(list).unwrap();
            assert_eq!((group.parent_ranks(), list[group.rank()]), (list, ctx.rank()));
            table::check::<i32>(&group, &Host, 30_000, &[Sum]).unwrap();
            (list.len() > 1).then(|| check_ring(&group, &Host).unwrap());
        };
        std::thread::scope(|threads| {
            for list in lists.into_iter().filter(|list| list.contains(&ctx.rank())) {
                threads.spawn(move || work(list));
            }
            check_sum(&ctx)
        })
    });
    job.on(&[2, 2, 1]).succeeds();
}

#[test]
fn a_group_has_groups_and_outlives_its_parent() {
    Job::of(|ctx| {
        let reversed = ctx.group(&[3, 2, 1, 0])?;
        let pair = reversed.group(&[reversed.rank() % 2, reversed.rank() % 2 + 2])?;
        assert_eq!((pair.rank(), pair.local_rank(), pair.node_count()), (1 - ctx.rank() / 2, 0, 2));
        drop((ctx, reversed));
        check_sum(&pair)
    })
    .succeeds();
}

#[test]
fn a_bad_list_is_refused_by_name() {
    Job::of(|ctx| {
        for (list, expected) in [
            (&[0, 1, 2, 3, 1][..], "group has rank 1 twice"),
            (&[0, 4], "group has rank 4: expected ranks from 0 to 3"),
            (&[ctx.rank() ^ 1], "is not among them"),
            (&[], "is not among them"),
        ] {
            assert!(ctx.group(list).unwrap_err().to_string().contains(expected));
        }
        check_sum(&ctx)
    })
    .succeeds();
}

#[test]
fn a_group_fails_only_for_its_own_members() {
    let job = Job::of(|ctx| {
        let group = ctx.group(&[ctx.rank() % 2, ctx.rank() % 2 + 2])?;
        println!("grouped");
        while ctx.barrier().is_ok() {}
        check_sum(&group)
    });
    let mut ranks = job.start();
    ranks.iter().for_each(|rank| rank.await_text("grouped"));
    ranks.remove(0).signal(Signal::KILL);
    all_fail_with([ranks.remove(1)], &["RankLost [0]"]);
    all_succeed(ranks);
}

#[test]
fn a_member_that_drops_its_group_is_named() {
    Job::of(|ctx| {
        let group = ctx.group(&[3, 2, 1, 0])?;
        if ctx.rank() != 0 {
            let error = check_sum(&group).unwrap_err();
            assert_eq!(error.ranks(), [3], "{error}");
        }
        drop(group);
        check_sum(&ctx)
    })
    .succeeds();
}
