//! The health checks that need no server, only the names of the repository's objects and its metadata.

use std::collections::BTreeMap;
use std::time::Duration;

use history::{BranchRole, RecoverableRanges, show_time};
use jiff::Timestamp;
use repo::{
    BackupList, BackupRecord, ClusterIdentity, Coverage, Damage, FollowerRecord, Provenance,
    Repository, RunKind, RunRecord, is_in_future,
};

use crate::health::Level::{Critical, Unknown, Warning};
use crate::health::{Findings, Limits, Report, Topic, show_age, show_size};
use crate::text::shell_word;

const DAMAGE_HINT: &str = "run `pgquiet verify`, check the repository's disk, and take a new backup; then expire the \
                           damaged backups with --remove, and verify again";
/// How long backups may go without a verification or a drill, unless the user sets a limit for either. The
/// packaged timers run both every week.
const LONGEST_UNTESTED: Duration = Duration::from_hours(14 * 24);

pub(crate) struct RepositoryState {
    pub backup_list: BackupList,
    pub clusters: BTreeMap<u32, ClusterIdentity>,
    pub wal: RecoverableRanges,
    /// The latest recorded result of `drill`, `verify`, `check` and `backup --audit` for each backup or
    /// server that they examined, oldest first.
    pub outcomes: Vec<RunRecord>,
    /// Whether `pgquiet copy` fills the repository.
    pub is_copy: bool,
    /// The command that repairs the cluster's pages from this repository.
    pub repair_command: String,
    created_at: Option<Timestamp>,
    damage: Vec<Damage>,
    /// A pack that the backup which a default restore starts from has lost.
    pub lost_pack: Option<Damage>,
    coverage: Coverage,
    followers: Vec<FollowerRecord>,
    ignored_keys: Vec<String>,
    bytes: u64,
    free_bytes: Option<u64>,
}

impl RepositoryState {
    /// Reads the repository's state. If that fails, adds the error to `findings` and returns `None`.
    pub fn read(repository: &Repository, findings: &mut Findings) -> Option<Self> {
        let read = || {
            let listed = crate::list::without_timelines(repository)?;
            let (outcomes, mut damage) = repository.run_records()?;
            damage.extend(listed.damage());
            damage.extend(repository.marked_damage()?);
            let disk = repository.folder().and_then(|folder| rustix::fs::statvfs(folder).ok());
            let Provenance { created_at, is_copy } = repository.provenance()?;
            let coverage = repository.coverage()?;
            let default = listed.wal.latest.map(|latest| latest.backup);
            let default = listed.backup_list.records().find(|record| Some(record.id) == default);
            quietio::Result::Ok(RepositoryState {
                lost_pack: default.map_or(Ok(None), |it| repository.lost_pack(it, &coverage))?,
                coverage,
                followers: repository.followers()?,
                ignored_keys: repository.ignored_keys()?,
                is_copy,
                repair_command: format!(
                    "pgquiet repair --repo {}",
                    shell_word(&repository.folder().map_or(repository.location(), |it| {
                        std::path::absolute(it).unwrap_or(it.into()).to_string_lossy().into()
                    }))
                ),
                created_at,
                clusters: repository.clusters()?,
                bytes: repository.stored_bytes()?,
                free_bytes: disk.map(|disk| disk.f_bavail * disk.f_frsize),
                backup_list: listed.backup_list,
                wal: listed.wal,
                outcomes,
                damage,
            })
        };
        let note = |error: &quietio::Error| match error.cause() {
            Some(repo::Error::Absent(_)) => findings.add_error(Critical, Topic::Backups, error),
            Some(cause) if cause.is_wrong_repository() => {
                findings.add_error(Critical, Topic::Repository, error)
            }
            _ if error.is_damage() => findings.add_error(Critical, Topic::Damage, error),
            _ => findings.add_error(Unknown, Topic::Repository, error),
        };
        read().inspect_err(note).ok()
    }

