//! Each command turns its arguments into a job, and the job's outcome into text or JSON.

pub mod backup;
mod bulk;
mod describe;
pub mod list;
pub mod pace;
pub mod restore;
pub mod verify;
