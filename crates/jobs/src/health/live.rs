//! The health checks that need a running server: its WAL archiving, its replication slots and its checksum
//! failures.

use cluster::{Server, ServerStatus, Slot, Summarizer, quote_literal};
use history::show_time;
use pgformat::{Lsn, Timeline};
use quietio::Interrupt;
use repo::{ClusterIdentity, RunKind};

use crate::health::Level::{Critical, Unknown, Warning};
use crate::health::stored::RepositoryState;
use crate::health::{Findings, Limits, Report, ServerOptions, Topic, show_age, show_size};

/// If a segment has waited this long to be archived, the archiver is considered stuck.
const STUCK_ARCHIVE_SECONDS: i64 = 300;

pub(crate) struct ServerState<'a> {
    pub server: Server,
    pub server_status: ServerStatus,
    /// A primary's timeline and WAL position, read after the repository was listed. Unlike those in
    /// `server_status`, they cannot be behind any WAL that the server has archived.
    pub current_timeline: Option<Timeline>,
    pub current_position: Lsn,
    /// The WAL summarizer's state. `None` if `summarize_wal` is off, or the connection's role may not read
    /// that state.
    summarizer: Option<Summarizer>,
    options: &'a ServerOptions,
}

impl<'a> ServerState<'a> {
    /// Connects to the server, and reads its status.
    pub fn read(options: &'a ServerOptions, interrupt: &Interrupt) -> cluster::Result<Self> {
        let mut server =
            Server::connect(&options.target.clone().or(c"connect_timeout", "10"), interrupt)?;

        let server_status = server.server_status()?;
        let summarizer =
            server.major.has_wal_summaries().then(|| server.summarizer().ok()?).flatten();
        let (current_timeline, current_position) = (server_status.timeline, server_status.position);
        Ok(ServerState {
            server_status,
            current_timeline,
            current_position,
            server,
            summarizer,
            options,
        })
    }

    /// Returns the generation number of this server's cluster in the repository, or `None` if the repository
    /// does not hold this cluster. The repository starts a new generation after each pg_upgrade.
    pub fn generation_in(&self, stored: &RepositoryState) -> Option<u32> {
        let status = &self.server_status;
        let mut same = stored.clusters.values();
        let same = same.find(|it| {
            (&it.system_identifier, it.major) == (&status.system_identifier, self.server.major)
        })?;
        let cluster = ClusterIdentity { wal_segment_size: status.wal_segment_size, ..same.clone() };
        repo::generation_of(&stored.clusters, &cluster).ok()
    }

    /// Reads the server's timeline and WAL position again.
    pub fn refresh_position(&mut self) -> cluster::Result<()> {
        (self.current_timeline, self.current_position) = self.server.wal_position()?;
        Ok(())
    }

    /// Returns whether the server runs the cluster that the repository holds, and reports a problem if not.
    /// Also reports a problem if every backup is from before the server's pg_upgrade.
    pub fn belongs_to(&self, stored: Option<&RepositoryState>, findings: &mut Findings) -> bool {
        let Some(stored) = stored.filter(|stored| !stored.clusters.is_empty()) else { return true };
        let generation = self.generation_in(stored);
        if generation.is_none() {
            let level = if self.options.is_named { Critical } else { Warning };
            let problem = "the server is not the cluster that this repository holds";
            let fix = "check the connection settings, or give --no-server; after pg_upgrade, run `pgquiet upgrade` and take a backup";
            findings.add(level, Topic::Backups, problem, fix);
        } else if stored.records().next().is_some()
            && stored.records().all(|record| Some(record.generation) != generation)
        {
            let problem = "every backup is of the cluster before its upgrade by pg_upgrade, its rollback or its change of WAL segment size";
            findings.add(Critical, Topic::Backups, problem, "take a new backup now");
        }
        generation.is_some()
    }

    /// Returns the replication slot that the user named, or else all slots whose names begin with "pgquiet".
    pub fn our_slots(&self) -> impl Iterator<Item = &Slot> {
        self.server_status.slots.iter().filter(|slot| self.is_ours(slot))
    }

    fn is_ours(&self, slot: &Slot) -> bool {
        self.options.slot.as_ref().map_or(slot.name.starts_with("pgquiet"), |it| *it == slot.name)
    }

    /// Adds the server's measurements, and the problems found on the server, to the status report.
    pub fn judge(&self, stored: Option<&RepositoryState>, limits: &Limits, report: &mut Report) {
        self.check_slots(limits, report);
        self.check_archiver(limits, report);
        self.check_summarizer(limits, &mut report.findings);
        self.check_pages(stored, report);
    }

