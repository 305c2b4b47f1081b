//! A backup's entries, kept in memory in their stored encoding.

use crate::Entry;

/// Entries that are found by their position. They take about a quarter of the memory of a `Vec<Entry>`, which
/// matters at a million files.
#[derive(Default)]
pub struct EntryTable {
    bytes: Vec<u8>,
    starts: Vec<usize>,
}

impl EntryTable {
    pub fn get(&self, position: usize) -> Entry {
        postcard::from_bytes(&self.bytes[self.starts[position]..]).expect("the table encoded it")
    }

    pub fn iter(&self) -> impl Iterator<Item = Entry> + Send {
        (0..self.starts.len()).map(|position| self.get(position))
    }
}

impl FromIterator<Entry> for EntryTable {
    fn from_iter<I: IntoIterator<Item = Entry>>(entries: I) -> Self {
        let mut table = EntryTable::default();
        for entry in entries {
            table.starts.push(table.bytes.len());
            postcard::to_io(&entry, &mut table.bytes).expect("an entry is plain data");
        }
        table
    }
}
