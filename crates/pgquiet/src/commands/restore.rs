mod recovery;

use std::time::Instant;

use quietio::{Interrupt, Observer};
use restore::{Plan, Spared};
use serde_json::json;

use super::bulk::Bulk;
use super::opening::keyring;
use super::{describe, pace};
use crate::Exit;
use crate::args;
use crate::console::Console;
use crate::units::{count, show_size};

pub fn run(args: &args::Restore, interrupt: &Interrupt, console: &Console) -> anyhow::Result<Exit> {
    let began = Instant::now();
    let bulk = Bulk::new(&args.pacing, interrupt);
    let place = &args.common.place;
    let (repository, name) =
        bulk.opener(console).open_and_name(&place.repo, keyring(&place.keys))?;
    repository.require_identity()?;
    let wish = recovery::wish(args);
    let lease = |ids: &[_]| (!args.dry_run).then(|| repository.lease(ids, console)).flatten();
    let candidates: Vec<_> = match (args.backup, repository.catalog()?) {
        (Some(_), catalog) => vec![catalog.choose(args.backup)?.id],
        (None, catalog) => catalog.backups.iter().map(|listed| listed.id).collect(),
    };
    let searching = lease(&candidates);
    // Read again, since a lease protects only a backup that is still there after it was taken.
    let mut catalog = repository.catalog()?;
    catalog.backups.retain(|listed| args.backup.is_some() || candidates.contains(&listed.id));
    let route = wal::route::find(&repository, &catalog, &wish, &bulk.crew, console)?;
    let held = searching.and_then(|_all| lease(&[route.backup]));
    let (listed, replay) = (catalog.choose(Some(route.backup))?, route.replay.as_ref());
    let root = &recovery::with_later_tablespaces(listed.root()?, replay);
    let options = restore::Options {
        directory: args.directory.clone(),
        tablespace_mappings: args.tablespace_mapping.clone(),
        owner: args.owner.clone(),
        delta: args.delta,
        repository_folder: repository.folder().map(ToOwned::to_owned),
        recovery: recovery::settings(args, &name, replay, None)?,
    };
    let mut plan = Plan::new(root, &options)?;
    // The server that recovers keeps this one alive, and ends it.
    let is_leased = held.is_some() && replay.is_some_and(|replay| replay.may_fetch);
    let for_server = is_leased.then(|| repository.lease_for_recovery(root.id)).transpose()?;
    plan.recovery = recovery::settings(args, &name, replay, for_server)?;

    let harmless_damage: Vec<_> = catalog.damage.iter().chain(&listed.damage).collect();
    for damage in &harmless_damage {
        console.warn(&format!(
            "the repository is damaged, though not so as to affect this restore: {damage}"
        ));
    }
    if root.source.enabled_subscriptions > 0 {
        console.warn(&format!(
            "the cluster has {}; once started, it will take changes that the source then never gets. To prevent that, start \
             it with -o '-c max_logical_replication_workers=0' and disable them",
            count(root.source.enabled_subscriptions, "enabled logical subscription"),
        ));
    }
    if replay.is_some_and(|replay| replay.may_fetch) {
        recovery::mention_what_the_server_needs(place, console);
    }
    let execute = || plan.execute(&repository, &bulk.crew, &bulk.reader, console);
    let paced = (!args.dry_run).then(|| bulk.run_beside(&args.watched, console, execute));
    if let (Some(Err(_)), Some(lease)) = (&paced, for_server) {
        let _ = repository.end_lease(lease);
    }
    let (spared, paced) = paced.transpose()?.unzip();
    let spared = spared.unwrap_or_default();
    drop(held);

    let seconds = began.elapsed().as_secs_f64();
    if args.common.json {
        console.json(&json!({
            "backup": describe::backup_json(root),
            "recovery": recovery::json(&wish, root, replay),
            "directory": repo::RawPath::from(&plan.layout.directory),
            "tablespaces": plan.layout.tablespaces,
            "owner": plan.owner(),
            "restored_bytes": root.restored_bytes(),
            "shared_bytes": spared.shared_bytes,
            "unchanged_bytes": spared.unchanged_bytes,
            "dry_run": args.dry_run,
            "seconds": seconds,
            "pacing": paced,
        }))?;
    } else {
        let way = recovery::summary(args, &wish, root, replay);
        console.result(
            summary(&plan, way, args.dry_run, seconds, spared, paced.as_ref()).join("\n"),
        )?;
    }
    Ok(Exit::unless_damaged(root.corrupt_pages() > 0 || !harmless_damage.is_empty()))
}

fn summary(
    plan: &Plan<'_>,
    way: Vec<String>,
    dry_run: bool,
    seconds: f64,
    spared: Spared,
    paced: Option<&pacing::Report>,
) -> Vec<String> {
    let (root, directory) = (plan.root, &plan.layout.directory);
    let mut lines = vec![
        if dry_run {
            format!("Would restore backup {} into {directory:?}. Nothing was written.", root.id)
        } else {
            format!(
                "Restored backup {} into {directory:?}, checked and durable ({seconds:.1} s).",
                root.id
            )
        },
        format!(
            "  size        {} with its WAL, for PostgreSQL {}",
            show_size(root.restored_bytes()),
            root.cluster.major
        ),
        way.join("\n"),
        format!(
            "  settings    archiving is {}, and synchronous_standby_names is cleared",
            if plan.recovery.archive { "as on the source" } else { "off (--archive keeps it)" }
        ),
    ];
    if spared.unchanged_bytes > 0 {
        lines
            .push(format!("  unchanged   {} was right already", show_size(spared.unchanged_bytes)));
    }
    if spared.shared_bytes > 0 {
        lines.push(format!(
            "  cloned      {} is shared with the repository, and takes no new space",
            show_size(spared.shared_bytes)
        ));
    }
    lines.extend(plan.owner().map(|owner| format!("  owner       {owner}")));
    lines.extend(
        plan.layout
            .tablespaces
            .iter()
            .map(|placed| format!("  tablespace  {} at {:?}", placed.oid, placed.to)),
    );
    lines.extend(paced.into_iter().flat_map(|paced| pace::summary(paced, 12)));
    if root.corrupt_pages() > 0 {
        lines.push(format!(
            "The cluster had {} when it was backed up, and so has this copy:",
            count(root.corrupt_pages(), "corrupt page")
        ));
        lines.extend(describe::corruption(&root.corrupt_files));
    }
    if !dry_run {
        lines.push("`pg_ctl start` on that directory finishes the recovery.".into());
    }
    lines
}
