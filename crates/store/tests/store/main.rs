//! Each backend runs the whole contract, and then tests of its own.

#[macro_use]
mod contract;
mod folder;
