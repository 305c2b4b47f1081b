//! How a job tells its caller what it is doing. Jobs never print.

pub trait Observer: Sync {
    /// A new step begins. It has `total_bytes` to get through, if it can be measured.
    fn phase(&self, _name: &str, _total_bytes: Option<u64>) {}
    fn advance(&self, _bytes: u64) {}
    /// Why the job is going slower than it could, or nothing once it no longer is.
    fn holding_back(&self, _reason: Option<&str>) {}
    fn note(&self, _text: &str) {}
    fn warn(&self, _text: &str) {}
}

pub struct Unobserved;

impl Observer for Unobserved {}
