//! `upgrade` carries a repository across pg_upgrade, and to nothing else.

use testkit::{Cluster, Run, bin_dir};

use crate::harness::{
    Method, Repo, add_table, assert_sound, change_items, id_of, recover, small_cluster, summarizing,
};

#[test]
fn a_repository_follows_pg_upgrade_and_keeps_its_old_backups() {
    let mut old = summarizing(17).start();
    add_table(&old, "items", 1);
    let repo = Repo::new();
    let (old_backup, old_tables) = (id_of(&repo.backup(&old).json()), old.table_digests());
    old.stop();
    let mut new = summarizing(18).init();
    let mut pg_upgrade = new.tool("pg_upgrade");
    // Its servers listen in the current folder, and it refuses a PGHOST of its own.
    pg_upgrade.current_dir(new.scratch()).env_remove("PGHOST").arg("--no-sync");
    pg_upgrade.arg("-b").arg(bin_dir(17)).arg("-B").arg(bin_dir(18));
    pg_upgrade.arg("-d").arg(old.data_dir()).arg("-D").arg(new.data_dir()).run();
    new.start();

    repo.backup(&new).fails_with(&["another cluster", "pgquiet upgrade"]);
    let upgrade = || repo.command("upgrade").connected_to(&new).json();
    assert_eq!(upgrade()["added"], true);
    assert_eq!(upgrade()["added"], false);
    assert_eq!(repo.backup(&new).json()["method"], "full");
    change_items(&new, 1);
    repo.increment(Method::Summaries, &new);
    repo.command("verify").succeeds();
    repo.assert_restores(&new);

    let directory = repo.unused_path();
    repo.restore(&directory).option("--backup", old_backup).succeeds();
    let restored = recover(&directory);
    assert_eq!((restored.major(), restored.table_digests()), (17, old_tables));
    assert_sound(restored);
}

#[test]
fn another_cluster_of_the_same_version_is_no_upgrade() {
    let (source, other) = (small_cluster(), Cluster::builder().start());
    let repo = Repo::of(&source);
    repo.command("upgrade").connected_to(&other).fails_with(&["not its upgrade"]);
    repo.backup(&other).fails_with(&["another cluster"]);
    repo.backup(&source).succeeds();
}
