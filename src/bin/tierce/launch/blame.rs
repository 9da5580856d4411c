//! Which rank or host is likeliest to have caused a job's failure.

use super::{
    failure::{Blame, Failure, Story},
    notes::{Accusation, Charge, Note},
};
use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap, HashSet},
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    time::{Duration, Instant},
};

/// A rank that fails this long after an accusation has recovered from it, and fails for another reason.
const ACCUSATION_LIFE: Duration = Duration::from_secs(60);

/// What the launcher has seen of one try at a job.
pub(super) struct Evidence {
    /// By rank.
    hosts: Vec<usize>,
    running: BTreeSet<usize>,
    has_success: bool,
    formation: Formation,
    /// In an elastic job: the rank of each process of each job, the ranks that came too late to join, and
    /// whether the last other rank to end has succeeded.
    members: HashMap<(u64, usize), usize>,
    too_late: HashSet<usize>,
    has_ended_well: bool,
    /// The members that have exited with an error, and the processes that survivors have gone on without.
    errors: Vec<MemberError>,
    outlived: HashSet<(u64, usize)>,
    /// The ranks that failed before the launcher signalled any, earliest first.
    failed: Vec<(usize, ExitStatus, Instant)>,
    /// Each rank's latest accusation.
    accusations: HashMap<usize, (Accusation, Instant)>,
    /// The ranks that any other has found silent.
    silent: HashSet<usize>,
    frozen: BTreeSet<usize>,
    lost_hosts: Vec<LostHost>,
}

/// How far an elastic job has come. Ranks whose notes cannot reach their agents leave it unknown.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
enum Formation {
    Unknown,
    Begun,
    Done,
}

struct MemberError {
    rank: usize,
    status: ExitStatus,
    /// Its number in each job that it was in.
    processes: Vec<(u64, usize)>,
}

struct LostHost {
    host: usize,
    problem: String,
    /// Whether that was before the launcher signalled any rank.
    is_early: bool,
}

impl Evidence {
    pub fn new(hosts: Vec<usize>) -> Self {
        Self {
            running: (0..hosts.len()).collect(),
            hosts,
            has_success: false,
            formation: Formation::Unknown,
            members: HashMap::new(),
            too_late: HashSet::new(),
            has_ended_well: false,
            errors: Vec::new(),
            outlived: HashSet::new(),
            failed: Vec::new(),
            accusations: HashMap::new(),
            silent: HashSet::new(),
            frozen: BTreeSet::new(),
            lost_hosts: Vec::new(),
        }
    }

    /// `is_early` says that the launcher has yet to signal any rank.
    pub fn note_ending(&mut self, rank: usize, status: ExitStatus, is_early: bool) {
        if self.running.remove(&rank) && is_early {
            self.note_status(rank, status);
        }
    }

    /// For a rank that is started again. What was said of its old process no longer holds.
    pub fn note_restart(&mut self, rank: usize, status: ExitStatus) {
        if self.running.contains(&rank) {
            self.note_status(rank, status);
            self.members.retain(|_, member| *member != rank);
            self.silent.remove(&rank);
        }
    }

    fn note_status(&mut self, rank: usize, status: ExitStatus) {
        let has_failed_before = self.failed.iter().any(|failure| failure.0 == rank);
        if self.too_late.contains(&rank) && (has_failed_before || self.has_success) {
            return;
        }
        let own = self.members.iter().filter(|(_, member)| **member == rank);
        let processes: Vec<_> = own.map(|(process, _)| *process).collect();
        if status.code().is_some_and(|code| code != 0) && !processes.is_empty() {
            self.errors.push(MemberError { rank, status, processes });
        }
        self.has_success |= status.success();
        self.has_ended_well = status.success();
        self.failed.retain(|failure| failure.0 != rank);
        self.failed.extend((!status.success()).then(|| (rank, status, Instant::now())));
    }

    pub fn hear(&mut self, from: usize, note: Note) {
        match note {
            Note::Accusation(accusation) => self.note_accusation(from, accusation),
            Note::Forming => self.formation = self.formation.max(Formation::Begun),
            Note::Member { job, process, .. } => {
                self.formation = Formation::Done;
                self.members.insert((job, process), from);
            }
            Note::WentOn { job, without } => {
                self.outlived.extend(without.into_iter().map(|process| (job, process)))
            }
            Note::TooLate => _ = self.too_late.insert(from),
        }
    }

    fn note_accusation(&mut self, by: usize, mut accusation: Accusation) {
        if let Some(job) = accusation.job {
            let ranks =
                accusation.accused.iter().filter_map(|&process| self.members.get(&(job, process)));
            accusation.accused = ranks.copied().collect();
        }
        accusation.accused.retain(|&rank| rank < self.hosts.len());
        if accusation.charge == Charge::Silent {
            self.silent.extend(&accusation.accused);
        }
        // What follows soon after a first failure is its echo.
        let is_recent = |(_, at): &(_, Instant)| at.elapsed() < ACCUSATION_LIFE / 4;
        if !accusation.accused.is_empty() && !self.accusations.get(&by).is_some_and(is_recent) {
            self.accusations.insert(by, (accusation, Instant::now()));
        }
    }

