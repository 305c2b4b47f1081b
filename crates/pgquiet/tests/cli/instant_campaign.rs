//! Kills and power cuts during a fill, under writes. The server that was backed up serves as the model: it gets the
//! same statements, and no fault.

use std::collections::BTreeMap;

use fastrand::Rng;
use testkit::{Cluster, Disk, Filesystem, MAJORS, Run};

use crate::harness::{
    Committers, Filling, Repo, add_table, add_tablespace, assert_has_commits, assert_no_corruption,
    start_with_marks, tablespace_mapping,
};

const FAULTS_PER_FILL: u64 = 5;
const TABLES: u32 = 4;
const PAGES_WITH_HOLES: u32 = 6000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    /// The filler is killed and resumed while the server runs.
    KilledFiller,
    KilledServerAndFiller,
    PowerCut,
}

fn source_cluster(major: u32) -> Cluster {
    // With few buffers the server keeps writing pages that it has not synced.
    let builder = Cluster::builder().major(major).checksums(true).setting("shared_buffers", "1MB");
    let source = start_with_marks(builder.setting("fsync", "on").setting("autovacuum", "off"));
    (0..TABLES).for_each(|table| add_table(&source, &format!("items{table}"), 3));
    source.pgbench_init(1);
    // The load soon fills the other tables. This one is read only here and there, so it keeps holes.
    source.sql(&format!(
        "CREATE TABLE items_with_holes WITH (fillfactor = 10) AS
             SELECT id, repeat('x', 500) AS body FROM generate_series(1, {PAGES_WITH_HOLES}) id;
         ALTER TABLE items_with_holes ADD PRIMARY KEY (id); VACUUM FREEZE items_with_holes"
    ));
    source.sql("CREATE DATABASE other0");
    source
}

/// Returns a statement that has the same effect on any server with the same rows.
fn statement(random: &mut Rng, major: u32) -> String {
    let (table, id) = (format!("items{}", random.u32(..TABLES)), random.u32(..24_000));
    let database = format!("other{}", random.u8(..2));
    let strategy = if major >= 15 && random.bool() { "STRATEGY FILE_COPY" } else { "" };
    match random.u8(..14) {
        0 => format!("TRUNCATE {table}"),
        1 | 2 => format!("DELETE FROM {table} WHERE id > {id}; VACUUM {table}"),
        3 | 4 => format!(
            "INSERT INTO {table} SELECT id, 'new' FROM generate_series({id}, {id} + 5000) id ON CONFLICT DO NOTHING"
        ),
        5 => "CHECKPOINT".into(),
        6 => format!("DROP DATABASE IF EXISTS {database}"),
        7 => format!("DROP DATABASE IF EXISTS {database}; CREATE DATABASE {database} {strategy}"),
        8 => format!("VACUUM FREEZE {table}"),
        9 => format!("UPDATE in_space SET id = id + {id} WHERE id % 50 = 0"),
        _ => format!("UPDATE {table} SET body = md5(body) WHERE id BETWEEN {id} AND {id} + 1500"),
    }
}

/// Returns a change to a file with holes, which the fault is to follow before the filler's next sync of its own. The
/// change is written out either by a checkpoint, or without a sync by reading other pages.
fn last_statement(random: &mut Rng) -> String {
    let [first, second] = [(); 2].map(|()| random.u32(1..PAGES_WITH_HOLES));
    let written = match random.bool() {
        true => "CHECKPOINT",
        false => {
            "SET enable_seqscan = off; SELECT sum(abalance) FROM pgbench_accounts WHERE aid < 50000"
        }
    };
    format!(
        "UPDATE items_with_holes SET body = md5(body) WHERE id IN ({first}, {second}); {written}"
    )
}

/// Returns the digests of the tables that the load leaves alone, and the names of the databases.
fn modelled(server: &Cluster) -> (BTreeMap<String, String>, String) {
    let mut digests = server.table_digests();
    digests.retain(|table, _| table.contains("items") || table.contains("in_space"));
    (digests, server.sql("SELECT datname FROM pg_database ORDER BY 1"))
}

