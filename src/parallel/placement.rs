//! This process's place among several, from the variables that its launcher sets.

use std::fmt;

use crate::error::{Result, bad_input};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Launcher {
    /// `--nproc`: this process is rank 0, and starts the others.
    Itself,
    Torchrun,
    Mpirun,
    Srun,
}

impl Launcher {
    #[cfg(feature = "mpi")]
    pub(super) fn speaks_mpi(self) -> bool {
        matches!(self, Self::Mpirun | Self::Srun)
    }
}

/// The variables for the number of ranks, the rank, and the rank within its machine. One launcher may run inside
/// another, so the innermost comes first. Slurm's count is the step's: a batch script has `SLURM_NTASKS` too, and is
/// one process.
const VARIABLES: [(Launcher, [&str; 3]); 4] = [
    (Launcher::Torchrun, ["WORLD_SIZE", "RANK", "LOCAL_RANK"]),
    (Launcher::Mpirun, ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"]),
    (Launcher::Mpirun, ["PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"]),
    (Launcher::Srun, ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"]),
];

/// Looks up an environment variable.
pub(super) type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

#[derive(Debug, PartialEq)]
pub(crate) struct Placement {
    pub(super) launcher: Launcher,
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) local_rank: usize,
}

impl Placement {
    /// `None` for a process on its own. A build that cannot join others refuses here, since each rank would otherwise
    /// train the whole run by itself.
    pub(crate) fn find(nproc: Option<usize>) -> Result<Option<Self>> {
        let placement = match (Self::read(&variable)?, nproc) {
            (_, Some(1)) => None,
            (Some(placement), Some(_)) => return Err(bad_input!("{placement}, so --nproc cannot start more")),
            (None, Some(size)) => Some(Self { launcher: Launcher::Itself, rank: 0, size, local_rank: 0 }),
            (placement, None) => placement,
        };
        match placement {
            Some(placement) if !cfg!(any(feature = "mpi", feature = "nccl")) => Err(bad_input!(
                "{placement}, but this build trains in one process only; \
                 build it with `--features nccl` for cards, or `--features mpi` for CPUs"
            )),
            _ => Ok(placement),
        }
    }

    pub(super) fn read(environment: Environment<'_>) -> Result<Option<Self>> {
        let number = |name: &str| {
            let parse =
                |value: String| value.parse().map_err(|_| bad_input!("{name} is {value:?}, not a whole number"));
            environment(name).map(parse).transpose()
        };
        for (launcher, [size_name, rank_name, local_name]) in VARIABLES {
            let Some(size @ 2..): Option<usize> = number(size_name)? else { continue };
            let rank = number(rank_name)?.filter(|&rank| rank < size).ok_or_else(|| {
                bad_input!("{size_name} is {size}, so this is one of several ranks, and {rank_name} must be below it")
            })?;
            let local_rank = number(local_name)?.or(number("SLURM_LOCALID")?).unwrap_or(rank);
            return Ok(Some(Self { launcher, rank, size, local_rank }));
        }
        Ok(None)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = match self.launcher {
            Launcher::Itself => "--nproc",
            Launcher::Torchrun => "WORLD_SIZE",
            Launcher::Mpirun => "mpirun",
            Launcher::Srun => "srun",
        };
        write!(formatter, "this process is rank {} of {} ranks, by {source}", self.rank, self.size)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Of `NAME=value` words.
    pub(in crate::parallel) fn environment(words: &str) -> impl Fn(&str) -> Option<String> {
        move |name| words.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('=')).map(str::to_owned)
    }

    #[test]
    fn the_innermost_launcher_of_several_ranks_counts() {
        let read = |words| Placement::read(&environment(words));
        let srun = "SLURM_STEP_NUM_TASKS=16 SLURM_PROCID=9 SLURM_LOCALID=1";
        let in_srun = format!("{srun} WORLD_SIZE=4 RANK=3");
        assert_eq!(read(srun).unwrap(), Some(Placement { launcher: Launcher::Srun, rank: 9, size: 16, local_rank: 1 }));
        assert_eq!(read(&in_srun).unwrap().unwrap().launcher, Launcher::Torchrun);
        assert_eq!(read("SLURM_NTASKS=8 SLURM_PROCID=0 WORLD_SIZE=1").unwrap(), None);
        assert!(
            ["WORLD_SIZE=two", "WORLD_SIZE=2", "PMI_SIZE=2 PMI_RANK=2"].into_iter().all(|words| read(words).is_err())
        );
    }
}
