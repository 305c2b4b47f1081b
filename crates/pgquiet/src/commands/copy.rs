use jobs::Measured;
use jobs::text::{count, show_size};
use quietio::Result;
use repo::Keyring;
use serde_json::json;

use super::pace;
use crate::Exit;
use crate::args::repository::Copy;
use crate::process::{Process, keyring};

pub fn run(args: &Copy, process: &Process) -> Result<Exit> {
    let (console, repository) = (&process.console, &args.common.repository);
    let context = process.yielding_context(&args.yielding);
    let from_keys = Keyring { may_not_fit: true, ..keyring(&repository.keys) };
    let host_key = args.to_host_key.clone().or(from_keys.host_key.clone());
    let to_keys = Keyring { host_key, ..from_keys.clone() };
    let from = process.open_as_of(&context, &repository.repo, from_keys, &args.time)?;
    let to = process.open_at(&context, &args.to, to_keys)?;
    if args.follow {
        return jobs::copy::follow(&context, &from, &to, args.follow_interval, args.init)
            .map(|()| Exit::Done);
    }
    let options = jobs::copy::Options { backups: args.backup.clone(), init: args.init };
    let measured = jobs::copy::run(&context, &from, &to, &options)?;
    let Measured { report: outcome, seconds, pacing } = &measured;
    let report = &outcome.copied;
    let copied = count(report.copied.len() as u64, "backup");
    let (packs, wal_files) =
        (count(report.packs, "pack file"), count(report.wal_files, "WAL file"));
    let mut lines = vec![
        format!("Copied {copied} to {}, checked and durable ({seconds:.1} s).", to.location()),
        format!("  sent     {} in {packs} and {wal_files}", show_size(report.sent_bytes)),
    ];
    if !report.already_there.is_empty() {
        let skipped = count(report.already_there.len() as u64, "backup");
        lines.push(format!("  skipped  {skipped} that the destination already had"));
    }
    lines.extend(pace::summary(pacing, 9));
    for id in &report.damaged_backups {
        lines.push(format!("Backup {id} is DAMAGED, and was not copied; take a new backup, and run `pgquiet expire --remove {id}`."));
    }
    for damage in &report.damaged_objects {
        lines.push(format!(
            "The first repository is damaged: {damage}; run `pgquiet verify` on it."
        ));
    }
    for gap in &outcome.gaps {
        let advice = if gap.blocks_restore { "; take a new backup, and copy again" } else { "" };
        lines.push(format!("In the second repository, {gap}{advice}."));
    }
    console.report(args.common.json, &json!(measured), &lines)?;
    Ok(Exit::unless_damaged(!outcome.is_complete()))
}
