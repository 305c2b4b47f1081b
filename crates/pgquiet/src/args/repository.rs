//! The flags of `copy`, `init` and `keys`: the commands that copy a repository, create one, and manage its
//! encryption keys.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use jobs::Location;
use repo::BackupId;

use super::shared::{AsOf, Common, Yielding, file, location};

#[derive(Args)]
pub struct Copy {
    #[command(flatten)]
    pub common: Common,
    #[command(flatten)]
    pub time: AsOf,
    /// The repository to copy to. A new one is encrypted in the same way as the source repository
    #[arg(long, value_name = "REPO", value_parser = location())]
    pub to: Location,
    /// The key file that lets this host write to the encrypted destination repository; needed if --host-key
    /// and the default key folders do not have that key
    #[arg(long, value_name = "FILE", value_parser = file())]
    pub to_host_key: Option<PathBuf>,
    /// Confirm that the destination repository that this host used before was removed or replaced on purpose
    #[arg(long)]
    pub init: bool,
    /// Copy only this backup; may be repeated [default: all]
    #[arg(long, value_name = "ID")]
    pub backup: Vec<BackupId>,
    /// Keep the second repository current, with the unfinished WAL segment, until stopped
    #[arg(long, conflicts_with_all = ["backup", "as_of"])]
    pub follow: bool,
    /// With --follow, how often to look for new WAL and backups
    #[arg(long, value_name = "DURATION", value_parser = crate::units::duration, default_value = "15s")]
    pub follow_interval: std::time::Duration,
    #[command(flatten)]
    pub yielding: Yielding,
}

#[derive(Args)]
pub struct Init {
    #[command(flatten)]
    pub common: Common,
    /// Encrypt the repository for this age public key, or file of such keys; may be repeated
    #[arg(long, value_name = "KEY", num_args = 1..)]
    pub recipient: Vec<String>,
}

#[derive(Subcommand)]
pub enum Keys {
    /// Write a new private key, and print its public key
    Generate {
        /// The new private key file. Keep it away from the database host
        file: PathBuf,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the public keys for which the repository is encrypted
    List(Common),
    /// Replace the public keys for which the repository is encrypted, without rewriting any data; needs
    /// --identity
    Set {
        #[command(flatten)]
        common: Common,
        /// Who can decrypt the repository: an age public key, or a file of such keys; may be repeated
        #[arg(long, value_name = "KEY", required = true, num_args = 1..)]
        recipient: Vec<String>,
    },
    /// Take back the latest `keys set`, if the new private keys are lost; needs a former private key as
    /// --identity
    Undo {
        #[command(flatten)]
        common: Common,
        /// The file that `keys set` wrote into ~/.config/pgquiet/keys, with a name that ends in .undo
        file: PathBuf,
    },
    /// Write a key file that lets another host or user back up to the encrypted repository, but not read its
    /// data
    Export {
        #[command(flatten)]
        common: Common,
        /// The new key file that lets a host write to the encrypted repository [default: in
        /// ~/.config/pgquiet/keys]
        file: Option<PathBuf>,
    },
}

#[derive(Args)]
pub struct Serve {
    /// The folder that the client's repository must be, or be within
    pub folder: PathBuf,
    /// Refuse to delete or replace anything
    #[arg(long)]
    pub append_only: bool,
}
