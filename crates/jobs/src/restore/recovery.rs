//! The configuration that makes `pg_ctl start` finish the recovery, whether the restored server is an
//! isolated copy, a replica or the production server.
//!
//! The server reads postgresql.auto.conf last, so a line left in that file would permanently override what a
//! cluster manager, such as Patroni, writes into postgresql.conf. To avoid that, settings that must outlive
//! the recovery go into postgresql.conf, through [`MainSettings`]. The exceptions are the settings that
//! isolate a restored copy, which must override all others, and the settings that the user gave.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::Path;

use jiff::Timestamp;
use pgformat::config::{Assignment, Assignments, setting_line, without_assignments};
use pgformat::control;
use quietio::{Error, Result};
use repo::BackupRecord;

use crate::restore::copy_settings::{CopySettings, without_copy_settings};
use crate::restore::main_settings::MainSettings;
use crate::restore::{RecoveryConfig, Role};

/// The file into which a restore writes the recovery settings. It is chosen because pg_verifybackup ignores
/// changes to postgresql.auto.conf.
pub const SETTINGS_FILE: &str = "postgresql.auto.conf";

/// The replication and recovery settings that a restored server must not inherit from the server that was
/// backed up, with their defaults. With the inherited values, the restored server would use the other
/// server's replication slot, stop at the wrong recovery target or run the other server's commands.
const NEVER_INHERITED: [(&str, &str); 14] = [
    ("primary_conninfo", ""),
    ("primary_slot_name", ""),
    ("promote_trigger_file", ""),
    ("archive_cleanup_command", ""),
    ("recovery_end_command", ""),
    ("recovery_min_apply_delay", "0"),
    ("recovery_target", ""),
    ("recovery_target_lsn", ""),
    ("recovery_target_name", ""),
    ("recovery_target_time", ""),
    ("recovery_target_xid", ""),
    ("recovery_target_timeline", "latest"),
    ("recovery_target_inclusive", "on"),
    ("recovery_target_action", "pause"),
];

/// A `restore_command` that always fails. Archive recovery requires a command, and reads the backup's WAL
/// from pg_wal when the command fails.
const FAILING_RESTORE_COMMAND: &str = "false";

pub(crate) struct Configuration {
    pub main: MainSettings,
    /// The new text of [`SETTINGS_FILE`], postgresql.auto.conf.
    pub auto_conf: Vec<u8>,
    pub outcome: ConfigSummary,
    /// The settings that the server will read, in order.
    pub effective: Assignments,
}

/// What the user should know of the restored server's configuration.
#[derive(Debug, Clone, Default)]
pub struct ConfigSummary {
    /// The shared_preload_libraries that the backed-up server loaded, and that its restored copy does not.
    pub withheld_libraries: Vec<String>,
    /// The synchronous standbys that the restored server's commits will wait for.
    pub synchronous_standby_names: Option<String>,
    /// None of the backup's configuration files turns `archive_mode` on.
    pub lacks_archiving: bool,
}

