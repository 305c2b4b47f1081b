//! Measures time and memory as a cluster grows tenfold, in bytes or in files, by copying one of its
//! databases.

use anyhow::{Error, Result};
use testkit::{Cluster, Run, privileged};

use crate::harness::{Harness, remove_tree};
use crate::measure::run_and_sync;
use crate::rows::{UNPACED, pgquiet};
use crate::samples::Samples;
use crate::table;

const STEPS: [&str; 8] = [
    "Full backup",
    "Incremental backup",
    "check",
    "verify",
    "extract",
    "copy",
    "expire",
    "restore",
];
const SIZES: [&str; 2] = ["small", "large"];
const TABLES_IN_A_DATABASE: u32 = 10_000;

pub fn in_bytes(harness: &Harness) -> Result<()> {
    let mut samples = Samples::new(harness, "scale-bytes");
    let small = measure(harness, &harness.server, SIZES[0], &mut samples)?;
    harness.invalidate_dataset()?;
    copy_database(&harness.server, 1..10);
    let large = measure(harness, &harness.server, SIZES[1], &mut samples)?;
    (1..10).for_each(|number| drop(harness.server.sql(&format!("DROP DATABASE copy_{number}"))));
    harness.revalidate_dataset()?;
    print("Ten times the dataset", &samples, [small, large]);
    Ok(())
}

pub fn in_files(harness: &Harness) -> Result<()> {
    let folder = harness.output("").with_file_name("many-files");
    remove_tree(&folder)?;
    let mut server = Cluster::builder()
        .data_dir(&folder)
        .setting("fsync", "off")
        .setting("autovacuum", "off")
        .start();
    server.sql(&format!(
        r"SELECT format('CREATE TABLE tenant_%s AS SELECT %1$s AS id', n) FROM generate_series(1, {TABLES_IN_A_DATABASE}) AS n \gexec"
    ));
    let mut samples = Samples::new(harness, "scale-files");
    copy_database(&server, 1..10);
    let small = measure(harness, &server, SIZES[0], &mut samples)?;
    copy_database(&server, 10..100);
    let large = measure(harness, &server, SIZES[1], &mut samples)?;
    print("A million files", &samples, [small, large]);
    server.stop();
    remove_tree(&folder)
}

pub fn copy_database(server: &Cluster, numbers: std::ops::Range<u32>) {
    for number in numbers {
        server.sql_in(
            "template1",
            &format!("CREATE DATABASE copy_{number} TEMPLATE postgres STRATEGY file_copy"),
        );
    }
}

/// Measures each of `STEPS` on the server, and returns a description of the cluster's size for the caption.
fn measure(
    harness: &Harness,
    server: &Cluster,
    size: &str,
    samples: &mut Samples,
) -> Result<String> {
    harness.reset()?;
    server.sql("CHECKPOINT");
    let mut described = String::new();
    for step in STEPS {
        let mut command = pgquiet(harness, step.rsplit(' ').next().unwrap_or(step));
        command
            .args(UNPACED)
            .env("PGHOST", server.socket_dir())
            .env("XDG_STATE_HOME", harness.output("state"));
        match step {
            "Full backup" | "Incremental backup" => command.arg("--checkpoint=fast"),
            "extract" => (command
                .args(["--database=postgres", "--table=tenant_7", "-o"])
                .arg(harness.output("dump")))
            .arg("--scratch")
            .arg(harness.output("")),
            "copy" => command.arg("--to").arg(harness.output("copy")),
            "expire" => command.arg("--keep-last=1"),
            "restore" => command.arg("-D").arg(harness.restored()),
            _ => &mut command,
        };
        // Drop all caches instead of evicting file by file. Listing the files would enlarge this process, and
        // a child's peak memory starts at its parent's size.
        privileged("sh")
            .args(["-c", "sync; echo 3 >/proc/sys/vm/drop_caches"])
            .try_run()
            .map_err(Error::msg)?;
        let usage = run_and_sync(harness, &mut command)?;
        samples.record(
            &format!("{step}, {size}"),
            1,
            &[("seconds", usage.seconds), ("peak_rss_mib", usage.peak_rss_mib)],
        )?;
        if step == "copy" {
            harness.remove_repository(&harness.output("copy"))?;
            let list = pgquiet(harness, "list").arg("--json").try_run().map_err(Error::msg)?;
            let backup = &serde_json::from_str::<serde_json::Value>(&list)?["backups"][0];
            let gib = backup["cluster_bytes"].as_f64().unwrap_or_default() / f64::from(1 << 30);
            described = format!("{gib:.1} GiB in {} files", backup["files"]);
        }
    }
    harness.clear_output().map(|()| described)
}

fn print(title: &str, samples: &Samples, [small, large]: [String; 2]) {
    table::print(
        title,
        &format!("From {small} to {large}. Cold cache, `--pace off`, zstd, final sync included."),
        1..=1,
        ["Command", "Seconds", "Tenfold", "Ratio", "Peak memory, MiB", "Tenfold"],
        STEPS.map(|step| {
            let [small, large] = SIZES.map(|size| format!("{step}, {size}"));
            [
                step.into(),
                samples.cell(&small, "seconds", 1),
                samples.cell(&large, "seconds", 1),
                samples.ratio("seconds", &large, &small),
                samples.cell(&small, "peak_rss_mib", 0),
                samples.cell(&large, "peak_rss_mib", 0),
            ]
        }),
    );
}