/// Returns whether the fault came while the directory was still being filled.
fn inflict(fault: Fault, filling: &Filling<'_>, server: &mut Cluster, disk: &mut Disk) -> bool {
    filling.kill_filler();
    let is_filling = filling.directory.join("pgsql_tmp_pgquiet_fill/fill.json").exists();
    if fault != Fault::KilledFiller {
        server.kill_if_running();
    }
    if fault == Fault::PowerCut {
        filling.unmount();
        disk.power_cut();
    }
    filling.fill().args(&["--max-rate", "1MB"]).succeeds();
    is_filling
}

/// Returns when the server takes writes and checkpoints. One that has outlived its filler is restarted, unless it
/// crashes first. The shutdown is a clean one, since that replays no WAL which could make up for a lost write.
fn await_recovery(server: &mut Cluster) {
    let mut is_stale = server.postmaster_pid().is_some();
    testkit::wait_until("the server has recovered", || {
        if server.postmaster_pid().is_none() {
            let _ = server.try_start();
        }
        let works = server.try_sql("INSERT INTO marks VALUES (0); CHECKPOINT").is_ok();
        if !works || is_stale {
            let _ = server.tool("pg_ctl").args(["stop", "-D"]).arg(server.data_dir()).try_run();
        }
        !std::mem::take(&mut is_stale) && works
    });
}

#[test]
#[ignore = "needs FUSE"]
fn no_kill_or_power_cut_during_a_fill_loses_a_commit() {
    let variable = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (faults, first_seed) =
        (variable("PGQUIET_TEST_FAULTS", 4), variable("PGQUIET_TEST_SEED", 4));
    let mut counts = BTreeMap::<Fault, u64>::new();
    for seed in first_seed.. {
        let left = faults - counts.values().sum::<u64>();
        if left == 0 {
            break;
        }
        let (random, major) = (&mut Rng::with_seed(seed), MAJORS[seed as usize % MAJORS.len()]);
        let filesystem =
            *random.choice(&[Filesystem::Ext4, Filesystem::Xfs, Filesystem::Btrfs]).unwrap();
        eprintln!("seed {seed}: PostgreSQL {major} on {filesystem:?}");
        let (source, mut disk) = (source_cluster(major), Disk::new(filesystem, 1024));
        let mapping =
            tablespace_mapping(&add_tablespace(&source, "space"), &disk.path().join("space"));
        let (repo, mut acknowledged) = (Repo::of(&source), Vec::new());
        let filling =
            repo.filling(&disk.path().join("data"), &["-T", &mapping, "--max-rate", "1MB"]);
        let mut server = filling.start();
        server.wait_for_promotion();
        for round in 1..=left.min(FAULTS_PER_FILL) {
            let (load, committers) = (server.load(), Committers::start(&server, round));
            for _ in 0..random.u8(1..6) {
                let statement = statement(random, major);
                [&source, &server].iter().for_each(|it| drop(it.sql(&statement)));
            }
            committers.wait_for(random.usize(1..30));
            if random.bool() {
                disk.commit_journal();
            }
            let last = last_statement(random);
            [&source, &server].iter().for_each(|it| drop(it.sql(&last)));
            let all = [
                Fault::KilledFiller,
                Fault::KilledServerAndFiller,
                Fault::PowerCut,
                Fault::PowerCut,
            ];
            let fault = *random.choice(&all).unwrap();
            *counts.entry(fault).or_default() +=
                u64::from(inflict(fault, &filling, &mut server, &mut disk));
            drop(load);
            acknowledged.extend(committers.stop());
            await_recovery(&mut server);
            assert_has_commits(&server, &acknowledged);
        }
        filling.finish();
        server.restart();
        assert_eq!(modelled(&server), modelled(&source));
        server.assert_balances_agree();
        assert_has_commits(&server, &acknowledged);
        assert_no_corruption(server);
    }
    eprintln!("faults during a fill: {counts:?}");
}
