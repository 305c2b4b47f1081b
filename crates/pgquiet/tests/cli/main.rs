//! The real binary against real servers, judged by PostgreSQL's own tools.
//!
//! Some tests mount disk images or restore as root, so they need root or passwordless sudo.

mod corrupt_pages;
mod damaged_repository;
mod disks;
mod harness;
mod interruptions;
mod layouts;
mod live_servers;
mod page_cache;
mod refusals;
mod restored_servers;
mod round_trip;
mod settings;
