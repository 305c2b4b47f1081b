//! What every bulk command runs with.

use std::sync::Arc;

use quietio::{Crew, Interrupt, Limits, Observer, Pacer, Reader};
use repo::Repository;

use crate::args::{Common, Pacing, ReadPath};

pub struct Bulk {
    pub repository: Repository,
    pub reader: Reader,
    pub crew: Crew,
}

impl Bulk {
    pub fn new(common: &Common, pacing: &Pacing, interrupt: &Interrupt) -> Self {
        let reader = Reader::new(match pacing.read_path {
            ReadPath::Auto => quietio::ReadPath::Auto,
            ReadPath::Dontcache => quietio::ReadPath::DontCache,
            ReadPath::Residency => quietio::ReadPath::Residency,
        });
        let pacer = Pacer::new(
            Limits { bytes_per_second: pacing.max_rate, ..Limits::UNPACED },
            interrupt.clone(),
        );
        let crew =
            Crew::new(pacing.jobs.map_or_else(quietio::default_jobs, usize::from), Arc::new(pacer));
        Bulk {
            repository: Repository::in_folder(common.repo.clone(), reader.clone()),
            reader,
            crew,
        }
    }

    pub fn warn_if_cache_was_used(&self, observer: &dyn Observer) {
        if self.reader.left_pages_cached() {
            observer.warn(
                "pages that were read may have stayed in the page cache: this filesystem lacks RWF_DONTCACHE, and only \
                 the files' owner or root can see which pages were cached before",
            );
        }
    }
}
