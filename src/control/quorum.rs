//! Who may go on after a loss. Two sides of a partition never both may.

use crate::topology::ProcessId;

/// Whether `survivors` are more than half of the members not known to have exited, or half of them
/// with the first.
pub(crate) fn has_quorum(
    members: &[ProcessId],
    survivors: &[ProcessId],
    exited: &[ProcessId],
) -> bool {
    let mut voters = members.iter().filter(|process| !exited.contains(process));
    let count = voters.clone().count();
    2 * survivors.len() > count
        || 2 * survivors.len() == count && voters.next() == survivors.first()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_one_side_of_any_partition_may_go_on_if_both_know_who_exited() {
        let members: Vec<_> = (0..6).map(ProcessId).collect();
        for code in 0..3usize.pow(6) {
            let side = |side| -> Vec<_> {
                members
                    .iter()
                    .copied()
                    .filter(|r| code / 3usize.pow(r.0 as u32) % 3 == side)
                    .collect()
            };
            let goes_on = |own, exited: &[ProcessId]| {
                !side(own).is_empty() && has_quorum(&members, &side(own), exited)
            };
            assert!(goes_on(0, &side(2)) != goes_on(1, &side(2)) || side(2).len() == 6);
            assert!(!(goes_on(0, &side(2)) && goes_on(1, &[])));
        }
    }
}