    pub fn note_frozen(&mut self, rank: usize) {
        self.frozen.extend((rank < self.hosts.len()).then_some(rank));
    }

    pub fn note_lost_host(&mut self, host: usize, problem: String, is_early: bool) {
        self.running.retain(|&rank| self.hosts[rank] != host);
        self.lost_hosts.push(LostHost { host, problem, is_early });
    }

    pub fn has_running_ranks(&self, host: usize) -> bool {
        self.running.iter().any(|&rank| self.hosts[rank] == host)
    }

    pub fn has_success(&self) -> bool {
        self.has_success
    }

    /// An elastic job goes by this, since a rank that leaves it early succeeds too.
    pub fn has_ended_well(&self) -> bool {
        self.has_ended_well
    }

    /// An error that no survivor had to get over has come after the job's last step, as when saving the
    /// model fails. It counts, whichever rank has ended last.
    pub fn late_error(&self, names: &[String]) -> Option<Failure> {
        let is_late =
            |error: &&MemberError| !error.processes.iter().any(|each| self.outlived.contains(each));
        let &MemberError { rank, status, .. } = self.errors.iter().find(is_late)?;
        let host = names[self.hosts[rank]].clone();
        Some(Failure::Rank(Blame {
            rank,
            host,
            story: Story::Failed,
            status,
            others: BTreeSet::new(),
        }))
    }

    pub fn is_any_rank_running(&self) -> bool {
        !self.running.is_empty()
    }

    /// Whether the first ranks of an elastic job are waiting for one that will never come.
    pub fn cannot_form(&self) -> bool {
        let has_lost_rank = self.failed.iter().any(|(rank, ..)| !self.running.contains(rank));
        self.formation == Formation::Begun && (has_lost_rank || !self.lost_hosts.is_empty())
    }

    /// Whether the others have ended, and had given up every rank that is still there. After a
    /// partition each side finds the other silent, and the side that is left may be the one that goes on.
    pub fn are_only_silent_ranks_left(&self) -> bool {
        let is_given_up = |rank| {
            self.silent.contains(rank) && (self.has_success || !self.accusations.contains_key(rank))
        };
        self.running.iter().all(is_given_up)
    }

    /// Returns `None` if nothing has failed.
    pub fn verdict(&self, names: &[String]) -> Option<Failure> {
        let blame = self.blame(names);
        let is_cause = |lost: &&LostHost| {
            lost.is_early
                || blame.as_ref().is_some_and(|blame| {
                    self.hosts[blame.rank] == lost.host && blame.story != Story::Failed
                })
        };
        match self.lost_hosts.iter().find(is_cause) {
            Some(LostHost { host, problem, .. }) => {
                Some(Failure::Lost { host: names[*host].clone(), problem: problem.clone() })
            }
            None => blame.map(Failure::Rank),
        }
    }

    /// The order of the failures alone misleads: a survivor, whose error gives the code 1, often ends
    /// before the rank that it lost has been reaped.
    fn blame(&self, names: &[String]) -> Option<Blame> {
        let innocence = |status: ExitStatus| (status.signal().is_none(), status.code() == Some(1));
        let &(suspect, status, at) =
            self.failed.iter().min_by_key(|(_, status, _)| innocence(*status))?;
        let is_fresh = |made: Instant| at.saturating_duration_since(made) < ACCUSATION_LIFE;
        let accused = self
            .accusations
            .get(&suspect)
            .filter(|(_, made)| is_fresh(*made))
            .and_then(|_| self.most_accused(is_fresh));
        let (rank, story) = match (accused, self.frozen.first()) {
            (Some((rank, _)), _) if self.frozen.contains(&rank) => (rank, Story::Frozen),
            (Some((rank, charge)), _) => (rank, Story::Accused(charge)),
            (None, Some(&rank)) if status.code() == Some(1) => (rank, Story::Frozen),
            (None, _) => (suspect, Story::Failed),
        };
        // A rank that was given up fails once it thaws, which is not what it has done wrong.
        let own = self.failed.iter().find(|failure| failure.0 == rank);
        let (story, status) = match own {
            Some(&(_, own, _)) if story != Story::Accused(Charge::Silent) => (Story::Failed, own),
            _ => (story, status),
        };
        let others =
            self.failed.iter().map(|failure| failure.0).filter(|&other| other != rank).collect();
        Some(Blame { rank, host: names[self.hosts[rank]].clone(), story, status, others })
    }

    /// A tie goes to the earliest accusation.
    fn most_accused(&self, is_fresh: impl Fn(Instant) -> bool) -> Option<(usize, Charge)> {
        let mut fresh: Vec<_> =
            self.accusations.values().filter(|(_, made)| is_fresh(*made)).collect();
        fresh.sort_by_key(|(_, made)| *made);
        let charges: Vec<_> = (fresh.iter())
            .flat_map(|(accusation, _)| {
                accusation.accused.iter().map(|&rank| (rank, accusation.charge))
            })
            .collect();
        let mut votes = HashMap::<usize, usize>::new();
        for (rank, _) in &charges {
            *votes.entry(*rank).or_default() += 1;
        }
        charges.into_iter().min_by_key(|(rank, _)| Reverse(votes[rank]))
    }
}
