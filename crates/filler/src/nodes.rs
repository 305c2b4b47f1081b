//! The numbers by which the kernel refers to the files and folders of a mount.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use fuser::INodeNo;
use rustix::io::Errno;

use crate::fetch::OpenFile;

/// A folder, and a name in it.
type Place = (INodeNo, OsString);

struct Node {
    /// `None` once the name has been removed.
    place: Option<Place>,
    /// How many times the kernel has been given the number, and has not forgotten it.
    lookups: u64,
    open: Weak<OpenFile>,
}

#[derive(Default)]
pub(crate) struct Nodes {
    nodes: HashMap<INodeNo, Node>,
    by_place: HashMap<Place, INodeNo>,
    count: u64,
}

impl Nodes {
    /// The path relative to the mount point.
    pub fn path(&self, number: INodeNo) -> io::Result<PathBuf> {
        if number == INodeNo::ROOT {
            return Ok(PathBuf::new());
        }
        let place = self.nodes.get(&number).and_then(|node| node.place.as_ref());
        let (folder, name) = place.ok_or(Errno::NOENT)?;
        Ok(self.path(*folder)?.join(name))
    }

    /// Returns the number for a name, which the kernel is about to be given.
    pub fn look_up(&mut self, folder: INodeNo, name: &OsStr) -> INodeNo {
        let number = *self.by_place.entry((folder, name.into())).or_insert_with(|| {
            self.count += 1;
            INodeNo(INodeNo::ROOT.0 + self.count)
        });
        let new = || Node { place: Some((folder, name.into())), lookups: 0, open: Weak::new() };
        self.nodes.entry(number).or_insert_with(new).lookups += 1;
        number
    }

    pub fn forget(&mut self, number: INodeNo, lookups: u64) {
        let Some(node) = self.nodes.get_mut(&number) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0
            && let Some(place) = self.nodes.remove(&number).and_then(|node| node.place)
        {
            self.by_place.remove(&place);
        }
    }

    pub fn remove(&mut self, folder: INodeNo, name: &OsStr) -> Option<INodeNo> {
        let number = self.by_place.remove(&(folder, name.into()))?;
        self.nodes.get_mut(&number)?.place = None;
        Some(number)
    }

    pub fn rename(&mut self, from: (INodeNo, &OsStr), (folder, name): (INodeNo, &OsStr)) {
        let moved = self.remove(from.0, from.1);
        self.remove(folder, name);
        if let Some((number, node)) = moved.and_then(|it| Some((it, self.nodes.get_mut(&it)?))) {
            node.place = Some((folder, name.into()));
            self.by_place.insert((folder, name.into()), number);
        }
    }

    pub fn open_file(&self, number: INodeNo) -> Option<Arc<OpenFile>> {
        self.nodes.get(&number)?.open.upgrade()
    }

    pub fn set_open_file(&mut self, number: INodeNo, file: &Arc<OpenFile>) {
        self.nodes.entry(number).and_modify(|node| node.open = Arc::downgrade(file));
    }
}