    pub fn records(&self) -> impl DoubleEndedIterator<Item = &BackupRecord> {
        self.backup_list.records()
    }

    /// Returns the backups that are, or may be, in the production server's timeline history, oldest first,
    /// except those known to be damaged.
    pub fn production_backups(&self) -> impl DoubleEndedIterator<Item = &BackupRecord> {
        let undamaged = self.records().filter(|it| !self.backup_list.damaged.contains(&it.id));
        undamaged.filter(|record| self.wal.role_of(record.id) != BranchRole::Other)
    }

    /// Returns whether the data directory that the newest backup was taken from exists on this host. If this
    /// user lacks the permission to find out, the directory is assumed to exist.
    pub fn is_of_a_cluster_here(&self) -> bool {
        let directory =
            self.records().next_back().map(|record| record.source.data_directory.as_path());
        directory.is_some_and(|path| path.try_exists().unwrap_or(true))
    }

    /// Returns the latest successful result of the given command: `drill`, `verify`, `check` or `backup
    /// --audit`. A result that is dated in the future is ignored, since it may be of any age.
    pub fn last_pass(&self, examination: RunKind) -> Option<&RunRecord> {
        let mut dated = self.outcomes.iter().filter(|it| !is_in_future(it.at));
        dated.rfind(|it| it.examination == examination && it.problem.is_none())
    }

    /// Adds the repository's measurements, and the problems found in the repository, to the status report.
    pub fn judge(&self, limits: &Limits, Report { findings, figures, .. }: &mut Report) {
        let newest = self.production_backups().next_back();
        let passed_at = |examination| self.last_pass(examination).map(|outcome| outcome.at);
        figures.backups = Some(self.backup_list.backups.len() as u64);
        figures.last_backup_at = newest.map(|record| record.stopped_at);
        figures.last_drill_at = passed_at(RunKind::Drill);
        figures.last_drill_seconds = self.last_pass(RunKind::Drill).map(|outcome| outcome.seconds);
        figures.last_verify_at = passed_at(RunKind::Verify);
        figures.last_check_at = passed_at(RunKind::Check);
        let latest = self.wal.latest;
        figures.recoverable_until = latest.map(|point| point.time);
        figures.recoverable_timeline = latest.map(|point| point.timeline);
        figures.recoverable_lsn = latest.map(|point| point.lsn);
        figures.recovery_backup = latest.map(|point| point.backup);
        let gaps = self.wal.gaps.iter().filter(|gap| gap.is_alarm()).chain(&self.wal.stranded);
        figures.wal_gaps = Some(gaps.count() as u64);
        let checked = self.outcomes.iter().map(|outcome| outcome.corrupt_pages);
        figures.corrupt_pages =
            checked.chain([newest.map_or(0, BackupRecord::corrupt_pages)]).max();
        (figures.repository_bytes, figures.repository_free_bytes) =
            (Some(self.bytes), self.free_bytes);
        figures.copy_lag_seconds = self
            .followers
            .iter()
            .map(|it| it.copied_until.duration_until(Timestamp::now()).as_secs().max(0) as u64)
            .max();
        self.check_followers(limits, findings);
        for name in &self.ignored_keys {
            let problem = format!(
                "{name} was added beside the repository's keys, by an unfinished `pgquiet keys set` or by a forger, and is ignored"
            );
            findings.add(Warning, Topic::Repository, problem, "run the `keys set` again; if nobody has run one, a host that can write here has been taken over");
        }
        figures.bytes_without_parity = Some(self.coverage.bytes_without_parity);
        figures.bytes_in_no_parity_group = Some(self.coverage.bytes_in_no_group);

        let mut check_age = |what, at, limit: Option<Duration>, level, topic, hint: &str| {
            if let Some(problem) = limit.and_then(|limit| too_old(what, at, limit)) {
                findings.add(level, topic, problem, hint);
            }
        };
        let run = |command| format!("run `pgquiet {command}`, and check that its timer is enabled");
        let (at, limit) = (figures.last_backup_at, Some(limits.backup_age));
        check_age("backup", at, limit, Critical, Topic::Backups, &run("backup"));
        let (at, limit) = (figures.last_drill_at, limits.drill_age);
        check_age("passed drill", at, limit, Warning, Topic::Drill, &run("drill"));
        let (at, limit) = (figures.last_verify_at, limits.verify_age);
        check_age("passed verify", at, limit, Warning, Topic::Repository, &run("verify"));
        let (at, limit) = (figures.recoverable_until, limits.recovery_age);
        let hint = "check that `pgquiet wal stream`, the archiver or `pgquiet copy` is running";
        check_age("recoverable point", at, limit, Warning, Topic::Archive, hint);
        if let Some((free, record)) = self.free_bytes.zip(newest)
            && free < record.sizes.stored_bytes + 4 * u64::from(record.cluster.wal_segment_size)
        {
            let free = show_size(free);
            let problem = format!(
                "the repository's disk has only {free} free, too little for another backup"
            );
            let hint = "run `pgquiet expire` with a rule such as --keep-last, or enlarge the disk";
            findings.add(Warning, Topic::Repository, problem, hint);
        }
        self.check_damage(findings);
        self.check_healed_damage(findings);
        self.check_failed_runs(findings);
        self.check_wal(limits, findings);
        if limits.drill_age.or(limits.verify_age).is_none() {
            self.check_tested(findings);
        }
        if let Some(record) = newest.filter(|record| is_in_future(record.stopped_at)) {
            let problem = format!(
                "the newest backup is dated {}, in the future, so its age is unknown",
                show_time(record.stopped_at)
            );
            let hint = "correct the clock of the server or of this host, and take a new backup";
            findings.add(Warning, Topic::Backups, problem, hint);
        }
    }

