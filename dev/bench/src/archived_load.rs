//! Puts 1 GiB of pgbench's WAL into a repository, after a backup.

use std::process::Command;

use testkit::{Cluster, Run};

/// Has the server keep its WAL until [`archive_load`], and returns the name of the first segment that it keeps.
pub fn keep_wal(server: &Cluster) -> String {
    server.sql("SELECT pg_create_physical_replication_slot('bench', true)");
    server.sql("SELECT pg_walfile_name(pg_current_wal_lsn())")
}

/// Runs pgbench in `database`, and gives each segment from `first_segment` on to a `push` command.
pub fn archive_load(
    server: &Cluster,
    database: &str,
    first_segment: &str,
    push: impl Fn() -> Command,
) {
    let start = server.sql("SELECT pg_current_wal_lsn()");
    while server.sql(&format!("SELECT pg_current_wal_lsn() - '{start}' >= 2 ^ 30")) == "f" {
        let mut pgbench = server.tool("pgbench");
        pgbench.args(["-n", "-N", "--protocol=prepared", "--client=4", "--time=1", database]);
        pgbench.env("PGOPTIONS", "-c synchronous_commit=off").run();
    }
    let last = server.sql("SELECT pg_walfile_name(pg_switch_wal())");
    let list = format!(
        "SELECT name FROM pg_ls_waldir() WHERE name ~ '^.{{24}}$' AND name BETWEEN '{first_segment}' AND '{last}' ORDER BY 1"
    );
    for name in server.sql(&list).lines() {
        push().arg(server.data_dir().join("pg_wal").join(name)).run();
    }
    server.sql("SELECT pg_drop_replication_slot('bench')");
}