    fn check_slots(&self, limits: &Limits, Report { findings, figures, .. }: &mut Report) {
        figures.slot_retained_bytes = self.our_slots().map(|slot| slot.retained_bytes).max();
        if let Some(name) = self.options.slot.as_ref().filter(|_| self.our_slots().next().is_none())
        {
            let hint = "start `pgquiet wal stream`, which creates the slot, and take a new backup";
            findings.add(
                Critical,
                Topic::Slot,
                format!("the server has no slot {name:?} among its replication slots"),
                hint,
            );
        }
        for slot in &self.server_status.slots {
            let (name, retained) = (&slot.name, show_size(slot.retained_bytes));
            let drop = format!("SELECT pg_drop_replication_slot({});", quote_literal(name));
            let is_large = slot.retained_bytes > limits.wal_lag_bytes;
            let (level, problem, hint) = match self.is_ours(slot) {
                true if slot.is_lost => (
                    Critical,
                    format!("the slot {name} has lost WAL that the receiver, `pgquiet wal stream`, needs"),
                    format!(
                        "run {drop} then start `pgquiet wal stream --skip-gap`, and take a new backup"
                    ),
                ),
                true if !slot.is_active => (
                    if is_large { Critical } else { Warning },
                    format!("no receiver uses the slot {name}, which keeps {retained} in pg_wal for `pgquiet wal stream`"),
                    format!(
                        "start `pgquiet wal stream --slot {name}`, or if that receiver is no longer used, run {drop}"
                    ),
                ),
                true if is_large => (
                    Critical,
                    format!(
                        "the WAL receiver is behind, and its slot {name} keeps {retained} in pg_wal"
                    ),
                    "check the log of `pgquiet wal stream`, and the repository's speed and free space".into(),
                ),
                false if is_large => (
                    Warning,
                    format!("the slot {name}, which is not pgquiet's, keeps {retained} in pg_wal"),
                    format!(
                        "let the slot's consumer catch up, or if the consumer is gone, run {drop}"
                    ),
                ),
                _ => continue,
            };
            findings.add(level, Topic::Slot, problem, hint);
        }
        if self.server_status.lacks_synchronous_standby {
            let problem = "commits wait for synchronous standbys, and too few are connected";
            let fix = "start the standbys, or run ALTER SYSTEM RESET synchronous_standby_names; SELECT pg_reload_conf();";
            findings.add(Critical, Topic::Server, problem, fix);
        }
    }

    fn check_archiver(&self, limits: &Limits, Report { findings, figures, .. }: &mut Report) {
        let Some(archiver) = &self.server_status.archiver else { return };
        let hint = "the server's log has the archive command's error; pg_wal grows until that error is fixed";
        figures.unarchived_bytes = archiver.queue.map(|queue| queue.bytes);
        match (&archiver.failing_file, archiver.queue) {
            _ if !archiver.has_command => findings.add(
                Critical,
                Topic::Archive,
                "archive_mode is on with no archive_command, so pg_wal grows for ever",
                "ALTER SYSTEM SET archive_command = 'pgquiet wal push --repo REPO %p'; SELECT pg_reload_conf();",
            ),
            (Some(file), _) => findings.add(Critical, Topic::Archive, format!("archiving {file} fails"), hint),
            // A stuck archiver is also detected from the WAL that waits to be archived, because
            // pg_stat_archiver counts no failure when archive_command is missing, is killed or hangs.
            (None, Some(queue)) if queue.oldest_seconds > STUCK_ARCHIVE_SECONDS || queue.bytes > limits.wal_lag_bytes => {
                let (size, age) = (show_size(queue.bytes), show_age(queue.oldest_seconds));
                findings.add(Critical, Topic::Archive, format!("{size} of WAL wait to be archived, the oldest for {age}"), hint)
            }
            (None, Some(_)) => {}
            (None, None) => findings.add(
                Unknown,
                Topic::Grants,
                "this role cannot see whether WAL waits to be archived",
                format!("GRANT pg_monitor TO {};", self.server_status.role),
            ),
        }
    }

    fn check_summarizer(&self, limits: &Limits, findings: &mut Findings) {
        let Some(summarizer) = self.summarizer.as_ref().filter(|it| it.has_failed) else { return };
        let retained_bytes = self.server_status.position.0.saturating_sub(summarizer.summarized.0);
        let cause = match pgformat::Release(self.server.version_num()).missing_summarizer_fix() {
            Some(fixed) => format!(
                "if the WAL summarizer stopped after a failover or a recovery, update PostgreSQL to {fixed}, which fixes that bug"
            ),
            None => "fix the error that the server's log shows".into(),
        };
        findings.add(
            if retained_bytes > limits.wal_lag_bytes { Critical } else { Warning },
            Topic::Server,
            format!(
                "the WAL summarizer is stuck at {}, so pg_wal grows and backups read every page",
                summarizer.summarized
            ),
            format!("{cause}; until then, run ALTER SYSTEM SET summarize_wal = off; SELECT pg_reload_conf();"),
        );
    }

    fn check_pages(&self, stored: Option<&RepositoryState>, report: &mut Report) {
        let Report { findings, figures, .. } = report;
        let subject = repo::check_subject(self.server.standby_address().as_ref());
        let is_cleared = |at| {
            let mut outcomes = stored.iter().flat_map(|stored| &stored.outcomes);
            outcomes.any(|it| {
                it.examination == RunKind::Check
                    && it.subject == subject
                    && it.problem.is_none()
                    && it.began_at() > at
            })
        };
        let repair = stored.map_or("pgquiet repair", |stored| &stored.repair_command);
        if let Some(at) = self.server_status.last_checksum_failure.filter(|&at| !is_cleared(at)) {
            let problem = format!(
                "the server read a page with a wrong checksum; the last time was {}",
                show_time(at)
            );
            let hint = format!(
                "run `{repair}` on the database host; the checksum failure is reported until that or `pgquiet check --repo` finds the whole cluster undamaged"
            );
            findings.add(Critical, Topic::Damage, problem, hint);
        }
        if let pages @ 1.. = self.server_status.scrubbed_bad_pages {
            figures.corrupt_pages = figures.corrupt_pages.max(Some(pages));
            let problem = format!(
                "the pgquiet extension's background scrubber has found corrupt pages: {pages}"
            );
            let hint = format!("run `{repair}` on the database host");
            findings.add(Critical, Topic::Damage, problem, hint);
        }
    }
}