    fn damage_hint(&self) -> String {
        if !self.wal.damage.is_empty() {
            return "store an intact copy of the timeline history file, from any server's pg_wal, with `pgquiet wal push`; if no server has \
                    one, take a new backup, and delete that file and its timeline's WAL from the repository; then run `pgquiet verify`"
                .into();
        }
        let affected =
            self.backup_list.backups.iter().filter(|it| self.backup_list.has_damage(it.id));
        let flags: String = affected.map(|it| format!(" --remove {}", it.id)).collect();
        match flags.is_empty() {
            true => DAMAGE_HINT.into(),
            false => format!(
                "check the repository's disk, and take a new backup; then run `pgquiet expire{flags}` and `pgquiet verify`"
            ),
        }
    }

    fn check_damage(&self, findings: &mut Findings) {
        if let Some((damage, latest)) = self.lost_pack.as_ref().zip(self.wal.latest) {
            let problem = format!(
                "the repository is damaged: {damage}, so backup {} cannot be restored",
                latest.backup
            );
            let hint = "take a new backup now; then run `pgquiet verify`, which shows the other backups that are affected, and check the repository's disk";
            findings.add(Critical, Topic::Damage, problem, hint);
        }
        if let Some((first, rest)) = self.damage.split_first() {
            let more = (!rest.is_empty()).then(|| format!(", and {} more", rest.len()));
            let problem = format!("the repository is damaged: {first}{}", more.unwrap_or_default());
            findings.add(Critical, Topic::Damage, problem, self.damage_hint());
        }
        let mut records = self.records().rev().enumerate();
        if let Some((newer_backups, record)) = records.find(|(_, it)| it.corrupt_pages() > 0) {
            let (id, pages) = (record.id, record.corrupt_pages());
            let problem =
                format!("backup {id} holds pages that were corrupt in the cluster: {pages}");
            if newer_backups == 0 {
                let hint = format!(
                    "run `{}` on the database host, unless that is done; then take a new backup",
                    self.repair_command
                );
                findings.add(Critical, Topic::Damage, problem, hint);
            } else {
                let hint = format!(
                    "the newest backup has no corrupt page, so remove the older backup that has some with `pgquiet expire --remove {id}`"
                );
                findings.add(Warning, Topic::Damage, problem, hint);
            }
        }
    }

