//! A safe wrapper over libpq: queries and physical replication. No libpq type leaves this crate.
//!
//! libpq supplies what users expect of a connection: the PG* variables, the password file, service
//! files and SSL modes. Every wait ends when the caller's stop flag is set.

mod connection;
mod replication;
mod rows;

pub use connection::{Connection, Target};
pub use replication::{Message, WalStream};
pub use rows::{Row, Rows};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Connect(String),
    /// The server answered with an error.
    #[error("{message}")]
    Refused { sqlstate: String, message: String },
    #[error("lost the connection to the server: {0}")]
    Lost(String),
    #[error("unexpected answer from the server: {0}")]
    Protocol(String),
    #[error("interrupted")]
    Interrupted,
}

pub type Result<T> = std::result::Result<T, Error>;
