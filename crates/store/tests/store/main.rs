//! Tests each kind of store with the shared checks in `contract`, and with tests specific to that kind.

mod cloud;
mod contract;
mod folder;
mod services;
