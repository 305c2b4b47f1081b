//! Where settings and connection parameters come from.

use std::fs;

use testkit::{Cluster, Scratch};

use crate::harness::{Repo, pgquiet};

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let (source, repo, folder) = (Cluster::builder().start(), Repo::new(), Scratch::new());
    let settings = format!("repo = {:?}\nlabel = 'file'\nfull = true\njobs = 2", repo.path());
    fs::write(folder.join("pgquiet.toml"), settings).unwrap();
    let backup = || {
        pgquiet("backup").connected_to(&source).without_env("PGQUIET_CONFIG").current_dir(&folder)
    };

    assert_eq!(backup().json()["label"], "file");
    let with_variable = || backup().env("PGQUIET_LABEL", "variable");
    assert_eq!(with_variable().json()["label"], "variable");
    assert_eq!(with_variable().option("--label", "flag").json()["label"], "flag");
    assert_eq!(repo.backup_ids().len(), 3);
}

#[test]
fn a_bad_settings_file_is_wrong_usage_and_names_the_key() {
    let (repo, folder) = (Repo::new(), Scratch::new());
    let file = folder.join("other.toml");
    let list = || repo.command("list").option("--config", &file);
    list().exits(2).assert_tells(&["other.toml"]);
    for (text, words) in [
        ("compres = 'lz4'", ["\"compres\"", "\"compress\""]),
        ("max_rate = 'fast'", ["max_rate", "\"fast\""]),
        ("\nlabel = ", ["other.toml", "line 2"]),
    ] {
        fs::write(&file, text).unwrap();
        list().exits(2).assert_tells(&words);
    }
}

#[test]
fn connections_follow_libpq() {
    let mut source = Cluster::builder().tcp().start();
    source.sql("ALTER ROLE postgres PASSWORD 'open sesame'");
    let rules = "host all,replication all 127.0.0.1/32 scram-sha-256\n";
    fs::write(source.data_dir().join("pg_hba.conf"), rules).unwrap();
    source.restart();
    let (repo, port) = (Repo::new(), source.port().to_string());
    let backup = || repo.command("backup");

    let by_flags =
        || backup().option("-h", "127.0.0.1").option("-p", &port).option("-U", "postgres");
    by_flags().env("PGPASSWORD", "open sesame").succeeds();
    let refusal = by_flags().env("PGPASSWORD", "open barley").fails_with(&["password"]);
    assert!(!refusal.stderr.contains("barley"), "{refusal}");

    backup()
        .option("-d", format!("postgresql://postgres:open%20sesame@127.0.0.1:{port}"))
        .succeeds();

    let services = source.scratch().join("services");
    let service =
        format!("[main]\nhost=127.0.0.1\nport={port}\nuser=postgres\npassword=open sesame\n");
    fs::write(&services, service).unwrap();
    backup().env("PGSERVICEFILE", services).option("-d", "service=main").succeeds();
}
