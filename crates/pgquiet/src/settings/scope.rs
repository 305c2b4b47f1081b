//! Decides which flags may come from an environment variable or from pgquiet.toml.

use clap::Arg;

/// Returns whether an environment variable or pgquiet.toml may supply this flag of the subcommand `command`.
pub fn is_settable(command: &str, flag: &Arg) -> bool {
    const STREAM_SETTINGS: [&str; 8] = [
        "repo",
        "identity",
        "host_key",
        "slot",
        "synchronous",
        "ring",
        "ring_size",
        "store_interval",
    ];
    // Flags such as --backup and --table are meant for one invocation. If pgquiet.toml or an environment
    // variable could set them, every later check, copy or recovery would silently be limited to that backup
    // or table.
    const SINGLE_RUN_FLAGS: &[&str] = &[
        "accept_loss",
        "all",
        "as_of",
        "backup",
        "delta",
        "dry_run",
        "follow",
        "fork",
        "init",
        "instant",
        "moved_ring",
        "output",
        "relation",
        "remove",
        "scheduled",
        "schema",
        "since",
        "table",
        "until",
        "wait",
    ];
    let (id, has_heading) = (flag.get_id().as_str(), flag.get_help_heading().is_some());
    match command {
        // --password only asks for a password, and must not be mistaken for a place to store one.
        _ if id == "password" || flag.is_hide_set() => false,
        _ if SINGLE_RUN_FLAGS.contains(&id) || id.starts_with("target") => false,
        "restore" | "finish" => !["production", "set"].contains(&id),
        // `pgquiet pace` changes the speed limits of another pgquiet process. It must send only the limits
        // that the user typed, or a value from the settings would undo an earlier change.
        "pace" | "serve" | "completions" | "manuals" => false,
        // A restore names the second repository in restore_command if the server needs it.
        "fetch" => id != "second_repo",
        "check" | "extract" | "repair" => id != "database",
        "open" => !["command", "database"].contains(&id),
        // `basebackup` and `wal stream` take few settings, since their flags can mean something else than in
        // other commands: --pgdata and --directory name their output. The flags under a --help heading, for
        // the connection and I/O throttling, mean the same everywhere.
        "basebackup" => has_heading || id == "source",
        "stream" => has_heading || STREAM_SETTINGS.contains(&id),
        _ => true,
    }
}
