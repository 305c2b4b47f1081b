//! A hostile writer, who has the host key and may add any object, but can neither change one nor choose when the store
//! says that it was stored. docs/takeover.md has the threat model.

use std::fs::{self, File};
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use testkit::{Cluster, files_under, give_to_server_user};

use crate::harness::{
    Repo, archive_segment, assert_matches, change_items, copy_tree, id_of, mark, marks, pgquiet,
    small_cluster, start_with_marks,
};

const DAY: Duration = Duration::from_secs(24 * 3600);

fn add(repo: &Repo, name: &str, bytes: &[u8]) {
    let path = repo.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::io::Write::write_all(&mut File::create_new(&path).unwrap(), bytes).unwrap();
    path.ancestors().take_while(|it| *it != repo.path()).for_each(give_to_server_user);
}

fn record(mut fields: Value) -> Vec<u8> {
    fields["format"] = fields.get("format").cloned().unwrap_or(json!(1));
    let text = format!("{fields}\n");
    let digest = quietio::Digest::of(text.as_bytes()).0.map(|it| format!("{it:02x}")).concat();
    format!("{text}{digest}\n").into()
}

fn fields_of(repo: &Repo, name: &str) -> Value {
    let bytes = fs::read(repo.path().join(name)).unwrap();
    serde_json::from_slice(&bytes[..bytes.len() - 33]).unwrap()
}

/// Adds a backup that claims to have been taken at `date`, with the contents and the WAL position of `model`.
fn add_backup(repo: &Repo, model: &str, date: Timestamp, number: u32) {
    let (mut fields, id) = (
        fields_of(repo, &format!("backups/{model}")),
        format!("{}-{number:08x}", date.strftime("%Y%m%d-%H%M%S")),
    );
    for (name, value) in [
        ("id", json!(id)),
        ("sequence", json!(1000 + number)),
        ("started_at", json!(date)),
        ("stopped_at", json!(date)),
    ] {
        fields[name] = value;
    }
    ["backups", "spares"]
        .iter()
        .for_each(|folder| add(repo, &format!("{folder}/{id}"), &record(fields.clone())));
}

fn copy_of(repo: &Repo) -> Repo {
    let copy = Repo::new();
    copy_tree(repo.path(), copy.path());
    repo.seen_from(copy)
}

/// Makes all that the repository holds a day older, by the backups' dates and by the store's times.
fn let_a_day_pass(repo: &Repo) {
    for path in files_under(repo.path()) {
        let (name, stored_at) = (
            path.strip_prefix(repo.path()).unwrap().to_str().unwrap(),
            fs::metadata(&path).unwrap().modified().unwrap(),
        );
        if name.starts_with("backups/") || name.starts_with("spares/") {
            let mut fields = fields_of(repo, name);
            for date in ["started_at", "stopped_at"] {
                fields[date] =
                    json!(fields[date].as_str().unwrap().parse::<Timestamp>().unwrap() - DAY);
            }
            fs::write(&path, record(fields)).unwrap();
        }
        File::open(&path).unwrap().set_modified(stored_at - DAY).unwrap();
    }
}

/// A time after all that is stored so far, and before all that will be.
fn this_moment() -> String {
    let now = Timestamp::now();
    // Files get their times from a clock that ticks more coarsely.
    std::thread::sleep(Duration::from_millis(50));
    now.to_string()
}

fn next_segment(source: &Cluster) -> String {
    source.sql("SELECT pg_walfile_name(pg_current_wal_lsn() + 1)")
}

