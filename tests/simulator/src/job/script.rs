//! Generates the PMIx calls of a job.
//!
//! A script is one list of steps for all ranks. Each rank performs the steps that name it, in order,
//! so collectives match. A call can still wait for a key or a leader that never comes. It then has a
//! timeout, or the launcher must detect the deadlock.

use std::{sync::Arc, time::Duration};

use rand::{RngExt, rngs::SmallRng};
use wireup_protocol::service::Persistence;
use wireup_types::{Members, ProcId, Scope};

use super::random::{choose, draw_duration};

/// The keys that ranks put, each with its scope.
pub(super) const KEYS: [(&str, Scope); 4] = [
    ("first", Scope::Global),
    ("second", Scope::Global),
    ("remote", Scope::Remote),
    ("local", Scope::Local),
];
/// The keys that ranks publish, each with its persistence.
pub(super) const PUBLISHED_KEYS: [(&str, Persistence); 4] = [
    ("session", Persistence::Session),
    ("once", Persistence::FirstRead),
    ("process", Persistence::Process),
    ("namespace", Persistence::Namespace),
];
/// The timeout of a call that could otherwise wait for a rank that never makes its own.
const LONG_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Debug)]
pub(super) struct Step {
    /// The ranks that perform it.
    pub ranks: Members,
    pub call: Call,
    /// The `PMIX_TIMEOUT` of each rank, or of the leader of an invitation.
    pub timeout: Option<Duration>,
    /// Otherwise the rank goes on to its next step while the call is in flight.
    pub is_blocking: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Call {
    /// Puts and commits a new value of this size under the key with this index in [`KEYS`].
    Put {
        key: usize,
        size_bytes: usize,
    },
    Get {
        owner: ProcId,
        key: usize,
    },
    Fence {
        collect: bool,
    },
    /// The `added` ranks call by name. If there are any, the lowest of the others adds them.
    Construct {
        name: Arc<str>,
        added: Members,
        allow_partial: Members,
    },
    /// All ranks call by name: the `leaders` with `PMIX_GROUP_BOOTSTRAP`, and the others as added.
    Bootstrap {
        name: Arc<str>,
        leaders: Members,
        allow_partial: Members,
    },
    Invite {
        name: Arc<str>,
        leader: ProcId,
        decliners: Members,
        allow_partial: bool,
    },
    /// This and the next two are skipped by a rank that does not hold the group.
    GroupFence {
        name: Arc<str>,
    },
    Leave {
        name: Arc<str>,
    },
    Destruct {
        name: Arc<str>,
    },
    /// These three name a key by its index in [`PUBLISHED_KEYS`].
    Publish {
        key: usize,
    },
    Lookup {
        key: usize,
        waits: bool,
    },
    Unpublish {
        key: usize,
    },
    Notify {
        targets: Members,
    },
    QueryStatus,
    RegisterCleanup,
    /// Calls `PMIx_Finalize`, and then `PMIx_Init` again.
    Reinitialize,
}

/// If `may_deadlock` is set, some waits for another rank have no timeout. If `repeats_fences` is set,
/// further fences over the same set follow each modex.
pub(super) fn generate_script(
    rng: &mut SmallRng,
    ranks: &[ProcId],
    may_deadlock: bool,
    repeats_fences: bool,
) -> Vec<Step> {
    // Each script dwells on a few kinds of call, so that calls of one kind meet each other.
    let themes = [(); 2].map(|()| rng.random_range(0..Generator::THEME_COUNT));
    let has_timeouts = rng.random_ratio(1, 3);
    let mut generator = Generator {
        rng,
        ranks,
        has_timeouts,
        may_deadlock,
        repeats_fences,
        name_count: 0,
        steps: Vec::new(),
    };
    let mut streams = [("a", themes[0]), ("b", themes[1])].map(|(name, theme)| {
        for _ in 0..generator.rng.random_range(1..=2) {
            generator.add_episode(theme, name);
        }
        std::mem::take(&mut generator.steps).into_iter()
    });
    let mut script = Vec::new();
    while let remaining @ 1.. = streams[0].len() + streams[1].len() {
        let index = usize::from(rng.random_range(0..remaining) >= streams[0].len());
        script.extend(streams[index].next());
    }
    script
}

struct Generator<'a> {
    rng: &'a mut SmallRng,
    ranks: &'a [ProcId],
    has_timeouts: bool,
    may_deadlock: bool,
    repeats_fences: bool,
    name_count: u32,
    steps: Vec<Step>,
}

