//! Fuzz targets for the stores that are reached over a network. These targets make no request.

use crate::input::{choose, join, parts, texts};
use crate::scratch;

pub fn store_url(input: &[u8]) -> Option<()> {
    let text = str::from_utf8(input).ok()?;
    if let Ok(address) = text.parse::<store::SshUrl>() {
        _ = address.to_string().parse::<store::SshUrl>();
        return Some(());
    }
    let address: store::StoreUrl = text.parse().ok()?;
    _ = address.to_string().parse::<store::StoreUrl>();
    Some(())
}

pub fn url_seeds() -> Vec<Vec<u8>> {
    texts(&[
        "s3://bucket/a/b?endpoint=https%3A%2F%2Fstore.invalid:9000&region=eu&profile=p&timeout=9s",
        "gs://bucket?credentials=instance&storage-class=nearline&kms-key=k",
        "ssh://me@[::1]:22/~/a?program=/bin/p",
        "az://container/a?account=name",
    ])
}

/// Looks up credentials. The input holds ~/.aws/config, ~/.aws/credentials and Azure's connection string.
pub fn store_credentials(mut input: &[u8]) -> Option<()> {
    let url = choose(&mut input, &["s3://bucket?", "s3://bucket?profile=p&", "az://container?"])?;
    let ([config, keys, connection], home) = (parts(input), scratch::empty_folder("home"));
    scratch::write(&home, ".aws/config", config);
    scratch::write(&home, ".aws/credentials", keys);
    let environment = |name: &str| match name {
        "HOME" => Some(home.display().to_string()),
        "AZURE_STORAGE_CONNECTION_STRING" => Some(String::from_utf8_lossy(connection).into()),
        _ => None,
    };
    store::CloudStore::new(
        &format!("{url}endpoint=http://127.0.0.1:1").parse().unwrap(),
        &environment,
        Default::default(),
        Default::default(),
    )
    .ok()
    .map(drop)
}

pub fn credential_seeds() -> Vec<Vec<u8>> {
    let files = join(&[
        b"[default]\nregion = eu\n[profile p]\nendpoint_url = https://store.invalid\n",
        b"[default]\naws_access_key_id=a\naws_secret_access_key=b#\n\
          [p]\naws_access_key_id=c\naws_secret_access_key=d\naws_session_token: e\n",
        b"AccountName=name;AccountKey=a2V5;EndpointSuffix=invalid",
    ]);
    (0..3).map(|url| [&[url], &files[..]].concat()).collect()
}

/// Serves a client whose messages are the input. Nothing may be stored outside the folder, or changed within it.
pub fn ssh_requests(input: &[u8]) -> Option<()> {
    let home = scratch::empty_folder("served");
    scratch::write(&home, "within/a", b"kept");
    let server = store::Server {
        folder: home.join("within"),
        home: Some(home.to_path_buf()),
        append_only: true,
    };
    let served = server.run(input, std::io::sink());
    assert_eq!(std::fs::read(home.join("within/a")).unwrap(), b"kept");
    assert_eq!(std::fs::read_dir(&home).unwrap().count(), 1);
    served.ok()
}

pub fn request_seeds() -> Vec<Vec<u8>> {
    let message = |head: &[u8]| [&(head.len() as u32).to_le_bytes(), head].concat();
    let opening = [&b"pgquiet serve protocol 1\n"[..], &message(b"\0\0\x08~/within\0")].concat();
    let (upload, replace) =
        ([message(b"\x01\x04\x01a\x02"), b"ab".into()].concat(), message(b"\x02\x05\x01\x01\0"));
    let others = [&b"\x01\x02\x01a\0\x09\0"[..], b"\x01\x03\0\0", b"\x01\x07\x01a\0"].map(message);
    others
        .into_iter()
        .chain([[upload, replace].concat()])
        .map(|it| [&opening[..], &it].concat())
        .collect()
}