#[test]
fn no_added_record_keeps_a_sound_backup_and_its_wal_from_being_restored() {
    let sound = Repo::new();
    let mut source = sound.archived_cluster();
    let id = sound.backup_ids().remove(0);
    mark(&source, 1);
    let (last, next) = (archive_segment(&source), next_segment(&source));
    source.kill();
    let before = this_moment();
    let empty = || record(json!({}));
    let lease =
        json!({ "at": Timestamp::now(), "purpose": "expire", "backups": [], "process": null });
    let adoption = json!({ "at": Timestamp::now(), "timeline": 7, "history_digest": null, "copied_at": null, "backup": null });
    let everything_expired = "expired/0001/FFFFFFFFFFFFFFFF-FFFFFFFF";
    let harmless = [
        (everything_expired.to_owned(), empty()),
        ("backups/20990101-000000-00000001".into(), record(json!({ "revoked": true }))),
        (format!("parity/backups/{id}"), record(json!({ "revoked": true }))),
        (format!("condemned/{id}"), empty()),
        (format!("unfinished/{id}"), empty()),
        (format!("unrestorable/{id}"), empty()),
        (format!("damage/{id}.000000"), empty()),
        (format!("damage/{id}.000001"), empty()),
        (format!("unmended/packs/{id}/000000"), empty()),
        (format!("packs/{id}/000000.1"), b"junk".into()),
        (format!("gaps/0001/damaged.{last}"), empty()),
        (format!("gaps/0001/conflict.{last}"), empty()),
        (format!("gaps/0001/minimal-0000000000000001.{last}"), empty()),
        ("keys/0001".into(), b"junk".into()),
        ("pins".into(), b"a file in place of a folder".into()),
        ("production/0001/000001".into(), record(adoption)),
        ("cache/999999".into(), b"junk".into()),
    ];
    let repo = copy_of(&sound);
    harmless.iter().for_each(|(name, bytes)| add(&repo, name, bytes));
    assert_eq!(marks(&repo.recovered(&[])), "1");

    // Nor does a mark keep the WAL from a second repository, even beside a file that seems to begin the archive.
    let (marked, second) = (copy_of(&sound), Repo::new());
    for name in
        ["append-only", everything_expired, "wal/0001/000000010000000F/000000010000000F00000000"]
    {
        add(&marked, name, &empty());
    }
    marked.command("copy").option("--to", second.path()).exits(3);
    assert_eq!(marks(&second.recovered(&[])), "1");
    assert!(second.path().join("append-only").exists());

    // These cannot be told from damage or from a real failover, so a default restore must refuse and not stop short.
    let wal = |name: &str| {
        sound.archived(name).strip_prefix(sound.path()).unwrap().to_str().unwrap().to_owned()
    };
    let overstated = copy_of(&sound);
    let frames = repo::Encoder::new(repo::Compression::None).encode_wal_file(b"short");
    repo::Repository::in_folder(overstated.path().into(), Default::default(), Default::default())
        .archive(1)
        .put(
            &format!("{next}.part-000FFFFF"),
            &frames,
            None,
            &quietio::WriteWindow::new(1 << 20).into(),
        )
        .unwrap();
    files_under(overstated.path()).iter().for_each(|it| give_to_server_user(it));
    overstated
        .restore(&overstated.unused_path())
        .exits(3)
        .assert_stderr_has(&["not what its name says"]);
    let doubtful = [
        vec![(wal(&next), b"junk".into())],
        vec![
            (everything_expired.into(), empty()),
            ("leases/20990101-000000-00000002.0000".into(), record(lease)),
        ],
        vec![("backups/20990101-000000-00000003".into(), record(json!({ "format": 99 })))],
        vec![
            (everything_expired.into(), empty()),
            (wal("000000010000000F00000000"), b"junk".into()),
        ],
        vec![("generations/0002".into(), b"junk".into())],
        vec![("receivers/0001/00".into(), b"junk".into())],
        vec![("reused/0001/0001".into(), b"junk".into())],
        vec![(wal("00000002.history"), b"junk".into())],
    ];
    for objects in &doubtful {
        let forged = copy_of(&sound);
        objects.iter().for_each(|(name, bytes)| add(&forged, name, bytes));
        let (status, outcome) =
            forged.restore(&forged.unused_path()).arg("--dry-run").spawn().ends();
        assert!(!status.success(), "{}: {outcome}", objects[0].0);
    }
    doubtful
        .iter()
        .flatten()
        .filter(|it| it.0 != everything_expired)
        .for_each(|(name, bytes)| add(&repo, name, bytes));
    assert_eq!(marks(&repo.recovered(&["--as-of", &before])), "1");
    let clean = Repo::new();
    repo.command("copy").option("--as-of", &before).option("--to", clean.path()).succeeds();
    clean.command("verify").succeeds();
    repo.command("list")
        .option("--as-of", "2020-01-01 00:00 UTC")
        .fails_with(&["no repository from before"]);
}

