//! A live server: the backup session, replication, and the files of its data directory.
//! Nothing here writes to the cluster, beyond the replication slots that it is asked for.

mod configuration;
mod directory;
mod error;
mod inventory;
mod links;
mod privileges;
mod pulse;
mod remote;
mod replication;
mod server;
mod session;

pub use configuration::{Configuration, SOURCE_CONFIGURATION};
pub use directory::{DataDirectory, Directory, Status};
pub use error::{Error, Result};
pub use inventory::{Inventory, Item};
pub use pgclient::{Answer, BaseBackup, CopyBytes, Delivery, Message, Target, WalStream, Warnings};
pub use privileges::{Need, Privileges};
pub use remote::{Reading, RemoteDirectory};
pub use replication::{Replication, needs_password, quote_literal};
pub use server::{Locations, RelationName, Server, Summarizer};
pub use session::{Session, Stopped, temporary_slot_name};
