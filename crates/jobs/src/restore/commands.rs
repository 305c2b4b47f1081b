//! Turns a planned recovery into `restore_command`, `recovery_end_command` and the `recovery_target` settings.

use std::path::Path;

use history::{Replay, Target};
use quietio::{Error, Result};
use repo::BackupId;

use crate::restore::{Options, PlannedRecovery, RecoveryConfig, Role};
use crate::{JobContext, OpenRepository};

/// The longest `restore_command` allowed. Before version 16, PostgreSQL truncates the command at MAXPGPATH.
/// This limit leaves room for %f and %p.
const MAX_COMMAND_BYTES: usize = 900;

/// Returns the restored server's recovery configuration. Its `restore_command` renews `lease`, which keeps
/// the needed WAL from expiring, and its `recovery_end_command` ends that lease.
pub(crate) fn recovery_config(
    context: &JobContext,
    repository: &OpenRepository,
    options: &Options,
    planned: &PlannedRecovery,
    lease: Option<BackupId>,
) -> Result<RecoveryConfig> {
    let identity = repository.identity.as_deref();
    let mut reading = repository.as_of().map_or(String::new(), |time| format!(" --as-of {time}"));
    // The server depends on the second repository only if the first has been found lacking.
    if let Some(second) =
        repository.second_address.as_ref().filter(|_| repository.has_used_second())
    {
        reading += &format!(" --second-repo {}", quoted(second)?);
    }
    let commands =
        Commands { program: &context.program, address: &repository.address, identity, reading };
    let PlannedRecovery { ref record, role, is_of_copy, .. } = *planned;
    let mut end_flags = lease.map_or(String::new(), |id| format!(" --lease {id}"));
    // With --production, the recovery_end_command records in the repository that later restores are to follow
    // the restored server's new timeline. A standby that follows the current production server does not get
    // the flag: its promotion is an ordinary failover, and every standby cloned from it would inherit the
    // flag.
    if options.production && (role != Role::Replica || is_of_copy) {
        end_flags += " --production";
        let copied_at = record.source.copied_at.filter(|_| is_of_copy);
        end_flags.extend(copied_at.map(|time| format!(" --copied-at {time}")));
    }
    let mut config = RecoveryConfig {
        role,
        source_is_copy: is_of_copy && !options.production,
        standby: options.standby,
        immediate: planned.request.target == Target::Immediate,
        archive: options.archive,
        replay: vec![("recovery_end_command", commands.recovery_end_command(&end_flags)?)],
        settings: options.settings.clone(),
        ..RecoveryConfig::default()
    };
    match &planned.replay {
        Some(replay) if replay.may_fetch => {
            config.replay.extend(replay_settings(&commands, planned, replay, lease)?);
            config.limits = replay.limits;
        }
        // The replica gets a restore_command although the repository has no archived WAL yet. WAL may be
        // archived later, and the replica must replay that WAL before a promotion.
        None if role == Role::Replica => {
            let end = record.wal_ends().1.end;
            let command = commands.restore_command(&format!("--proven {end}-{end}"), true);
            config.replay.extend(command.map(|command| ("restore_command", command)));
            config.prefers_sources_restore_command = true;
        }
        _ => {}
    }
    let (name, value) = crate::fill::SYNC_METHOD;
    config.replay.extend(options.instant.as_ref().map(|_| (name, value.into())));
    Ok(config)
}

fn replay_settings(
    commands: &Commands<'_>,
    planned: &PlannedRecovery,
    replay: &Replay,
    lease: Option<BackupId>,
) -> Result<Vec<(&'static str, String)>> {
    // A restored replica gets recovery_target_timeline = 'latest' unless the user chose a timeline, so that
    // it follows later failovers.
    let follows = planned.role == Role::Replica && planned.request.timeline.is_none();
    let flags = [
        Some(format!("--proven {}-{}", replay.proven.start, replay.proven.end)),
        (planned.role != Role::Replica)
            .then(|| format!("--generation {}", planned.record.generation)),
        replay.stop.map(|_| "--has-target".into()),
        planned.request.accept_loss.then(|| "--accept-loss".into()),
        replay.archive.map(|number| format!("--archive {number}")),
        (follows && replay.archive.is_some())
            .then(|| format!("--proven-timeline {}", replay.timeline)),
        (follows && replay.highest_timeline > replay.timeline).then(|| {
            format!("--other-timelines {}-{}", replay.timeline.0 + 1, replay.highest_timeline)
        }),
        lease.map(|id| format!("--lease {id}")),
    ];
    let flags = flags.into_iter().flatten().collect::<Vec<_>>().join(" ");
    let timeline = if follows { "latest".into() } else { replay.timeline.to_string() };
    let mut settings = vec![
        ("restore_command", commands.restore_command(&flags, replay.needs_only_own_wal())?),
        ("recovery_target_timeline", timeline),
    ];
    if let Some(stop) = replay.stop {
        settings.extend([
            ("recovery_target_lsn", stop.to_string()),
            ("recovery_target_inclusive", "on".into()),
            ("recovery_target_action", format!("{:?}", planned.action).to_lowercase()),
        ]);
    }
    Ok(settings)
}

