use std::fs::File;
use std::os::fd::AsFd;

use quietio::{Error, ErrorKind, Result};
use store::Server;

use crate::Exit;
use crate::args::repository::Serve;

pub fn run(args: &Serve) -> Result<Exit> {
    let server = Server {
        folder: args.folder.clone(),
        home: std::env::home_dir(),
        append_only: args.append_only,
    };
    // `Stdout` would look for line ends in all the data.
    let output = std::io::stdout().as_fd().try_clone_to_owned().map(File::from);
    output
        .and_then(|output| server.run(std::io::stdin().lock(), output))
        .map_err(|error| Error::wrap(ErrorKind::Failed, error))?;
    Ok(Exit::Done)
}
