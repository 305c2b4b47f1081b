//! The two units in which file data is handled: 8 KiB blocks for hashing and comparing, and runs of up to 128
//! blocks, called frames, for reading and compressing.

/// The unit in which files are hashed, and in which a backup reuses data from earlier backups. It does not
/// depend on the server's `BLCKSZ`. A file's last block is padded with zeros.
pub const BLOCK_BYTES: usize = 8192;
pub const FRAME_BLOCKS: usize = 128;
pub const FRAME_BYTES: usize = FRAME_BLOCKS * BLOCK_BYTES;