/// The paths that go into the restored server's `restore_command` and `recovery_end_command`.
struct Commands<'a> {
    program: &'a Path,
    address: &'a Path,
    identity: Option<&'a Path>,
    /// The flags that only reading takes, each with a space before it.
    reading: String,
}

impl Commands<'_> {
    /// Returns the restored server's `restore_command`, which runs `pgquiet wal fetch`. With `is_optional`,
    /// the command first tests that pgquiet is installed, so that the server can also recover on a host
    /// without pgquiet.
    fn restore_command(&self, flags: &str, is_optional: bool) -> Result<String> {
        let program = quoted(self.program)?;
        let fetch =
            format!("{program} wal fetch {}{} {flags}", self.repository_flags()?, self.reading);
        let command = match is_optional {
            true => format!("test -x {program} && {fetch} --optional %f %p"),
            false => format!("{fetch} %f %p"),
        };
        if command.len() > MAX_COMMAND_BYTES {
            return Err(Error::refused(
                "the repository's path is too long for restore_command",
                "give --repo a shorter symbolic link to the repository",
            ));
        }
        Ok(command)
    }

    /// Returns `recovery_end_command`, which runs `pgquiet wal finish` with `flags`. Each flag must have a
    /// space before it. Without flags the command does not use the repository, so --repo is omitted.
    fn recovery_end_command(&self, flags: &str) -> Result<String> {
        let repository =
            if flags.is_empty() { String::new() } else { format!(" {}", self.repository_flags()?) };
        Ok(format!("{} wal finish{repository}{flags} || true", quoted(self.program)?))
    }

    fn repository_flags(&self) -> Result<String> {
        let mut flags = format!("--repo {}", quoted(self.address)?);
        if let Some(identity) = self.identity {
            if !identity.is_file() {
                return Err(Error::refused(
                    format!(
                        "the restored server has to read the repository's private key (--identity) as it recovers, and {identity:?} is not a file"
                    ),
                    "put the private key into a regular file, on tmpfs if it must not reach a disk",
                ));
            }
            let identity =
                std::path::absolute(identity).map_err(Error::file("locate", identity))?;
            flags += &format!(" --identity {}", quoted(&identity)?);
        }
        Ok(flags)
    }
}

/// Quotes a path for the shell, and doubles each % so that PostgreSQL does not take it for an escape.
fn quoted(path: &Path) -> Result<String> {
    let text = path.to_str().ok_or_else(|| {
        Error::refused(
            format!("the path {path:?} is not valid UTF-8, and cannot go into restore_command"),
            "make a symbolic link whose path is valid UTF-8, and use the link instead",
        )
    })?;
    Ok(format!("'{}'", text.replace('\'', r"'\''").replace('%', "%%")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commands(address: &str) -> Commands<'_> {
        Commands {
            program: "/bin/q".as_ref(),
            address: address.as_ref(),
            identity: None,
            reading: String::new(),
        }
    }

    #[test]
    fn paths_are_quoted_for_the_shell_and_for_postgresql() {
        let command = commands("/it's 5%f").restore_command("--archive 1", false).unwrap();
        assert_eq!(command, r"'/bin/q' wal fetch --repo '/it'\''s 5%%f' --archive 1 %f %p");
    }

    #[test]
    fn only_a_command_with_flags_names_the_repository_at_the_end_of_recovery() {
        let command = |flags| commands("/r").recovery_end_command(flags).unwrap();
        assert_eq!(command(""), "'/bin/q' wal finish || true");
        assert_eq!(
            command(" --production"),
            "'/bin/q' wal finish --repo '/r' --production || true"
        );
    }

    #[test]
    fn a_command_that_postgresql_would_truncate_is_refused() {
        assert!(commands(&"/r".repeat(450)).restore_command("", false).is_err());
    }
}
