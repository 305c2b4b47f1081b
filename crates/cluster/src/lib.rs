//! A live server: the backup session, its WAL stream, and the files of its data directory.
//! Nothing here writes to the cluster, beyond the temporary slot that a session holds.

mod configuration;
mod directory;
mod error;
mod inventory;
mod pulse;
mod server;
mod session;

pub use configuration::{Configuration, SOURCE_CONFIGURATION};
pub use directory::DataDirectory;
pub use error::{Error, Result};
pub use inventory::{Inventory, Item};
pub use pgclient::{Message, Target, WalStream};
pub use server::{Locations, RelationName, Server, Summarizer};
pub use session::{Replication, Session, Stopped};
