//! Work on a whole repository: verifying and mending it, expiring backups, and copying it.

mod cache;
pub mod copy;
pub mod expire;
pub mod mend;
pub mod protection;
pub mod reread;
pub mod verify;
