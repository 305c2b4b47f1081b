//! The numbers that `pgquiet status` reports. Their names, in JSON and for Prometheus, must not change.

use std::io;

use jiff::Timestamp;
use pgformat::{Lsn, Timeline};
use prometheus::{Gauge, Opts, Registry, TextEncoder};
use repo::BackupId;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::health::{Level, Report, Topic};

/// The measurements of a repository and its server, for monitoring. A field is `None` if it does not apply,
/// or could not be read.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Figures {
    pub backups: Option<u64>,
    pub last_backup_at: Option<Timestamp>,
    /// When the last successful `pgquiet drill` ended. `last_verify_at` and `last_check_at` are the same for
    /// `verify` and `check`.
    pub last_drill_at: Option<Timestamp>,
    pub last_verify_at: Option<Timestamp>,
    pub last_check_at: Option<Timestamp>,
    pub last_drill_seconds: Option<f64>,
    pub recoverable_until: Option<Timestamp>,
    /// The timeline and LSN of the latest recoverable point, and the backup that a restore reaches it from.
    pub recoverable_timeline: Option<Timeline>,
    pub recoverable_lsn: Option<Lsn>,
    pub recovery_backup: Option<BackupId>,
    pub wal_gaps: Option<u64>,
    pub wal_lag_bytes: Option<u64>,
    pub slot_retained_bytes: Option<u64>,
    pub unarchived_bytes: Option<u64>,
    /// How far the slowest second repository that `copy --follow` fills is behind.
    pub copy_lag_seconds: Option<u64>,
    pub corrupt_pages: Option<u64>,
    pub repository_bytes: Option<u64>,
    pub repository_free_bytes: Option<u64>,
    /// The stored bytes that would not survive a bad sector, and those that would not survive the loss of their pack.
    pub bytes_without_parity: Option<u64>,
    pub bytes_in_no_parity_group: Option<u64>,
}

impl Report {
    /// Returns reports in Prometheus's text format. Each report comes with the labels that tell its series
    /// from those of other reports and other files.
    pub fn metrics<'a>(
        reports: impl IntoIterator<Item = (&'a Report, Vec<(&'a str, &'a str)>)>,
    ) -> io::Result<String> {
        let registry = Registry::new();
        for (report, labels) in reports {
            report.register(&registry, &labels).map_err(io::Error::other)?;
        }
        TextEncoder::new().encode_to_string(&registry.gather()).map_err(io::Error::other)
    }

    fn register(&self, registry: &Registry, labels: &[(&str, &str)]) -> prometheus::Result<()> {
        let figures = &self.figures;
        let register = |name: &str, help: &str, more: &[(&str, &str)], value: f64| {
            let labels = labels.iter().chain(more).map(|&(name, text)| (name.into(), text.into()));
            let options = Opts::new(name, help).namespace("pgquiet").const_labels(labels.collect());
            let gauge = Gauge::with_opts(options)?;
            gauge.set(value);
            registry.register(Box::new(gauge))
        };
        let set = |name, help, value: Option<f64>| {
            value.map_or(Ok(()), |value| register(name, help, &[], value))
        };
        let time = |time: Option<Timestamp>| time.map(|time| time.as_second() as f64);
        let number = |number: Option<u64>| number.map(|number| number as f64);

        let help = "0 ok, 1 warning, 2 critical, 3 unknown";
        set("status", help, Some(self.findings.level().code().into()))?;
        let help = "When pgquiet status wrote these metrics";
        set("status_timestamp_seconds", help, time(Some(Timestamp::now())))?;
        set("backups", "Backups in the repository", number(figures.backups))?;
        let help = "When the newest backup ended";
        set("last_backup_timestamp_seconds", help, time(figures.last_backup_at))?;
        let help = "When a test recovery by pgquiet drill last passed";
        set("last_drill_timestamp_seconds", help, time(figures.last_drill_at))?;
        let help = "How long the last successful test recovery by pgquiet drill took";
        set("last_drill_duration_seconds", help, figures.last_drill_seconds)?;
        let help = "When the whole repository last passed verification";
        set("last_verify_timestamp_seconds", help, time(figures.last_verify_at))?;
        let help = "When a whole cluster last passed a check for corrupt pages";
        set("last_check_timestamp_seconds", help, time(figures.last_check_at))?;
        let help = "The latest point that can be recovered to";
        set("recoverable_timestamp_seconds", help, time(figures.recoverable_until))?;
        set("wal_gaps", "Gaps in the stored WAL that need attention", number(figures.wal_gaps))?;
        let help =
            "WAL that the server has written and that cannot be recovered from the repository yet";
        set("wal_lag_bytes", help, number(figures.wal_lag_bytes))?;
        let help = "WAL that pgquiet's replication slot keeps in pg_wal";
        set("slot_retained_bytes", help, number(figures.slot_retained_bytes))?;
        let help = "WAL that waits for the server's archiver";
        set("unarchived_bytes", help, number(figures.unarchived_bytes))?;
        let help = "How far the second repository that pgquiet copy --follow fills is behind";
        set("copy_lag_seconds", help, number(figures.copy_lag_seconds))?;
        let help = "Corrupt pages known in the cluster or its newest backup";
        set("corrupt_pages", help, number(figures.corrupt_pages))?;
        let help = "The size of the backups and the WAL";
        set("repository_bytes", help, number(figures.repository_bytes))?;
        let help = "Free space on the repository's disk";
        set("repository_free_bytes", help, number(figures.repository_free_bytes))?;
        let help = "Stored bytes that would not survive a bad sector";
        set("without_parity_bytes", help, number(figures.bytes_without_parity))?;
        let help = "Stored bytes in packs that could not be rebuilt if they were lost whole";
        set("in_no_parity_group_bytes", help, number(figures.bytes_in_no_parity_group))?;
        for &topic in Topic::VARIANTS {
            let worst = self.findings.0.iter().find(|finding| finding.topic == topic);
            // No topic counts as ok if the repository could not be examined.
            if worst.is_none()
                && figures.backups.is_none()
                && self.findings.level() == Level::Unknown
            {
                continue;
            }
            let code = worst.map_or(Level::Ok, |finding| finding.level).code();
            let help = "The status of one area, such as backups or the WAL archive: 0 ok, 1 warning, 2 critical, 3 unknown";
            register("topic_status", help, &[("topic", &topic.to_string())], code.into())?;
        }
        Ok(())
    }
}
