//! An encrypted repository's keys, and the authenticated encryption of its objects.

pub(crate) mod current_keys;
pub(crate) mod key_files;
pub(crate) mod keys;
pub(crate) mod seal;
pub(crate) mod secret;
pub(crate) mod undo;
