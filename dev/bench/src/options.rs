//! The command line.

use std::path::PathBuf;

use clap::{Parser, ValueEnum, value_parser};

use crate::rows::Row;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Suite {
    /// Full backup and restore from a cold cache
    Speed,
    /// What a backup does to the page cache
    Cache,
    /// The effect of a backup on a busy database (see --parts)
    Impact,
    /// Incremental backups, a restore after 50 of them, and restoring by cloning
    Incremental,
    /// Combining backups, beside pg_combinebackup
    Combine,
    /// `basebackup` beside pg_basebackup, on the host and over an emulated network
    Basebackup,
    /// `wal stream` as a synchronous standby, beside pg_receivewal
    Receivers,
    /// pgquiet_nvwal with its ring on tmpfs, beside a server without it and fsync=off (needs root or sudo)
    Nvwal,
    /// `wal push` and `wal fetch` of 200 segments, beside pgBackRest
    Archive,
    /// `check` beside pg_checksums
    Check,
    /// The throughput that `check` costs a saturated server
    CheckPaced,
    /// The extension's check, locking only pages that look bad or locking every page
    CheckLocking,
    /// Encrypted backup and restore with MinIO, beside pgBackRest
    Cloud,
    /// Backup and restore over ssh with 30 ms added, beside pgBackRest with a repository host
    Ssh,
    /// `drill`, and `extract` of a small table
    Drill,
    /// All of the suites above, with every part of impact
    All,
    /// `restore --instant` of ten times the dataset, beside plain restores; needs FUSE
    Instant,
    /// `repair` of one page in ten times the dataset, beside a restore and recovery
    Repair,
    /// `probe` beside fio and pg_test_fsync, on the same work
    Probe,
    /// Time and memory at ten times the dataset (needs root or sudo, and 70 GiB)
    ScaleBytes,
    /// Time and memory with 100,000 and with a million files (needs root or sudo)
    ScaleFiles,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Part {
    /// Transaction latency during each tool
    Latency,
    /// Default pacing against --pace off on an idle server
    Idle,
    /// Throughput lost by a select-only load that saturates the CPUs
    Saturated,
    /// Disk reads of a working set that just fits a memory cgroup (needs root or sudo)
    WorkingSet,
    /// Transaction latency at each of --budgets
    Budget,
}

/// Benchmarks pgquiet beside pg_basebackup and pgBackRest, and prints Markdown tables.
#[derive(Parser)]
#[command(name = "scripts/bench")]
pub struct Options {
    #[arg(value_enum, default_value = "speed")]
    pub suite: Suite,
    /// Size of the dataset; 100 is 3 GiB
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..))]
    pub scale: u32,
    /// Runs of each row [default: 5 for speed and latency, else 3]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    pub runs: Option<u32>,
    /// Tools and settings to measure. A benchmark that needs only one row of each tool uses the first
    #[arg(long, value_enum, value_delimiter = ',', default_values_t = Row::BEST)]
    pub rows: Vec<Row>,
    /// Measure every row, to find the best settings of each other tool on this machine
    #[arg(long, conflicts_with = "rows")]
    pub all_rows: bool,
    /// Parts of impact to run [default: latency]
    #[arg(long, value_enum, value_delimiter = ',')]
    parts: Vec<Part>,
    /// In the probe suite, measure only the rows whose name contains this text
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    pub only: String,
    /// Skip the restores in the speed suite
    #[arg(long)]
    pub no_restore: bool,
    /// Values of --latency-budget to compare
    #[arg(long, value_delimiter = ',', default_value = "100us,1ms,50ms")]
    pub budgets: Vec<String>,
    /// Draw latency over time as an SVG file, from the latency part
    #[arg(long, value_name = "FILE")]
    pub chart: Option<PathBuf>,
    /// Folder for the dataset, the backups and the raw results, on the disk to be measured [default:
    /// /var/tmp/pgquiet-bench-UID]
    #[arg(long, value_name = "DIR")]
    pub work: Option<PathBuf>,
    /// The pgquiet binary to measure [default: the one built beside this program]
    #[arg(long, value_name = "PATH")]
    pub pgquiet: Option<PathBuf>,
    /// Another build of pgquiet, to measure in the same run of speed, archive or receivers
    #[arg(long, value_name = "PATH")]
    pub baseline: Option<PathBuf>,
    /// A pgBackRest that supports PostgreSQL 18 [default: from PATH]
    #[arg(long, value_name = "PATH")]
    pub pgbackrest: Option<PathBuf>,
    /// The zstd level of pg_basebackup and pgBackRest, in the speed and archive suites
    #[arg(long, default_value_t = 1, value_name = "LEVEL", value_parser = value_parser!(u8).range(1..=19))]
    pub peer_zstd_level: u8,
    /// One more argument for pgquiet's backups and restores; may be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    pub pgquiet_arg: Vec<String>,
    /// One more argument for pgBackRest's backups; may be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    pub pgbackrest_arg: Vec<String>,
    /// How long a load is measured without a backup, and how long the `sleep` control runs
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u64).range(1..))]
    pub alone_seconds: u64,
    /// How long the disk is left idle after output is deleted and synced
    #[arg(long, default_value_t = 2)]
    pub settle_seconds: u64,
    /// Memory that the cgroup has beyond the server and its working set
    #[arg(long, default_value_t = 128)]
    pub headroom_mib: u64,
}

impl Options {
    /// Returns the parts of the impact suite to run.
    pub fn parts(&self) -> Vec<Part> {
        let mut parts = match self.suite {
            _ if !self.parts.is_empty() => self.parts.clone(),
            Suite::All => Part::value_variants().to_vec(),
            Suite::Impact => vec![Part::Latency],
            _ => Vec::new(),
        };
        if self.chart.is_some() && !parts.contains(&Part::Latency) && self.suite != Suite::Instant {
            parts.push(Part::Latency);
        }
        parts
    }
}
