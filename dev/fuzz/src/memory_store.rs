//! A store in memory, whose objects a target can replace at will.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use quietio::{Buffer, WriteWindow};
use repo::{Keyring, Repository};
use store::{Error, ListedObject, Object, Result, Store, Upload};

#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<BTreeMap<String, Vec<u8>>>>);

impl MemoryStore {
    pub fn get(&self, name: &str) -> Option<Vec<u8>> {
        self.0.lock().unwrap().get(name).cloned()
    }

    pub fn set(&self, name: &str, bytes: Vec<u8>) {
        self.0.lock().unwrap().insert(name.into(), bytes);
    }

    pub fn repository(&self, keyring: Keyring) -> Repository {
        Repository::in_store(Box::new(self.clone()), keyring)
    }
}

impl Store for MemoryStore {
    fn location(&self) -> String {
        "memory".into()
    }

    fn is_empty(&self) -> Result<bool> {
        Ok(self.0.lock().unwrap().is_empty())
    }

    fn clone_alignment(&self) -> u32 {
        1
    }

    fn create(&self, name: &str, _: Arc<WriteWindow>) -> Result<Box<dyn Upload>> {
        Ok(Box::new(Pending { store: self.clone(), name: name.into(), bytes: Vec::new() }))
    }

    fn open(&self, name: &str) -> Result<Box<dyn Object>> {
        let cause = ErrorKind::NotFound.into();
        let absent = || Error { action: "open", location: name.into(), cause, hint: None };
        Ok(Box::new(Stored(self.get(name).ok_or_else(absent)?)))
    }

    fn list(&self, prefix: &str) -> Result<Vec<ListedObject>> {
        let listed = |(name, bytes): (&String, &Vec<u8>)| {
            let name = name.strip_prefix(prefix)?.strip_prefix('/')?.into();
            Some(ListedObject {
                name,
                size: bytes.len() as u64,
                etag: None,
                stored_at: Default::default(),
            })
        };
        Ok(self.0.lock().unwrap().iter().filter_map(listed).collect())
    }

    fn delete(&self, name: &str) -> Result<()> {
        self.0.lock().unwrap().remove(name);
        Ok(())
    }

    fn make_durable(&self, _: &str) -> Result<()> {
        Ok(())
    }

    fn discard_abandoned_uploads(&self) -> Result<()> {
        Ok(())
    }
}

struct Pending {
    store: MemoryStore,
    name: String,
    bytes: Vec<u8>,
}

impl Upload for Pending {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<bool> {
        let mut objects = self.store.0.lock().unwrap();
        let is_new = !objects.contains_key(&self.name);
        objects.entry(self.name).or_insert(self.bytes);
        Ok(is_new)
    }

    fn finish_replacing(self: Box<Self>) -> Result<()> {
        self.store.set(&self.name, self.bytes);
        Ok(())
    }
}

struct Stored(Vec<u8>);

impl Object for Stored {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let rest = self.0.get(offset as usize..).unwrap_or_default();
        Ok(rest[..length.min(rest.len())].to_vec())
    }

    fn read_into(&self, buffer: &mut Buffer, offset: u64, length: usize) -> Result<Range<usize>> {
        assert!(length <= store::MAX_BUFFERED_READ);
        let bytes = self.read(offset, length)?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Ok(0..bytes.len())
    }
}