    fn check_healed_damage(&self, findings: &mut Findings) {
        let Coverage { rebuildable, unmended, mended, .. } = &self.coverage;
        let lost = rebuildable.iter().map(ToString::to_string);
        let kinds = [
            (&lost.chain(unmended.clone()).collect(), "parity makes up for it", "mends the damage"),
            (mended, "a backup has mended it", "reads the rest of the repository"),
        ];
        for (objects, outcome, effect) in kinds {
            let Some(first) = objects.first() else { continue };
            let more = (objects.len() > 1).then(|| format!(" and {} more", objects.len() - 1));
            let problem = format!(
                "the storage has damaged {first}{}, and {outcome}",
                more.unwrap_or_default()
            );
            let hint =
                format!("check the repository's disk, and run `pgquiet verify`, which {effect}");
            findings.add(Warning, Topic::Damage, problem, hint);
        }
    }

    fn check_failed_runs(&self, findings: &mut Findings) {
        for outcome in &self.outcomes {
            let RunRecord { examination, subject, at, .. } = outcome;
            let Some(problem) = &outcome.problem else { continue };
            let ago = show_age(age_of(*at));
            let summary = problem.lines().next().unwrap_or_default().trim_end_matches(':');
            match examination {
                RunKind::Drill => {
                    let has_later_pass = self.last_pass(RunKind::Drill).is_some_and(|passed| passed.at > *at);
                    if has_later_pass && self.records().all(|record| record.id.to_string() != *subject) {
                        continue;
                    }
                    findings.add(
                        if has_later_pass { Warning } else { Critical },
                        Topic::Drill,
                        format!("the recovery drill of backup {subject} failed {ago} ago: {summary}"),
                        format!("`pgquiet drill --backup {subject}` with the same queries shows why; make that drill pass, or expire the backup and drill another"),
                    );
                }
                RunKind::Verify => findings.add(Critical, Topic::Damage, format!("verify failed {ago} ago: {summary}"), self.damage_hint()),
                RunKind::Check => findings.add(
                    if outcome.corrupt_pages > 0 { Critical } else { Warning },
                    Topic::Damage,
                    format!("the corruption check of the {subject} failed {ago} ago: {summary}"),
                    format!(
                        "run `{}` on the {subject}; the failure is reported until the damage is repaired or the whole cluster passes \
                         a check; if that server is gone, delete {} from the repository",
                        self.repair_command, outcome.object
                    ),
                ),
                RunKind::Audit => findings.add(
                    Critical,
                    Topic::Damage,
                    format!("an audit of the WAL summaries failed {ago} ago: {summary}"),
                    "do not rely on backups from before the failed audit, which may lack changes that the WAL summaries missed; back up with --changes digests until `pgquiet backup --audit` passes",
                ),
            }
        }
    }

    fn check_followers(&self, limits: &Limits, findings: &mut Findings) {
        for FollowerRecord { to, copied_until, problem, series, .. } in &self.followers {
            let lag = copied_until.duration_until(Timestamp::now());
            if lag.is_positive() && lag.unsigned_abs() > limits.copy_lag {
                let problem = format!(
                    "the second repository {to} lacks all that was stored after {}",
                    copied_until.strftime("%F %T UTC")
                );
                let fix = format!(
                    "check that `pgquiet copy --follow` is running; if it is no longer wanted, delete {series}.* from the repository"
                );
                findings.add(Warning, Topic::Repository, problem, fix);
            } else if let Some(problem) = problem {
                let problem =
                    format!("not everything reaches the second repository {to}: {problem}");
                findings.add(
                    Warning,
                    Topic::Repository,
                    problem,
                    "see the log of `pgquiet copy --follow`",
                );
            }
        }
    }

