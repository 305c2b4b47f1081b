//! What all tests share: running pgquiet, a repository, sample data, and judging a restore.

mod data;
mod invocation;
mod judge;
mod repo;

pub use data::{add_table, add_tablespace, flip_bit, overwrite, small_cluster, tablespace_mapping};
pub use invocation::{Invocation, Running, pgquiet, pgquiet_as_root};
pub use judge::{assert_cannot_start, assert_matches, assert_sound, recover};
pub use repo::{Repo, id_of};
