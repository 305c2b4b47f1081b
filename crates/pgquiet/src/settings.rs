//! Fills in flags that were not given: from `PGQUIET_*` variables, else from pgquiet.toml.
//!
//! A key in pgquiet.toml is a long flag's name. Its value applies to every command that has that flag, and
//! goes through the flag's own parser.

mod all_clusters;
mod file;
mod keep_rules;
mod scope;

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use clap::builder::BoolishValueParser;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches};

use self::file::Settings;
use self::scope::is_settable;
use crate::args::{Arguments, Command};
use crate::environment::{configuration_folders, variable};
use crate::exit::Convention;

const FILE_NAME: &str = "pgquiet.toml";

pub fn parse(words: &[OsString]) -> Result<Command, clap::Error> {
    let parser = with_settable_flags(Arguments::command(), &accept_variable);
    let cluster = early_value(words, "cluster").map(|name| name.to_string_lossy().into_owned());
    // `serve` takes no setting, so a fault in the backup host's own file need not stop the other hosts' archiving.
    if words.get(1).is_some_and(|word| word == "serve") {
        return Ok(Arguments::from_arg_matches(&parser.try_get_matches_from(words)?)?.command);
    }
    let path = early_value(words, "config").map(PathBuf::from).or_else(standard_file);
    if Convention::of(words) == Convention::Monitor && words.iter().any(|word| word == "--all") {
        return all_clusters::parse(words, parser, path);
    }
    let (settings, unchosen) = match path {
        Some(path) => file::File::read(&path, &parser)
            .and_then(|file| file.choose(cluster.as_deref()))
            .map_err(|problem| invalid(format!("in {path:?}: {problem}")))?,
        None if cluster.is_some() => {
            return Err(invalid(format!(
                "--cluster or PGQUIET_CLUSTER is given, but there is no {FILE_NAME}; give its path with --config"
            )));
        }
        None => Default::default(),
    };
    let parser = with_settings(parser, &settings);
    let matches = parser.try_get_matches_from(words).map_err(|mut error| {
        if error.kind() == ErrorKind::MissingRequiredArgument && !unchosen.is_empty() {
            let names = unchosen.join(", ");
            let tip = format!("{FILE_NAME} has the clusters {names}; choose one with --cluster");
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
        }
        error
    })?;
    let stream = matches.subcommand_matches("wal").and_then(|wal| wal.subcommand_matches("stream"));
    // `wal stream` writes either to a folder (-D) or to a repository. -D overrides a repository from an
    // environment variable or the settings file, but giving both on the command line is an error.
    let is_typed = |id| stream.and_then(|it| it.value_source(id)) == Some(ValueSource::CommandLine);
    if is_typed("directory") && (is_typed("repo") || is_typed("ring")) {
        let problem = "-D writes plain WAL files, and cannot be used with --repo or --ring\n";
        return Err(clap::Error::raw(ErrorKind::ArgumentConflict, problem));
    }
    let mut command = Arguments::from_arg_matches(&matches)?.command;
    if let (Command::Expire(expire), Some((_, matches))) = (&mut command, matches.subcommand()) {
        let file_repo = settings.get("repo").and_then(|values| values.first());
        keep_rules::drop_unmeant(expire, matches, file_repo.map(Path::new));
    }
    Ok(command)
}

fn invalid(problem: String) -> clap::Error {
    clap::Error::raw(ErrorKind::InvalidValue, problem + "\n")
}

/// Makes the values from pgquiet.toml the defaults of their flags.
fn with_settings(parser: clap::Command, settings: &Settings) -> clap::Command {
    let apply = |flag: Arg| match flag.get_long().and_then(|name| settings.get(name)) {
        Some(values) => {
            // A connection string may hold a password, so --help does not show values from the settings file.
            let has_value = flag.get_action().takes_values();
            flag.default_values(values.clone()).required(false).hide_default_value(has_value)
        }
        None => flag,
    };
    with_settable_flags(parser, &apply)
}

fn with_settable_flags(parser: clap::Command, change: &impl Fn(Arg) -> Arg) -> clap::Command {
    parser.mut_subcommands(|command| {
        let name = command.get_name().to_owned();
        with_settable_flags(command, change)
            .mut_args(|flag| if is_settable(&name, &flag) { change(flag) } else { flag })
    })
}

/// Lets a flag take its value from its `PGQUIET_*` variable.
fn accept_variable(flag: Arg) -> Arg {
    if flag.is_positional() {
        return flag;
    }
    let name =
        format!("PGQUIET_{}", flag.get_long().unwrap_or_default().to_uppercase().replace('-', "_"));
    let flag = if matches!(flag.get_action(), ArgAction::SetTrue) {
        flag.value_parser(BoolishValueParser::new())
    } else {
        flag.ignore_case(true)
    };
    if variable(&name).is_some() { flag.env(name).hide_env(true) } else { flag }
}

/// Returns the value of `--config` or `--cluster` from the unparsed command line or the environment. These
/// two flags choose the settings that become the parser's defaults, so they are needed before parsing.
fn early_value(words: &[OsString], flag: &str) -> Option<OsString> {
    let mut words = words.iter().skip(1);
    while let Some(word) = words.next() {
        match word.as_bytes().strip_prefix(format!("--{flag}").as_bytes()) {
            Some([]) => return words.next().cloned(),
            Some([b'=', value @ ..]) => return Some(OsStr::from_bytes(value).into()),
            _ => {}
        }
    }
    variable(&format!("PGQUIET_{}", flag.to_uppercase()))
}

fn standard_file() -> Option<PathBuf> {
    // A pgquiet.toml in the current directory counts only if this user or root owns it. Another user's file
    // could send the backups to that user's repository.
    let is_trusted = |path: &PathBuf| {
        fs::metadata(path)
            .is_ok_and(|file| [0, rustix::process::geteuid().as_raw()].contains(&file.uid()))
    };
    let standard = configuration_folders().map(|folder| folder.join(FILE_NAME));
    let local = Some(PathBuf::from(FILE_NAME)).filter(is_trusted);
    local.into_iter().chain(standard).find(|path| path.exists())
}
