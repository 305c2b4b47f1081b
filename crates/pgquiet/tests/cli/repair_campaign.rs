//! Seeded damages of every kind, each followed by a repair. A twin table that gets the same changes and no damage is
//! the model.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use fastrand::Rng;
use serde_json::Value;
use testkit::{Cluster, MAJORS, wait_until};

use crate::harness::{Damage, PAGE_BYTES, Repo, archive_all, assert_equals_twin, outcomes};

const DAMAGES_PER_CLUSTER: u64 = 20;
const DAMAGES: [Damage; 7] = [
    Damage::FlippedBit,
    Damage::BadHeader,
    Damage::Zeroed,
    Damage::Shortened,
    Damage::CutWithinPage,
    Damage::Emptied,
    Damage::Removed,
];
const TOAST: &str = "(SELECT reltoastrelid FROM pg_class WHERE relname = 'items')";
const INDEXES: [&str; 6] =
    ["items_pkey", "items_hash", "items_gin", "items_gist", "items_spgist", "items_brin"];
/// A server takes connections with these catalogs damaged.
const MINOR_CATALOGS: [&str; 3] = ["pg_depend", "pg_depend_reference_index", "pg_ts_config_map"];
const VITAL_CATALOGS: [&str; 6] =
    ["pg_class", "pg_attribute", "pg_class_oid_index", "pg_database", "pg_authid", "pg_index"];
/// The refusals for a lost page that the server has acted on.
const AFTER_USE: [&str; 3] = ["reused", "cut_off", "vacuumed_past"];
const LOAD: &str = "SET application_name = load; DO $$ BEGIN LOOP
        BEGIN
            CALL change((ARRAY['insert', 'update', 'update in place', 'delete'])[1 + floor(4 * random())],
                (random() * (SELECT max(id) FROM twin))::bigint, 2);
        EXCEPTION WHEN OTHERS THEN NULL; END;
        COMMIT; PERFORM pg_sleep(0.005); COMMIT;
    END LOOP; END $$";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    UnderLoad,
    Idle,
    Stopped,
    Crashed,
}

struct Testbed {
    repo: Repo,
    primary: Cluster,
    standby: Cluster,
    random: Rng,
    counts: BTreeMap<String, u64>,
}

impl Testbed {
    fn new(seed: u64) -> Self {
        let (mut random, major) = (Rng::with_seed(seed), MAJORS[seed as usize % MAJORS.len()]);
        let compression = *random.choice(&["off", "on"]).unwrap();
        eprintln!("seed {seed}: PostgreSQL {major}, wal_compression {compression}");
        let repo = Repo::new();
        let primary = repo.primary_with_twins(|it| {
            it.major(major)
                .setting("wal_compression", compression)
                .setting("shared_buffers", "2MB")
                .setting("min_wal_size", "2MB")
        });
        let standby = primary.standby();
        Testbed { repo, primary, standby, random, counts: BTreeMap::new() }
    }

    fn count(&mut self, what: String) {
        eprintln!("  {what}");
        *self.counts.entry(what).or_default() += 1;
    }

    fn change(&mut self) -> String {
        let (first, rows) = (
            format!("(SELECT max(id) * {} / 100 FROM twin)", self.random.u8(..100)),
            self.random.u32(1..400),
        );
        let call = |kind: &str| {
            format!(
                "SELECT coalesce({first}, 0) AS first \\gset\nCALL change('{kind}', :first, {rows});"
            )
        };
        match self.random.u8(..24) {
            0..6 => call("insert"),
            6..9 => call("update"),
            9..12 => call("update in place"),
            12..14 => call("delete"),
            14 => format!("BEGIN; {} {} ROLLBACK", call("insert"), call("update")),
            15 => format!("BEGIN; SELECT count(*) FROM (SELECT FROM items FOR KEY SHARE) AS it; SAVEPOINT it; {} COMMIT", call("update in place")),
            16 | 17 => "VACUUM items".into(),
            18 => "VACUUM FREEZE".into(),
            19 => "SELECT max(id) - 400 AS first FROM twin \\gset\nCALL change('delete', :first, 400); VACUUM items; CALL change('insert', 0, 300)".into(),
            20 => "VACUUM FULL items".into(),
            21 => "BEGIN; TRUNCATE items; INSERT INTO items SELECT * FROM twin; COMMIT".into(),
            22 => "BEGIN; DROP TABLE IF EXISTS other; CREATE TABLE other (id bigint PRIMARY KEY); INSERT INTO other SELECT id FROM twin;
                   TRUNCATE other; INSERT INTO other VALUES (1); COMMIT".into(),
            _ => "CHECKPOINT".into(),
        }
    }