#[test]
fn forged_backups_timelines_and_dates_make_no_time_rule_drop_a_sound_backup() {
    let sound = Repo::new();
    let source = start_with_marks(sound.archiving());
    let mut ids = Vec::new();
    for day in 1..=3 {
        ids.push(id_of(&sound.backup(&source).json()));
        mark(&source, day);
        archive_segment(&source);
        if day < 3 {
            let_a_day_pass(&sound);
        }
    }
    let end = source.sql("SELECT pg_current_wal_lsn()");
    // The takeover. The forger's backups are real ones of the emptied database, under any date.
    source.sql("TRUNCATE marks");
    archive_segment(&source);
    let flooded = copy_of(&sound);
    let emptied = id_of(&flooded.backup(&source).json());
    for number in 0..40 {
        add_backup(&flooded, &emptied, Timestamp::now() + DAY * 10 - DAY * number / 2, number);
    }
    let expire = |rules: &[&str], is_append_only: bool| {
        let repo = copy_of(&flooded);
        if is_append_only {
            add(&repo, "append-only", &record(json!({})));
        }
        let mut generation = fields_of(&repo, "generations/0001");
        generation["major"] = json!(19);
        add(&repo, "generations/0002", &record(generation));
        repo.command("expire").args(rules).succeeds();
        let left = repo.backup_ids();
        (Vec::from_iter(ids.iter().map(|id| left.contains(id))), repo)
    };
    // Any later backup of the same day displaces a backup, unless a writer is known to be distrusted.
    assert_eq!(expire(&["--keep-daily=3"], false).0, [true, true, false]);
    assert_eq!(expire(&["--keep-daily=3"], true).0, [true, true, true]);
    let (left, repo) = expire(&["--keep-last=1", "--keep-wal=12h"], false);
    assert_eq!(left, [false, true, false]);
    // A generation that began within the window has no backup from before it, so its first one must stay.
    let upgraded = copy_of(&flooded);
    let mut generation = fields_of(&upgraded, "generations/0001");
    generation["major"] = json!(19);
    add(&upgraded, "generations/0002", &record(generation));
    let of_new_generation = |number: u32, date: Timestamp| {
        let mut fields = fields_of(&upgraded, &format!("backups/{emptied}"));
        let id = format!("{}-{number:08x}", date.strftime("%Y%m%d-%H%M%S"));
        for (name, value) in [
            ("id", json!(id)),
            ("generation", json!(2)),
            ("sequence", json!(number)),
            ("started_at", json!(date)),
            ("stopped_at", json!(date)),
        ] {
            fields[name] = value;
        }
        ["backups", "spares"]
            .iter()
            .for_each(|it| add(&upgraded, &format!("{it}/{id}"), &record(fields.clone())));
        this_moment();
        id
    };
    let first = of_new_generation(2000, Timestamp::now());
    of_new_generation(2001, Timestamp::now() - DAY * 9);
    upgraded.command("expire").args(&["--keep-last=1", "--keep-wal=12h"]).succeeds();
    assert!(upgraded.backup_ids().contains(&first));
    assert_eq!(marks(&repo.recovered(&["--backup", &ids[1], "--target-lsn", &end])), "1 2 3");
}

#[test]
fn neither_forged_keys_nor_a_forged_pack_take_the_place_of_the_real_ones() {
    let (repo, source) = (Repo::new().encrypted(), small_cluster());
    source.sql("CREATE TABLE gone AS SELECT md5(id::text) FROM generate_series(1, 200000) id");
    let first = id_of(&repo.backup(&source).json());
    source.sql("DROP TABLE gone");
    change_items(&source, 1);
    repo.backup(&source).succeeds();
    // The forger adds a revision of each pack after the expiry has listed them, and before it has stored its own.
    let mut expiry = repo.command("expire").args(&["--keep-last=1", "--max-rate=200kB"]).spawn();
    expiry.wait_for_message("rewriting");
    let old = repo.packs().into_iter().filter(|it| it.to_str().unwrap().contains(&first));
    old.for_each(|it| {
        add(&repo, &format!("packs/{first}/{}.5", it.file_name().unwrap().display()), b"junk")
    });
    expiry.unthrottled().exits(0);
    let rewritten =
        repo.packs().into_iter().find(|it| it.extension() == Some("1".as_ref())).unwrap();
    assert!(!rewritten.with_extension("5").exists());
    let freed = format!("packs/{first}/{}", rewritten.file_stem().unwrap().display());
    this_moment();
    add(&repo, &freed, b"junk");

    // The forger changes the recipients of a copy. A real forger could seal the same record with the host key alone.
    let (forger, forgers_identity) = (copy_of(&repo), repo.unused_path());
    let recipient = pgquiet("keys").arg("generate").arg(&forgers_identity).succeeds().stdout;
    let keys = |repo: &Repo, action| repo.with_repo(pgquiet("keys").arg(action));
    forger.with_identity(keys(&forger, "set")).option("--recipient", &recipient).succeeds();
    for name in ["keys/0002", "keys/0002.spare"] {
        add(&repo, name, &fs::read(forger.path().join(name)).unwrap());
    }
    add(&repo, "keys/0000", b"junk");
    assert_ne!(keys(&repo, "list").succeeds().stdout, recipient);
    repo.status_without_server().exits(1).assert_stdout_has(&["keys/0002 was added"]);
    repo.assert_restores(&source);
    // The record was in fact made with a private key, as an interrupted `keys set` leaves it, so its recipient can read.
    repo.command("verify")
        .option("--identity", &forgers_identity)
        .arg("--backup")
        .arg(&repo.backup_ids()[0])
        .succeeds();

    change_items(&source, 2);
    repo.backup(&source).succeeds();
    repo.command("expire").option("--keep-last", "2").succeeds();
    assert!(!repo.path().join(freed).exists());
    assert_matches(&repo.restored(), &source);
}
