//! Sample data, and damage to it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use testkit::Cluster;

/// A running server with the default configuration and a 1 MB table named `items`.
pub fn small_cluster() -> Cluster {
    let cluster = Cluster::builder().start();
    add_table(&cluster, "items", 1);
    cluster
}

/// A table `(id, body)` of about this size, with 8,000 rows to the megabyte and a primary key.
/// It is frozen, so reading it changes no page.
pub fn add_table(cluster: &Cluster, name: &str, megabytes: u32) {
    cluster.sql(&format!(
        "CREATE TABLE {name} AS
             SELECT id, repeat(md5(id::text), 3) AS body FROM generate_series(1, {megabytes} * 8000) id;
         ALTER TABLE {name} ADD PRIMARY KEY (id);
         VACUUM (FREEZE, ANALYZE) {name}"
    ));
}

/// A tablespace with a table named `in_<name>`. Returns its location.
pub fn add_tablespace(cluster: &Cluster, name: &str) -> PathBuf {
    let location = cluster.scratch().create_dir(name);
    cluster.sql(&format!(
        "CREATE TABLESPACE {name} LOCATION '{}';
         CREATE TABLE in_{name} TABLESPACE {name} AS SELECT generate_series(1, 5000) AS id",
        location.display()
    ));
    location
}

/// The value of a `-T`.
pub fn tablespace_mapping(old: &Path, new: &Path) -> String {
    format!("{}={}", old.display(), new.display())
}

pub fn overwrite(path: &Path, offset: u64, bytes: &[u8]) {
    File::options().write(true).open(path).unwrap().write_all_at(bytes, offset).unwrap();
}

pub fn flip_bit(path: &Path, offset: u64) {
    let mut byte = [0];
    File::open(path).unwrap().read_exact_at(&mut byte, offset).unwrap();
    overwrite(path, offset, &[byte[0] ^ 1]);
}