    /// Changes the rows, and now and then takes a backup or fails over.
    fn live(&mut self) {
        match self.random.u8(..12) {
            0 | 1 => drop(self.repo.backup(&self.primary).succeeds()),
            2 => {
                archive_all(&self.primary);
                self.standby.catch_up_with(&self.primary);
                self.primary.kill();
                self.standby.promote();
                let new_standby = self.standby.standby();
                self.primary = std::mem::replace(&mut self.standby, new_standby);
                self.count("failover".into());
            }
            _ => {}
        }
        let script = Vec::from_iter((0..self.random.u8(2..7)).map(|_| self.change())).join(";\n");
        self.primary.sql(&format!("{script}; CHECKPOINT"));
        self.standby.catch_up_with(&self.primary);
        self.standby.sql("CHECKPOINT");
    }

    /// Returns the kind of relation, an SQL expression for it, and the suffix of the fork.
    fn choose_fork(&mut self, state: State) -> (&'static str, String, &'static str) {
        let catalogs = if matches!(state, State::Stopped | State::Crashed) {
            &VITAL_CATALOGS[..]
        } else {
            &MINOR_CATALOGS
        };
        let quoted = |name: &str| format!("'{name}'");
        match self.random.u8(..16) {
            0..4 => ("table", quoted("items"), ""),
            4 | 5 => ("TOAST", TOAST.into(), ""),
            6..12 => ("index", quoted(self.random.choice(INDEXES).unwrap()), ""),
            12 => ("sequence", quoted("ids"), ""),
            13 => ("map", quoted("items"), self.random.choice(["_fsm", "_vm"]).unwrap()),
            _ => ("catalog", quoted(self.random.choice(catalogs).unwrap()), ""),
        }
    }

    fn victim(&mut self, is_standby: bool) -> &mut Cluster {
        if is_standby { &mut self.standby } else { &mut self.primary }
    }

    /// Returns a file of the victim, and one of its pages that is not zeros.
    fn choose_page(&mut self, is_standby: bool, state: State) -> (&'static str, PathBuf, u64) {
        loop {
            let (kind, relation, suffix) = self.choose_fork(state);
            let victim = self.victim(is_standby);
            let path = victim.data_dir().join(
                victim.sql(&format!("SELECT pg_relation_filepath({relation}) || '{suffix}'")),
            );
            let bytes = fs::read(&path).unwrap_or_default();
            let used = bytes
                .chunks(PAGE_BYTES as usize)
                .zip(0..)
                .filter(|(page, _)| page.iter().any(|&it| it != 0));
            if let Some(block) = self.random.choice(Vec::from_iter(used.map(|(_, block)| block))) {
                eprintln!("  block {block} of {relation}{suffix}");
                return (kind, path, block);
            }
        }
    }

    fn damage_and_repair(&mut self, is_under_load: bool) {
        self.live();
        let state = if is_under_load {
            State::UnderLoad
        } else {
            self.random.choice([State::Idle, State::Stopped, State::Crashed]).unwrap()
        };
        let (is_standby, is_evicted) = (self.random.u8(..3) == 0, self.random.u8(..3) > 0);
        let (kind, path, block) = self.choose_page(is_standby, state);
        let damage =
            *self.random.choice(if kind == "map" { &DAMAGES[..2] } else { &DAMAGES }).unwrap();
        if state == State::Crashed {
            self.primary.sql("CALL change('insert', 0, 100); CALL change('update', 1000, 100)");
            self.standby.catch_up_with(&self.primary);
        }
        let victim = self.victim(is_standby);
        match state {
            State::Stopped => victim.stop(),
            State::Crashed => victim.kill(),
            _ if is_evicted => victim.restart(),
            _ => {}
        }
        damage.inflict(&path, block);
        let server = if is_standby { "standby" } else { "primary" };
        [format!("damage: {damage:?}"), format!("in: {kind}"), format!("of: {state:?} {server}")]
            .into_iter()
            .for_each(|it| self.count(it));
        // A VACUUM between the damage and the repair makes the server act on the loss.
        if state == State::Idle && !is_standby && kind == "table" {
            let _ = self.primary.try_sql("VACUUM (FREEZE, DISABLE_PAGE_SKIPPING) items");
        }

        let mut report = self.repair(is_standby, is_under_load);
        if outcomes(&report).iter().any(|it| it.starts_with("must_stop")) {
            self.count("refused until stopped".into());
            self.victim(is_standby).stop();
            report = self.repair(is_standby, false);
        }
        let victim = self.victim(is_standby);
        if victim.postmaster_pid().is_none() {
            victim.start();
        }
        let refusals = Vec::from_iter(
            outcomes(&report)
                .iter()
                .filter_map(|it| AFTER_USE.into_iter().find(|name| it.starts_with(name))),
        );
        assert_eq!(report["refused_pages"] != 0, !refusals.is_empty(), "{report:#}");
        if let Some(refusal) = refusals.first() {
            assert!(!is_standby && matches!(state, State::UnderLoad | State::Idle), "{report:#}");
            assert!(!matches!(damage, Damage::FlippedBit | Damage::BadHeader), "{report:#}");
            self.count(format!("refused: {refusal}"));
            self.primary.sql("TRUNCATE items; INSERT INTO items SELECT * FROM twin");
        } else if report["damage_left"] == true {
            self.count("repaired, with indexes left to a second step".into());
            for index in report["indexes"].as_array().unwrap().iter().filter(|_| is_standby) {
                self.primary.sql(index["sql"].as_str().unwrap());
                self.standby.catch_up_with(&self.primary);
            }
            let second = self.repair(is_standby, false);
            assert!(
                second["damage_left"] == false
                    && outcomes(&second).iter().all(|it| it.starts_with("left_to_reindex")),
                "{second:#}"
            );
        } else {
            let has_reindexed = report["indexes"] != Value::Array(Vec::new());
            self.count(format!("repaired{}", if has_reindexed { ", with REINDEX" } else { "" }));
        }
        self.verify(is_standby);
    }