impl RecoveryConfig {
    /// Returns the signal file to create: standby.signal or recovery.signal. Either one makes the restored
    /// server switch to a new timeline when recovery ends.
    pub(crate) fn signal_file(&self) -> &'static str {
        if self.standby { "standby.signal" } else { "recovery.signal" }
    }

    /// Works out the restored server's configuration. `main` is what postgresql.conf and its includes set, or
    /// `None` if the backup lacks them. `auto_conf` is the text of the backup's postgresql.auto.conf.
    /// `adjusted` has settings that take the place of those in these files.
    pub(crate) fn configure(
        &self,
        record: &BackupRecord,
        control: &[u8],
        main: Option<&Assignments>,
        auto_conf: &[u8],
        adjusted: &[(String, String)],
    ) -> Configuration {
        let is_adjusted = |line: &Assignment| adjusted.iter().any(|(name, _)| line.is_of(name));
        let (is_whole, mut main) = (main.is_some(), main.cloned().unwrap_or_default());
        main.0.retain(|line| !is_adjusted(line));
        adjusted.iter().for_each(|(name, value)| main.push(name, value));
        // A standby that is restored from the backup of a restored copy will follow that copy and not
        // production. The standby therefore keeps the settings that isolate the copy from production.
        let mut auto_conf = match self.role == Role::Replica && self.source_is_copy {
            true => auto_conf.to_vec(),
            false => without_copy_settings(auto_conf),
        };
        auto_conf = without_assignments(&auto_conf, is_adjusted);
        let effective = |auto_conf: &[u8]| {
            Assignments([main.0.clone(), Assignments::parse(auto_conf).0].concat())
        };
        let mut defaults = NEVER_INHERITED.to_vec();
        // A standby that is restored from another standby's backup must not inherit its cluster_name. Without
        // an application_name, synchronous_standby_names matches on cluster_name, so the primary could
        // confuse the two standbys.
        defaults.extend((record.source.standby && self.standby).then_some(("cluster_name", "")));
        let mut needed = self.limits_to_raise(record, control, &effective(&auto_conf));
        for (name, value) in &record.source.settings {
            if !control::REQUIRED_PARAMETERS.contains(&name.as_str()) {
                needed.push((name, value.clone()));
            }
        }
        auto_conf = without_assignments(&auto_conf, |line| {
            is_for_one_recovery(line)
                || (line.name.as_str(), line.value.as_str()) == crate::fill::SYNC_METHOD
                || defaults.iter().any(|(name, _)| line.is_of(name))
                || needed.iter().any(|(name, _)| line.is_of(name))
        });
        let needed_lines: String = needed.iter().map(|(name, it)| setting_line(name, it)).collect();

        let source = effective(&auto_conf);
        let (mut lines, mut outcome) = (self.recovery_lines(&source), ConfigSummary::default());
        if self.role == Role::Copy {
            // For a restored copy, required settings such as max_connections go into postgresql.auto.conf
            // instead of postgresql.conf, because the copy may be started with a postgresql.conf from
            // elsewhere. No cluster manager such as Patroni runs a copy, so no manager's settings are
            // overridden.
            lines += &needed_lines;
            needed.clear();
            let mut copy = CopySettings::new(&source, is_whole, self.archive, Timestamp::now());
            copy.note_generation(record.generation);
            self.settings.iter().for_each(|(name, _)| copy.leave_out(name));
            lines += &copy.lines();
            outcome.withheld_libraries = copy.withheld_libraries;
        }
        for (name, value) in &self.settings {
            // The server ignores an earlier line for a setting only if the name has the same letter case.
            // Otherwise it tests that line's value, which this host may reject.
            let earlier = source.0.iter().filter(|line| line.is_of(name)).map(|line| &line.name);
            let spellings = BTreeSet::from_iter(earlier.chain([name]));
            lines.extend(spellings.into_iter().map(|name| setting_line(name, value)));
        }
        let heading = format!("# Set by pgquiet when it restored backup {}\n", record.id);
        if !lines.is_empty() {
            auto_conf.extend(format!("\n{heading}{lines}").as_bytes());
        }
        let effective = effective(&[needed_lines.as_bytes(), &auto_conf].concat());
        outcome.lacks_archiving = effective.get("archive_mode").is_none()
            || effective.flag("archive_mode") == Some(false);
        outcome.synchronous_standby_names =
            effective.nonempty("synchronous_standby_names").map(Into::into);
        let needed = needed.into_iter().map(|(name, value)| (name.to_owned(), value));
        let mut needed = Vec::from_iter(needed);
        let is_decided = |name: &str| {
            needed.iter().any(|it| it.0 == name) || defaults.iter().any(|it| it.0 == name)
        };
        let adjusted = Vec::from_iter(adjusted.iter().filter(|it| !is_decided(&it.0)).cloned());
        needed.extend(adjusted);
        let main = MainSettings { defaults, needed, heading };
        Configuration { main, auto_conf, outcome, effective }
    }

    /// Returns the settings, such as max_connections, that must be raised on the restored server, with their
    /// new values. Recovery stops or pauses if one of them is lower than the backed-up server's value at any
    /// point in the replayed WAL.
    fn limits_to_raise(
        &self,
        record: &BackupRecord,
        control: &[u8],
        configured: &Assignments,
    ) -> Vec<(&'static str, String)> {
        let at_backup = control::required_parameters(control).unwrap_or_default();
        let raise = |(index, name): (usize, &'static str)| {
            let needed = at_backup[index].max(self.limits[index]);
            let is_too_low = match configured.parsed::<u32>(name) {
                Some(value) => value < needed,
                None => needed > DEFAULT_LIMITS[index],
            };
            // If the backed-up server had a limit such as max_connections on its command line, no
            // configuration file has the value, so the restore must write it into one.
            let on_command_line =
                record.source.settings.get(name).and_then(|it| it.parse::<u32>().ok());
            (is_too_low || on_command_line.is_some())
                .then(|| (name, needed.max(on_command_line.unwrap_or(0)).to_string()))
        };
        control::REQUIRED_PARAMETERS.into_iter().enumerate().filter_map(raise).collect()
    }

    /// Returns the lines of postgresql.auto.conf that apply only during the recovery.
    /// [`clear_recovery_settings`] removes them when the recovery ends.
    fn recovery_lines(&self, source: &Assignments) -> String {
        let mut settings: Vec<(&str, &str)> = Vec::new();
        if self.role != Role::Replica {
            // Every recovery setting is reset to its default, to override any configuration file from outside
            // the data directory that the server is started with. The empty recovery targets go first, since
            // the server refuses to clear one target once another is set. primary_conninfo and
            // primary_slot_name are reset only on a restored copy, since on a production server a cluster
            // manager must be able to set them.
            let is_for_recovery = |(name, _): &&(&str, &str)| match *name {
                "primary_conninfo" | "primary_slot_name" => self.role == Role::Copy,
                // promote_trigger_file is never written, because PostgreSQL 16 removed that setting and
                // rejects it as unknown.
                name => name != "promote_trigger_file",
            };
            settings.extend(NEVER_INHERITED.iter().filter(is_for_recovery));
            settings.push(("restore_command", FAILING_RESTORE_COMMAND));
        }
        let mut ours: Vec<_> = self.replay.iter().map(|(name, it)| (*name, it.as_str())).collect();
        if self.prefers_sources_restore_command && source.nonempty("restore_command").is_some() {
            ours.retain(|(name, _)| *name != "restore_command");
        }
        // recovery_target = 'immediate' is set only for a standby. PostgreSQL notices that target only when
        // it reads one more record after the consistent point, and the backup's WAL may have none. A standby
        // waits for that record, but any other server would fail. Such a server needs no target anyway: with
        // no WAL to fetch, it stops where the backup's WAL ends.
        let has_target = ours.iter().any(|(name, _)| *name == "recovery_target_lsn");
        if self.immediate && self.standby && !has_target {
            ours.push(("recovery_target", "immediate"));
        }
        settings.retain(|(name, _)| ours.iter().all(|(other, _)| name != other));
        settings.into_iter().chain(ours).map(|(name, value)| setting_line(name, value)).collect()
    }
}

