//! Records how the latest `pgquiet drill`, verification, page check and audit ended. A failure stays on
//! record until a later run of the same kind on the same backup or server passes.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use crate::format::v1::{RunKind, RunRecord};
use crate::{BackupId, Damage, Repository, Result, split_damage};

const RUN_RECORDS: &str = "outcomes";

/// The server name under which the result of a page check is recorded. Each standby has its own, since one
/// server's pages say nothing of another's.
pub fn check_subject(standby_address: Option<&[String; 2]>) -> String {
    let Some([host, port]) = standby_address else { return "primary".into() };
    let system = rustix::system::uname();
    let is_here =
        host.starts_with(['/', '@']) || ["localhost", "127.0.0.1", "::1"].contains(&&**host);
    let host = if is_here { system.nodename().to_string_lossy() } else { host.into() };
    format!("standby-{host:.100}-{port}").replace(|it: char| !it.is_ascii_alphanumeric(), "-")
}

impl RunRecord {
    pub fn new(examination: RunKind, subject: &str, seconds: f64, problem: Option<String>) -> Self {
        let (subject, at, object) = (subject.into(), Timestamp::now(), String::new());
        RunRecord {
            examination,
            subject,
            at,
            seconds,
            problem,
            corrupt_pages: 0,
            is_partial: false,
            damaged_files: Vec::new(),
            is_withdrawn: false,
            object,
        }
    }

    pub fn began_at(&self) -> Timestamp {
        let taken = SignedDuration::try_from_secs_f64(self.seconds).ok();
        taken.and_then(|taken| self.at.checked_sub(taken).ok()).unwrap_or(Timestamp::MIN)
    }

    /// Whether this successful check clears the recorded `failure` of another check. It does not if the
    /// failure was found while this check ran, since the fault may have arisen in data that this check had
    /// already read, or if this check was partial and the failed one was complete.
    fn undoes(&self, failure: &RunRecord) -> bool {
        !(self.began_at()..self.at).contains(&failure.at)
            && (failure.is_partial || !self.is_partial)
    }

    fn series(&self) -> String {
        format!("{:?}/{}", self.examination, self.subject).to_lowercase()
    }
}

fn object_name(series: &str, number: u64) -> String {
    format!("{RUN_RECORDS}/{series}.{number:06}")
}

impl Repository {
    /// Lists the sequence numbers, in ascending order, of the stored results of checks such as `pgquiet
    /// verify`. The map's key is the kind of check and the backup or server that it examined.
    fn run_numbers(&self) -> Result<BTreeMap<String, Vec<u64>>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for listed in self.store.list(RUN_RECORDS)? {
            if let Some((series, number)) = listed.name.rsplit_once('.')
                && let Ok(number) = number.parse()
                && object_name(series, number).ends_with(&listed.name)
            {
                all.entry(series.to_owned()).or_default().push(number);
            }
        }
        all.values_mut().for_each(|numbers| numbers.sort());
        Ok(all)
    }

    /// Reads the latest result of each kind of check (such as `pgquiet verify`) on each backup or server,
    /// oldest first. The second list describes the result files that are damaged.
    pub fn run_records(&self) -> Result<(Vec<RunRecord>, Vec<Damage>)> {
        'listing: loop {
            let kinds = ["drill/", "verify/", "check/", "audit/"];
            let is_known = |series: &str| kinds.iter().any(|kind| series.starts_with(kind));
            let series = self.run_numbers()?.into_iter().filter(|(series, _)| is_known(series));
            let names: Vec<_> = series
                .filter_map(|(series, numbers)| Some(object_name(&series, *numbers.last()?)))
                .collect();
            let records =
                self.store.each(&names, |name| split_damage(self.store.record::<RunRecord>(name)));
            let (mut runs, mut damage) = (Vec::new(), Vec::new());
            for (object, record) in names.into_iter().zip(records) {
                match record? {
                    Ok(Some(run)) if run.is_withdrawn => {}
                    Ok(Some(run)) => runs.push(RunRecord { object, ..run }),
                    // The file with this check's result has vanished because a newer run of the check
                    // replaced it, so list the files again.
                    Ok(None) => continue 'listing,
                    Err(found) => damage.push(found),
                }
            }
            runs.sort_by_key(|run| run.at);
            return Ok((runs, damage));
        }
    }

    pub fn record_run(&self, run: &RunRecord) -> Result<()> {
        let series = run.series();
        let name_of = |number| object_name(&series, number);
        let replaced = loop {
            let earlier = self.run_numbers()?.remove(&series).unwrap_or_default();
            if let Some(&last) = earlier.last().filter(|_| run.problem.is_none())
                && let Some(other) = self.store.undamaged_record::<RunRecord>(&name_of(last))?
                && other.problem.is_some()
                && !run.undoes(&other)
                && !(run.is_withdrawn && run.at == other.at)
            {
                return Ok(());
            }
            let number = earlier.last().map_or(Some(0), |last| last.checked_add(1));
            let number = number.ok_or_else(|| {
                crate::Error::damaged(
                    series.clone(),
                    "has a record with the highest possible number",
                )
            })?;
            if self.store.put_record(&name_of(number), run)? {
                break earlier;
            }
        };
        replaced
            .iter()
            .try_for_each(|&number| self.store.tidy_with_parity(&name_of(number)).map(drop))?;
        if run.examination == RunKind::Drill && run.problem.is_none() {
            self.forget_drills_of_expired_backups(&series)?;
        }
        Ok(())
    }

    /// Removes a failed check's result, as [`Self::run_records`] returned it, once its damage has been repaired.
    pub fn forget_run(&self, run: &RunRecord) -> Result<()> {
        if self.store.tidy_with_parity(&run.object)? {
            return Ok(());
        }
        // The result of a repair of some files must not pass for a check of the whole cluster.
        self.record_run(&RunRecord {
            problem: None,
            corrupt_pages: 0,
            damaged_files: Vec::new(),
            is_withdrawn: true,
            ..run.clone()
        })
    }

    fn forget_drills_of_expired_backups(&self, kept: &str) -> Result<()> {
        let (all, backups) = (self.run_numbers()?, self.backup_ids()?);
        for (series, numbers) in all.into_iter().filter(|(series, _)| series != kept) {
            if let Some(Ok(id)) = series.strip_prefix("drill/").map(str::parse::<BackupId>)
                && !backups.contains(&id)
            {
                numbers.iter().try_for_each(|&it| {
                    self.store.tidy_with_parity(&object_name(&series, it)).map(drop)
                })?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_standby_is_a_subject_of_its_own_however_its_host_is_reached() {
        let subject = |host: &str, port: &str| check_subject(Some(&[host.into(), port.into()]));
        assert_eq!(subject("db/../2.example", "5432"), "standby-db----2-example-5432");
        assert_eq!(subject("/run/postgresql", "5432"), subject("localhost", "5432"));
        assert_ne!(subject("/run/postgresql", "5432"), subject("/run/postgresql", "5433"));
    }
}
