//! The steps that `drill` and `extract` share before they start a temporary server on a restored backup.

use std::time::Instant;

use pgformat::wal::ByteEdit;
use quietio::{Error, Result};
use repo::{BackupRecord, Repository};

use crate::drill::{ServerOptions, check_setting};
use crate::restore::{self, PlannedRecovery, RecoveryConfig};
use crate::{JobContext, Measured, OpenRepository};

pub(crate) struct Job<'a> {
    pub context: &'a JobContext,
    pub repository: &'a Repository,
    pub planned: &'a PlannedRecovery,
    pub record: &'a BackupRecord,
    /// The recovery settings that make the temporary server stop at the last WAL record that was planned for
    /// replay, and promote there.
    pub recovery: RecoveryConfig,
    /// The OIDs of the databases whose directories are copied during WAL replay, by CREATE DATABASE or by a
    /// move to another tablespace.
    pub copied_databases: &'a [u32],
    /// The changes to the WAL that keep its replay away from the locations of the tablespaces it creates.
    pub in_place_edits: &'a [ByteEdit],
    pub options: &'a ServerOptions,
}

/// Plans the recovery of a backup, and runs `work` with I/O pacing while a lease keeps the chosen backup from
/// expiring.
pub(super) fn run<T>(
    context: &JobContext,
    repository: &OpenRepository,
    options: &ServerOptions,
    work: impl Fn(&Job<'_>) -> Result<T>,
) -> Result<(PlannedRecovery, Measured<T>)> {
    let began = Instant::now();
    for (name, _) in &options.settings {
        check_setting(name)
            .map_err(|problem| Error::refused(problem, format!("do not set {name}")))?;
    }
    let restore_options = restore::Options { target: options.target.clone(), ..Default::default() };
    restore::avoiding_damage(context, repository, |damaged| {
        let planned = restore::plan_recovery(context, repository, &restore_options, true, damaged)?;
        let Some((planned, _lease)) = planned else { return Ok(None) };
        let job = Job {
            context,
            repository,
            planned: &planned,
            record: &planned.record,
            recovery: restore::recovery_config(
                context,
                repository,
                &restore_options,
                &planned,
                None,
            )?,
            copied_databases: planned
                .replay
                .as_ref()
                .map_or(&[], |replay| &replay.copied_databases),
            in_place_edits: planned.replay.as_ref().map_or(&[], |replay| &replay.in_place_edits),
            options,
        };
        let measured = context.run_yielding(|| work(&job))?;
        Ok(Some((planned, Measured { seconds: began.elapsed().as_secs_f64(), ..measured })))
    })
}
