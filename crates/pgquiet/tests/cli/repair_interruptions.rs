//! A kill or a power cut at any step of `repair` loses nothing, and a second run finishes it.

use std::fs;
use std::path::Path;

use testkit::{CallAction, Cluster, Disk, Filesystem, Operation, intercept};

use crate::harness::{Damage, PAGE_BYTES, Repo, assert_equals_twin, assert_no_corruption};

/// Runs a repair that is killed before its change number `step` in `folder`. Returns whether it got there.
fn repair_until(repo: &Repo, server: &Cluster, folder: &Path, step: u32) -> bool {
    let (repair, mut changes) = (repo.repair(server).option("--relation", "items"), 0);
    intercept(
        || repair.spawn().ends(),
        |call| {
            let is_change = call.operation >= Operation::Write && call.path.starts_with(folder);
            changes += u32::from(is_change);
            if is_change && changes == step { CallAction::Kill } else { CallAction::Proceed }
        },
    );
    changes >= step
}

#[test]
#[ignore = "needs to mount disk images"]
fn a_power_cut_at_any_step_leaves_a_stopped_cluster_the_old_pages_or_the_new() {
    let (repo, mut disk) = (Repo::new(), Disk::new(Filesystem::Ext4, 256));
    let mut primary = repo.primary_with_twins(|it| {
        it.data_dir(disk.path().join("data")).setting("wal_keep_size", "16MB")
    });
    let path = primary.relation_path("items");
    primary.stop();
    let (intact, folder) = (fs::read(&path).unwrap(), primary.data_dir().join("pgquiet_repair"));
    for step in 1.. {
        let _ = fs::remove_dir_all(&folder);
        Damage::BadHeader.inflict(&path, 2);
        Damage::Shortened.inflict(&path, 4);
        let damaged = fs::read(&path).unwrap();
        rustix::fs::syncfs(fs::File::open(disk.path()).unwrap()).unwrap();
        let was_killed = repair_until(&repo, &primary, primary.data_dir(), step);
        if step % 2 == 0 {
            disk.commit_journal();
        }
        disk.power_cut();
        if fs::read(&path).unwrap() != damaged {
            assert!(fs::read(&path).unwrap() == intact, "step {step}");
            let saved = fs::read_dir(&folder)
                .unwrap()
                .map(|it| it.unwrap().path())
                .find(|it| it.is_dir())
                .unwrap();
            let saved =
                fs::read(fs::read_dir(saved).unwrap().next().unwrap().unwrap().path()).unwrap();
            assert!(
                saved == damaged[2 * PAGE_BYTES as usize..3 * PAGE_BYTES as usize],
                "step {step}"
            );
        }
        repo.repair(&primary)
            .option("--relation", "items")
            .exits(3)
            .assert_stdout_has(&["REINDEX INDEX public.items_pkey"]);
        assert!(fs::read(&path).unwrap() == intact, "step {step}");
        if !was_killed {
            assert!(step > 10, "{step}");
            break;
        }
    }
    primary.start();
    repo.repair(&primary).succeeds();
    assert_no_corruption(primary);
}

#[test]
fn a_kill_at_any_step_leaves_a_standby_replaying_and_a_primary_unlocked() {
    let repo = Repo::new();
    let mut primary = repo.primary_with_twins(|it| it);
    let mut standby = primary.standby();
    for is_standby in [true, false] {
        for step in 1.. {
            let server = if is_standby { &mut standby } else { &mut primary };
            let path = server.relation_path("items_pkey");
            server.restart();
            // The file is lengthened while replay is paused or the relation is locked.
            Damage::CutWithinPage.inflict(&path, 4);
            let was_killed = repair_until(&repo, server, &path, step);
            server.wait_for("SELECT CASE WHEN pg_is_in_recovery() THEN NOT pg_is_wal_replay_paused() ELSE true END");
            repo.repair(server).option("--relation", "items").succeeds();
            assert_equals_twin(server);
            if !was_killed {
                assert!(step > 2, "{step}");
                break;
            }
        }
    }
    primary.kill();
    primary.start();
    assert_no_corruption(primary);
}
