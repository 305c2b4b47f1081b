//! Each backend runs the whole contract, and then tests of its own.

mod cloud;
mod contract;
mod folder;
