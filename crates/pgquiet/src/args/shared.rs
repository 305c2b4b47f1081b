//! The arguments that several commands share.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use cluster::backup::Kind;
use jobs::{DEFAULT_PACING, Location};
use pacing::remote::MaxRate;
use pgformat::encoding::Encoding;
use quietio::ReadPath;

use super::connection::Connection;
use crate::units;

#[derive(Args)]
pub struct RepositoryArgs {
    /// The repository: a folder, or an ssh://, s3://, gs:// or az:// URL
    #[arg(long, value_parser = location())]
    pub repo: Location,
    #[command(flatten)]
    pub keys: KeyFiles,
}

#[derive(Args)]
pub struct KeyFiles {
    /// A private key for which the repository is encrypted; needed to read its data
    #[arg(long, value_name = "FILE", value_parser = file())]
    pub identity: Option<PathBuf>,
    /// The key file that lets this host add and expire backups in an encrypted repository [default: in
    /// ~/.config/pgquiet/keys or /etc/pgquiet/keys]
    #[arg(long, value_name = "FILE", value_parser = file())]
    pub host_key: Option<PathBuf>,
}

#[derive(Args, Default)]
pub struct AsOf {
    /// Read the repository as it was at this time: without what was added later and, in an S3 bucket that keeps versions,
    /// with what was deleted or overwritten later
    #[arg(long, value_name = "TIME", value_parser = crate::moment::parse)]
    pub as_of: Option<jiff::Timestamp>,
}

// Where a recovery reads from. This is not a doc comment, which would replace a command's own.
#[derive(Args)]
pub struct Reading {
    #[command(flatten)]
    pub time: AsOf,
    /// A second repository, which `pgquiet copy` fills, from which to take whatever the first lacks or has damaged
    #[arg(long, value_name = "REPO", value_parser = location())]
    pub second_repo: Option<Location>,
}

pub fn location() -> impl TypedValueParser<Value = Location> {
    OsStringValueParser::new().try_map(|text| {
        // A value that starts like `scheme:/` always counts as a URL. If a mistyped URL counted as a relative
        // path, the backup would silently go to a folder on this machine.
        match text.as_bytes().split(|&byte| byte == b'/').next() {
            Some([.., b':']) => Ok(Location::Url(text.to_string_lossy().into())),
            _ => path(text).map(Location::Folder),
        }
    })
}

pub fn file() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().try_map(path)
}

pub(super) const CONNECTION: &str = "Connection (as in psql)";
const YIELD_TO: &str =
    "A running server whose latency to protect by slowing down (optional; as in psql)";

#[derive(Args)]
pub struct Common {
    #[command(flatten)]
    pub repository: RepositoryArgs,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

// The I/O throttling flags of a command that can work without a database connection. This is not a doc
// comment, which clap would take for help text.
#[derive(Args)]
pub struct Yielding {
    #[command(flatten, next_help_heading = YIELD_TO)]
    pub yield_to: Connection,
    #[command(flatten)]
    pub pacing: Pacing,
}

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Pacing")]
pub struct Pacing {
    /// Worker threads, and SQL connections with --source sql [default: twice the CPUs, from 4 to 16]
    #[arg(long, short, value_parser = clap::value_parser!(u16).range(1..=quietio::MAX_JOBS as i64))]
    pub jobs: Option<u16>,
    /// I/O throttling: auto slows down when the database's latency rises; off runs at full speed and normal
    /// priority
    #[arg(long, value_enum, default_value = "auto")]
    pub pace: Pace,
    /// The most latency that this command's work may add to the database's statements before the command
    /// slows down
    #[arg(long, value_name = "DURATION", value_parser = units::duration, default_value = format!("{}ms", DEFAULT_PACING.latency_budget.as_millis()))]
    pub latency_budget: Duration,
    /// The maximum I/O rate, such as 100MB (a second)
    #[arg(long, value_name = "RATE", value_parser = max_rate, default_value = "none")]
    pub max_rate: MaxRate,
    /// Never slow down below this rate, so that the command finishes however busy the host is
    #[arg(long, value_name = "RATE", value_parser = units::rate, default_value = format!("{}MB", DEFAULT_PACING.min_rate >> 20))]
    pub min_rate: u64,
    /// How reads avoid filling the operating system's page cache
    #[arg(long, value_parser = one_of(READ_PATHS), default_value = "auto")]
    pub read_path: ReadPath,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Source {
    /// Read the cluster's files directly if possible, else through SQL, else through a replication connection
    Auto,
    /// Read the data directory directly, on the database host
    Local,
    /// Read through the server's SQL file functions, over one connection for each of --jobs
    Sql,
    /// Read one BASE_BACKUP stream, which needs only the REPLICATION attribute
    Replication,
}

impl Source {
    pub fn kind(self) -> Option<Kind> {
        match self {
            Source::Auto => None,
            Source::Local => Some(Kind::Local),
            Source::Sql => Some(Kind::Sql),
            Source::Replication => Some(Kind::Replication),
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Pace {
    Auto,
    Off,
}

const READ_PATHS: [(&str, ReadPath); 3] = [
    ("auto", ReadPath::Auto),
    ("dontcache", ReadPath::DontCache),
    ("residency", ReadPath::Residency),
];

pub(super) fn max_rate(text: &str) -> Result<MaxRate, &'static str> {
    let is_none = text.trim().eq_ignore_ascii_case("none");
    Ok(MaxRate { bytes_per_second: (!is_none).then(|| units::rate(text)).transpose()? })
}

/// Returns a parser for a flag whose value is one of the names in `choices`. The parser returns the value
/// that is paired with the name.
pub(super) fn one_of<T: Copy + Send + Sync + 'static>(
    choices: impl IntoIterator<Item = (&'static str, T)>,
) -> impl TypedValueParser<Value = T> {
    let choices = Vec::from_iter(choices);
    PossibleValuesParser::new(choices.iter().map(|&(name, _)| name)).map(move |text| {
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text));
        chosen.expect("clap has checked that the flag's value is one of its choices").1
    })
}

fn path(text: OsString) -> Result<PathBuf, &'static str> {
    match text.as_bytes() {
        [] => Err("the path is empty"),
        // pgquiet expands a leading `~/` in a path itself, because no shell does so in a settings file or
        // after `--repo=`.
        [b'~', b'/', rest @ ..] => Ok(std::env::home_dir()
            .ok_or("there is no home folder for ~")?
            .join(OsStr::from_bytes(rest))),
        _ => Ok(text.into()),
    }
}

/// Parses the name of a database object. Bytes that are not UTF-8, as from a terminal in another encoding,
/// become the escapes that stand for those bytes.
pub fn object_name() -> impl TypedValueParser<Value = String> {
    OsStringValueParser::new().map(|name| Encoding::SQL_ASCII.decode(name.as_encoded_bytes()))
}
