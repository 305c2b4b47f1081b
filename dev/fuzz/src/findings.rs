//! Inputs that once made a parser panic, hang or allocate without bound.

use std::io::Read;

use quietio::{BLOCK_BYTES, Digest, FRAME_BYTES};
use repo::{Content, Entry, Extent, PackKind};

use crate::archives::{archive_of, combined_seeds};
use crate::input::{find, join};
use crate::repository::sample::{FILES_PACK, ID, blob, chunk, frame_id, raw_pack};
use crate::repository::{HISTORY_NAME, record_seeds};

pub struct Finding {
    pub target: &'static str,
    pub what: &'static str,
    pub input: fn() -> Vec<u8>,
    pub is_refused: bool,
}

const fn refused(target: &'static str, what: &'static str, input: fn() -> Vec<u8>) -> Finding {
    Finding { target, what, input, is_refused: true }
}

const fn accepted(target: &'static str, what: &'static str, input: fn() -> Vec<u8>) -> Finding {
    Finding { target, what, input, is_refused: false }
}

pub const FINDINGS: &[Finding] = &[
    refused("frame_decoder", "posting lists with more TIDs than a frame has room for", || {
        vec![
            122, 1, 0, 0, 1, 0, 2, 0, 0, 0, 170, 10, 2, 0, 0, 0, 0, 0, 0, 0, 236, 4, 0, 0, 0, 18,
            4, 0, 0, 255, 255, 38, 0, 39, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 152, 246,
            243, 128, 169, 155, 162, 0, 0, 0, 0, 0, 0, 0, 106, 150, 156, 2, 0, 210, 216, 216, 149,
            149,
        ]
    }),
    refused(
        "frame_decoder",
        "index tuples with as many TIDs as the memory allowance holds",
        || {
            vec![
                122, 1, 0, 0, 1, 0, 2, 0, 0, 0, 170, 10, 2, 0, 0, 0, 0, 0, 0, 0, 148, 1, 0, 2, 0,
                0, 0, 170, 1, 0, 0, 0, 0, 0, 0, 13, 0, 0, 148, 0, 0, 0, 0, 137,
            ]
        },
    ),
    refused("pack", "a frame with a huge number", || {
        let (frames, index) = raw_pack(PackKind::Files, &[(frame_id(FILES_PACK, u32::MAX), b"a")]);
        join(&[&frames, &index])
    }),
    refused("listing", "an extent in a frame with a huge number", || {
        let extents = vec![Extent::block(frame_id(FILES_PACK, u32::MAX), 0)];
        let content = Content::File { size: 1, modified_unix_seconds: 0, extents };
        postcard::to_stdvec(&(0_u8, vec![Entry { path: "a".into(), mode: 0, content }])).unwrap()
    }),
    refused("listing", "a blob that repeats a frame", || {
        let mut blob = blob(&chunk(), 0);
        (blob.frames, blob.length) = (blob.frames.repeat(8192), 8192 * BLOCK_BYTES as u64);
        postcard::to_stdvec(&(1_u8, vec![blob])).unwrap()
    }),
    refused("archived_file", "frames that claim bytes and store none", || {
        let frames = vec![(FRAME_BYTES, 0_u32, 0_u8, Digest([0; 16])); 1000];
        join(&[b"", &postcard::to_stdvec(&(HISTORY_NAME, None::<Digest>, frames)).unwrap()])
    }),
    accepted("records", "a backup record whose sizes overflow", || {
        replaced(&record_seeds()[0], "\"wal_segments\":1", "\"wal_segments\":99")
    }),
    refused("records", "a backup record with blocks of no size", || {
        replaced(&record_seeds()[0], "\"block_size\":1024", "\"block_size\":0")
    }),
    refused("object_name", "the last revision", || {
        format!("\x01packs/{ID}/000000.{}", u32::MAX).into_bytes()
    }),
    refused("streamed_tar", "a deep path", || [vec![0], deep_archive()].concat()),
    refused("streamed_tar", "an endless name", || [vec![2], endless_name()].concat()),
    refused("combined_tar", "a deep path", || join(&[&[0], &deep_archive()])),
    refused("combined_tar", "an endless name", || join(&[&[2], &endless_name()])),
    accepted("combined_tar", "an endless range of WAL", || {
        replaced(&combined_seeds()[0], "\"0/100100\"", "\"FFFFFFFF/100100\"")
    }),
    refused("settings_files", "includes that multiply", || {
        let includes = |name| format!("include '{name}.conf'\n").repeat(500).into_bytes();
        join(&[&includes('a'), &includes('b'), &includes('c'), b"a = 1"])
    }),
    accepted("settings_files", "a deep path", || {
        format!("include '{}a.conf'", "d/".repeat(100_000)).into_bytes()
    }),
];

fn replaced(bytes: &[u8], old: &str, new: &str) -> Vec<u8> {
    let start = find(bytes, old.as_bytes()).unwrap();
    [&bytes[..start], new.as_bytes(), &bytes[start + old.len()..]].concat()
}

fn deep_archive() -> Vec<u8> {
    archive_of(&[(("d/".repeat(15_000) + "x").as_bytes(), b"")])
}

/// Returns a tar archive with a file name of 64 MiB, which zstd compresses to a few kilobytes.
fn endless_name() -> Vec<u8> {
    const NAME_BYTES: u64 = 64 << 20;
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::GNULongName);
    header.set_size(NAME_BYTES);
    header.set_cksum();
    let archive = header.as_bytes().chain(std::io::repeat(b'a').take(NAME_BYTES));
    zstd::encode_all(archive, 1).unwrap()
}