impl Generator<'_> {
    const THEME_COUNT: u32 = 8;

    /// `reusable_name` is free before and after the episode.
    fn add_episode(&mut self, theme: u32, reusable_name: &str) {
        match theme {
            0 | 1 => self.add_modex(),
            2 | 3 => {
                let members = self.draw_members();
                let (name, allow_partial) =
                    (Arc::<str>::from(reusable_name), self.draw_tolerant(&members));
                let construct = Call::Construct {
                    name: name.clone(),
                    added: Members::default(),
                    allow_partial,
                };
                let timeout = self.draw_timeout();
                self.add_step(members.clone(), construct, timeout);
                self.add_group_use(&name, &members);
            }
            4 => self.add_construct_by_name(),
            5 => self.add_invitation(),
            6 => (0..4).for_each(|_| self.add_directory_call()),
            _ => (0..3).for_each(|_| self.add_other_call()),
        }
    }

    fn add_step(&mut self, ranks: Members, call: Call, timeout: Option<Duration>) {
        let may_overlap =
            matches!(call, Call::Get { .. } | Call::Fence { .. } | Call::GroupFence { .. });
        let is_blocking = !may_overlap || self.rng.random_ratio(3, 4);
        self.steps.push(Step { ranks, call, timeout, is_blocking });
    }

    fn add_step_of_one_rank(&mut self, call: Call, timeout: Option<Duration>) {
        let rank = choose(self.rng, self.ranks);
        self.add_step([rank].into_iter().collect(), call, timeout);
    }

    fn draw_subset(&mut self, members: &Members, share: f64) -> Members {
        members.iter().filter(|_| self.rng.random_bool(share)).collect()
    }

    /// Returns a set that is not empty.
    fn draw_members(&mut self) -> Members {
        let (anchor, share) = (choose(self.rng, self.ranks), choose(self.rng, &[0.5, 1.0]));
        self.ranks
            .iter()
            .copied()
            .filter(|&id| id == anchor || self.rng.random_bool(share))
            .collect()
    }

    /// Returns which of `members` accept a group that lacks some members.
    fn draw_tolerant(&mut self, members: &Members) -> Members {
        let share = choose(self.rng, &[0.0, 0.7, 1.0, 1.0]);
        self.draw_subset(members, share)
    }

    fn draw_timeout(&mut self) -> Option<Duration> {
        (self.has_timeouts && self.rng.random())
            .then(|| draw_duration(self.rng, &[40, 2_000, 3_000_000]))
    }

    /// Returns the timeout of a call that may wait for something that no rank ever does.
    fn draw_wait_timeout(&mut self) -> Option<Duration> {
        let is_bounded = !self.may_deadlock || self.rng.random();
        self.draw_timeout().or(is_bounded.then_some(LONG_TIMEOUT))
    }

    fn create_unique_name(&mut self) -> Arc<str> {
        self.name_count += 1;
        format!("group {}", self.name_count).into()
    }

    fn add_put(&mut self, ranks: &Members) -> usize {
        let (key, size_bytes) =
            (choose(self.rng, &[0, 0, 1, 2, 3]), choose(self.rng, &[4, 30, 300]));
        let writers = self.draw_subset(ranks, 0.8);
        self.add_step(writers, Call::Put { key, size_bytes }, None);
        key
    }

    fn add_modex(&mut self) {
        let members = self.draw_members();
        let key = self.add_put(&members);
        if self.rng.random_ratio(3, 4) {
            let (collect, timeout) = (self.rng.random_ratio(3, 4), self.draw_timeout());
            self.add_step(members.clone(), Call::Fence { collect }, timeout);
        }
        // Calls that do not block, so that several fences of one set are in flight.
        for _ in 0..if self.repeats_fences { self.rng.random_range(1..=4) } else { 0 } {
            self.add_put(&members);
            let (collect, timeout) = (self.rng.random(), self.draw_timeout());
            let (ranks, call) = (members.clone(), Call::Fence { collect });
            self.steps.push(Step { ranks, call, timeout, is_blocking: false });
        }
        let (owner, readers) = (choose(self.rng, self.ranks), self.draw_subset(&members, 0.5));
        let timeout = self.draw_wait_timeout();
        self.add_step(readers, Call::Get { owner, key }, timeout);
    }

    fn add_construct_by_name(&mut self) {
        let (name, members) = (self.create_unique_name(), self.draw_members());
        let first: Members = members.iter().take(1).collect();
        let leaders = self.draw_subset(&members, 0.4).union(&first);
        let allow_partial = self.draw_tolerant(&members);
        let call = match self.rng.random() {
            true => Call::Bootstrap { name: name.clone(), leaders, allow_partial },
            false => Call::Construct {
                name: name.clone(),
                added: members.difference(&leaders),
                allow_partial,
            },
        };
        let timeout = self.draw_wait_timeout();
        self.add_step(members.clone(), call, timeout);
        self.add_group_use(&name, &members);
    }

    fn add_invitation(&mut self) {
        let (name, members) = (self.create_unique_name(), self.draw_members());
        let leader =
            members.nth(self.rng.random_range(0..members.len())).expect("the index is in range");
        let decliners =
            self.draw_subset(&members, 0.15).difference(&[leader].into_iter().collect());
        let call = Call::Invite {
            name: name.clone(),
            leader,
            decliners,
            allow_partial: self.rng.random_ratio(3, 4),
        };
        let timeout = self.draw_wait_timeout();
        self.add_step(members.clone(), call, timeout);
        self.add_group_use(&name, &members);
    }

    /// Adds fences and leaves, and ends with a destruct that cannot time out.
    fn add_group_use(&mut self, name: &Arc<str>, members: &Members) {
        for _ in 0..self.rng.random_range(0..=2) {
            let (name, timeout) = (name.clone(), self.draw_timeout());
            match self.rng.random_range(0..6) {
                0 | 1 => self.add_step(members.clone(), Call::GroupFence { name }, timeout),
                2 | 3 => {
                    let share = choose(self.rng, &[0.3, 0.3, 1.0]);
                    let leavers = self.draw_subset(members, share);
                    self.add_step(leavers, Call::Leave { name }, None);
                }
                4 => _ = self.add_put(members),
                _ => self.add_step(members.clone(), Call::Destruct { name }, timeout),
            }
        }
        self.add_step(members.clone(), Call::Destruct { name: name.clone() }, None);
    }

    fn add_directory_call(&mut self) {
        let key = choose(self.rng, &[0, 0, 0, 1, 1, 2, 3]);
        let members = self.draw_members();
        let ranks = self.draw_subset(&members, 0.5);
        match self.rng.random_range(0..8) {
            0..3 => self.add_step(ranks, Call::Publish { key }, None),
            3..7 => {
                let (waits, timeout) = (self.rng.random(), self.draw_wait_timeout());
                self.add_step(ranks, Call::Lookup { key, waits }, timeout);
            }
            _ => self.add_step(ranks, Call::Unpublish { key }, None),
        }
    }

    fn add_other_call(&mut self) {
        let call = match self.rng.random_range(0..6) {
            0 | 1 => Call::Notify { targets: self.draw_members() },
            2 => Call::QueryStatus,
            3 => Call::RegisterCleanup,
            _ => Call::Reinitialize,
        };
        self.add_step_of_one_rank(call, None);
    }
}
