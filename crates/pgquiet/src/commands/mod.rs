//! One module for each command. Each turns its arguments into options for a library function, and that
//! function's report into text or JSON and an exit code.

pub mod adopt;
pub mod backup;
pub mod basebackup;
pub mod check;
pub mod combine;
pub mod copy;
mod describe;
pub mod doctor;
pub mod drill;
pub mod expire;
pub mod extract;
pub mod fill;
pub mod keys;
pub mod list;
pub mod manuals;
pub mod nvwal;
pub mod open;
pub mod pace;
pub mod pin;
pub mod probe;
pub mod repair;
pub mod restore;
pub mod serve;
pub mod status;
mod table;
pub mod upgrade;
pub mod upgrade_format;
pub mod verify;
pub mod wal;