/// The defaults of [`control::REQUIRED_PARAMETERS`], which are the same in every supported version.
const DEFAULT_LIMITS: [u32; 5] = [100, 8, 10, 0, 64];

/// Whether `line` sets one of the [`NEVER_INHERITED`] settings.
pub(super) fn is_never_inherited(line: &Assignment) -> bool {
    NEVER_INHERITED.iter().any(|(name, _)| line.is_of(name))
}

/// Whether a line of postgresql.auto.conf is a recovery setting that a restore wrote, and that is to be
/// removed once the recovery has ended.
fn is_for_one_recovery(line: &Assignment) -> bool {
    let name = line.name.to_lowercase();
    let (name, value) = (name.as_str(), line.value.as_str());
    match name {
        "restore_command" => value == FAILING_RESTORE_COMMAND || value.contains(" --proven "),
        "recovery_end_command" => value.is_empty() || value.contains(" wal finish "),
        _ => name.starts_with("recovery_target") || NEVER_INHERITED.contains(&(name, value)),
    }
}

/// Removes a finished recovery's settings from postgresql.auto.conf. They would override a cluster manager's
/// settings, and a standby that is later cloned from this server would inherit the recovery target.
pub fn clear_recovery_settings(directory: &Path) -> Result<()> {
    let path = directory.join(SETTINGS_FILE);
    if !path.exists() {
        return Ok(());
    }
    let replace = || {
        let text = without_assignments(&fs::read(&path)?, is_for_one_recovery);
        let mut file = tempfile::Builder::new().prefix("pgsql_tmp").tempfile_in(directory)?;
        file.as_file().set_permissions(fs::metadata(&path)?.permissions())?;
        file.write_all(&text)?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        quietio::sync_directory(directory)
    };
    replace().map_err(Error::file("write", &path))
}