    /// Repairs the victim, while the primary is written to if `is_under_load`. Returns the report.
    fn repair(&mut self, is_standby: bool, is_under_load: bool) -> Value {
        let (primary, victim) =
            (&self.primary, if is_standby { &self.standby } else { &self.primary });
        let in_load = "FROM pg_stat_activity WHERE application_name = 'load'";
        let (status, outcome) = std::thread::scope(|scope| {
            let load = is_under_load.then(|| scope.spawn(|| primary.try_sql(LOAD)));
            let has_begun = |load: &std::thread::ScopedJoinHandle<'_, _>| {
                load.is_finished()
                    || primary
                        .try_sql(&format!("SELECT count(*) {in_load}"))
                        .is_ok_and(|it| it == "1")
            };
            wait_until("the load runs", || load.iter().all(has_begun));
            let mut ended = self.repo.repair(victim).arg("--json").spawn().ends();
            // Some kinds of index crash a backend that meets a page of zeros.
            if load.as_ref().is_some_and(|it| it.is_finished()) {
                primary.wait_for("SELECT true");
                ended = self.repo.repair(victim).arg("--json").spawn().ends();
            }
            wait_until("the load has ended", || {
                load.iter().all(|it| {
                    it.is_finished()
                        || primary
                            .try_sql(&format!("SELECT pg_terminate_backend(pid) {in_load}"))
                            .is_ok_and(|_| false)
                })
            });
            ended
        });
        assert!(matches!(status.code(), Some(0 | 3)), "{outcome}");
        let report = outcome.json();
        eprintln!("  {:?}", outcomes(&report));
        assert_eq!(report["damage_left"], status.code() == Some(3));
        assert_eq!(report["wal_not_searched"], Value::Null);
        report
    }

    fn verify(&mut self, is_standby: bool) {
        let catalogs = MINOR_CATALOGS
            .iter()
            .chain(&VITAL_CATALOGS)
            .filter(|it| !it.ends_with("_index") || **it == "pg_index");
        let digests = String::from_iter(catalogs.chain(&["items"]).map(|it| {
            format!("SELECT md5(string_agg(it::text, '' ORDER BY it::text)) FROM {it} AS it;")
        }));
        assert_eq!(self.primary.sql("SELECT nextval('ids') > max(id) FROM twin"), "t");
        self.victim(is_standby).restart();
        self.primary.sql("SELECT pg_current_xact_id(); CHECKPOINT");
        self.standby.catch_up_with(&self.primary);
        assert_eq!(self.standby.sql(&digests), self.primary.sql(&digests));
        [&self.primary, &self.standby].into_iter().for_each(assert_equals_twin);
        self.primary.assert_amcheck_passes();
        let victim = self.victim(is_standby);
        victim.stop();
        victim.assert_checksums_pass();
        victim.start();
    }
}

fn run(seeds: impl Iterator<Item = u64>, damages: u64) {
    let (mut counts, mut done) = (BTreeMap::new(), 0);
    for seed in seeds {
        let mut testbed = Testbed { counts, ..Testbed::new(seed) };
        for _ in 0..DAMAGES_PER_CLUSTER.min(damages - done) {
            eprintln!("seed {seed}, damage {done}");
            testbed.damage_and_repair(done % 2 == 0);
            done += 1;
        }
        counts = testbed.counts;
        if done == damages {
            break;
        }
    }
    eprintln!("{counts:#?}");
    assert!(counts.keys().any(|it| it.starts_with("repaired")));
}

#[test]
fn every_damage_is_repaired_or_refused_for_a_named_reason() {
    let variable = |name| std::env::var(name).ok().map(|it| it.parse::<u64>().unwrap());
    match variable("PGQUIET_TEST_FAULTS") {
        Some(damages) => run(variable("PGQUIET_TEST_SEED").unwrap_or(1).., damages),
        // These seeds choose the oldest and the newest PostgreSQL.
        None => [0, MAJORS.len() as u64 - 1].into_iter().for_each(|seed| run(seed.., 4)),
    }
}
