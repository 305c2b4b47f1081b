//! Uploads queued WAL files at the same time, and yet lets them appear in order, so that no reader sees a gap.

use std::collections::VecDeque;
use std::sync::mpsc;
use std::thread::{Scope, ScopedJoinHandle};

use quietio::Result;

const UPLOADS_AT_ONCE: usize = 6;

pub(super) struct Overlap<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    running: VecDeque<ScopedJoinHandle<'scope, Result<()>>>,
    /// Gets a message once the latest upload has finished, and is closed if that has failed.
    latest: Option<mpsc::Receiver<()>>,
}

impl<'scope, 'env> Overlap<'scope, 'env> {
    pub fn new(scope: &'scope Scope<'scope, 'env>) -> Self {
        Overlap { scope, running: VecDeque::new(), latest: None }
    }

    /// Runs `upload` on a thread of its own. Before it finishes its file, it must call its argument, which waits for all
    /// earlier uploads and returns whether they have succeeded.
    pub fn start(
        &mut self,
        upload: impl FnOnce(&dyn Fn() -> bool) -> Result<bool> + Send + 'scope,
    ) -> Result<()> {
        if self.running.len() == UPLOADS_AT_ONCE {
            self.running.pop_front().map_or(Ok(()), quietio::join)?;
        }
        let (finished, next) = mpsc::channel();
        let previous = self.latest.replace(next);
        self.running.push_back(self.scope.spawn(move || {
            if upload(&|| previous.as_ref().is_none_or(|it| it.recv().is_ok()))? {
                let _ = finished.send(());
            }
            Ok(())
        }));
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.running.into_iter().try_for_each(quietio::join)
    }
}