    fn check_wal(&self, limits: &Limits, findings: &mut Findings) {
        if let Some(doubt) = &self.wal.doubt {
            findings.add_error(Critical, Topic::Backups, doubt);
        }
        if let Some(problem) = &self.wal.conflict {
            let fix = "stop any clone of the server from archiving or streaming to this repository, and run `pgquiet adopt` on the production server";
            findings.add(Critical, Topic::Archive, problem, fix);
        }
        if let Some(timeline) = self.wal.unrecoverable {
            let problem = format!(
                "timeline {timeline} has the latest commits, and no backup to recover them from"
            );
            findings.add(Critical, Topic::Backups, problem, "take a backup of production now; if production is another server than the one that wrote that timeline, run `pgquiet adopt` on it");
        }
        for gap in self.wal.gaps.iter().filter(|gap| gap.is_alarm()) {
            let level = if gap.blocks_restore { Critical } else { Warning };
            findings.add(level, Topic::Archive, gap.to_string(), gap.advice());
        }
        for end in &self.wal.stranded {
            let problem = format!(
                "the WAL archive begins after segment {}, where the last backup ends, so the archived WAL cannot be replayed",
                end.segment
            );
            findings.add(Critical, Topic::Archive, problem, "take a new backup now");
        }
        for ring in self.wal.unreadable_rings.iter().filter(|_| !limits.accept_loss) {
            if ring.has_unstored_timeline {
                let hint = "start `pgquiet wal stream`, or if it is running, wait until it has stored that WAL";
                findings.add(Warning, Topic::Archive, ring.to_string(), hint);
                continue;
            }
            let problem = format!("a restore on this host would refuse, because {ring}");
            let hint = format!(
                "run this command on the host and as the user of `pgquiet wal stream`, or give --accept-loss; if its WAL ring file is gone for good, run `pgquiet wal forget {}`",
                ring.record.id
            );
            findings.add(Warning, Topic::Archive, problem, hint);
        }
    }

    /// Reports a problem if nothing has read the backups back for a long time. Damage that nothing has read is
    /// unknown, and must not pass for none.
    fn check_tested(&self, findings: &mut Findings) {
        let passes =
            [RunKind::Drill, RunKind::Verify].map(|it| self.last_pass(it).map(|run| run.at));
        let created_at = self.created_at.filter(|&time| !is_in_future(time));
        // A second repository is new even if the backups that were copied into it are old.
        let backups = self.records().filter(|_| !self.is_copy || created_at.is_none());
        let in_use_since = backups.map(|record| record.stopped_at).chain(created_at).min();
        if let Some(since) = passes.into_iter().max().flatten().or(in_use_since)
            && self.records().next().is_some()
            && age_of(since) > LONGEST_UNTESTED.as_secs() as i64
        {
            let problem = format!(
                "no verify or drill has passed for {}, so damage would go unnoticed",
                show_age(age_of(since))
            );
            let hint = "run `pgquiet verify` or `pgquiet drill`, and enable their timers";
            findings.add(Warning, Topic::Repository, problem, hint);
        }
    }
}

fn age_of(time: Timestamp) -> i64 {
    Timestamp::now().duration_since(time).as_secs()
}

/// Returns a message if an event, such as the last backup, has never happened (`at` is `None`) or happened
/// longer ago than `limit`.
fn too_old(what: &str, at: Option<Timestamp>, limit: Duration) -> Option<String> {
    let Some(at) = at else { return Some(format!("there is no {what}")) };
    let is_late = Timestamp::now().duration_since(at).as_secs_f64() > limit.as_secs_f64();
    let (age, limit) = (show_age(age_of(at)), show_age(limit.as_secs() as i64));
    is_late.then(|| format!("the last {what} is {age} old, and the limit is {limit}"))
}
