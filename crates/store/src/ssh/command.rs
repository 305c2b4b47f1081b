//! The ssh command that reaches `pgquiet serve`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::unistd::Uid;
use quietio::Digest;

use super::SshUrl;
use crate::Environment;

/// How long a login outlasts its last use. A server archives a segment more often than this unless it is nearly idle.
const PERSIST_SECONDS: u32 = 300;
/// A socket's path has at most 107 bytes, and ssh adds 17 while it creates the socket.
const MAX_SOCKET_BYTES: usize = 90;

/// The words of the command. The repository's path is not among them, and so meets no shell.
pub(super) fn words(
    address: &SshUrl,
    environment: Environment<'_>,
) -> Result<Vec<String>, &'static str> {
    let own = environment("PGQUIET_SSH").filter(|it| !it.trim().is_empty());
    // As with GIT_SSH_COMMAND, a shell reads the variable. ssh takes the first value of each option, so the user's win.
    let mut words = match &own {
        Some(own) => vec!["sh".into(), "-c".into(), format!("{} \"$@\"", own.trim()), "ssh".into()],
        None => vec!["ssh".to_owned()],
    };
    let seconds = address.retry_timeout().as_secs();
    let mut options = vec![
        format!("ConnectTimeout={}", seconds.div_ceil(4)),
        format!("ServerAliveInterval={}", seconds.div_ceil(8)),
        "RemoteCommand=none".into(),
        "ClearAllForwardings=yes".into(),
    ];
    // Commands that may log in with different keys, and so have different rights, must not share a login.
    let login = format!(
        "{:?}",
        (own, environment("SSH_AUTH_SOCK"), &address.user, &address.host, address.port)
    );
    let name = format!("{:032x}", u128::from_le_bytes(Digest::of(login.as_bytes()).0));
    if let Some(socket) =
        socket_folder(environment).and_then(|it| it.join(name).into_os_string().into_string().ok())
    {
        options.extend([
            "ControlMaster=auto".into(),
            format!("ControlPersist={PERSIST_SECONDS}"),
            format!("ControlPath={socket}"),
        ]);
    }
    words.extend(options.into_iter().flat_map(|it| ["-o".into(), it]));
    words.extend(address.user.iter().flat_map(|it| ["-l".into(), it.clone()]));
    words.extend(address.port.iter().flat_map(|it| ["-p".into(), it.to_string()]));
    let program = shlex::try_quote(address.program.as_deref().unwrap_or("pgquiet"));
    let remote =
        format!("{} serve /", program.map_err(|_| "the URL's program has an invalid character")?);
    words.extend(["-T".into(), "--".into(), address.host.trim_matches(['[', ']']).into(), remote]);
    Ok(words)
}

/// A folder that only this user can enter, for the socket through which later commands share the first one's login.
fn socket_folder(environment: Environment<'_>) -> Option<PathBuf> {
    let user = Uid::effective().as_raw();
    let parents = [environment("XDG_RUNTIME_DIR"), environment("TMPDIR"), Some("/tmp".into())];
    let is_plain = |it: &String| {
        it.starts_with('/')
            && it.chars().all(|it| it.is_ascii_alphanumeric() || "/-_.".contains(it))
    };
    let folders = parents
        .into_iter()
        .flatten()
        .filter(is_plain)
        .map(|it| Path::new(&it).join(format!("pgquiet-ssh-{user}")));
    folders.filter(|it| it.as_os_str().len() + 33 <= MAX_SOCKET_BYTES).find(|folder| {
        let _ = std::os::unix::fs::DirBuilderExt::mode(&mut std::fs::DirBuilder::new(), 0o700)
            .create(folder);
        folder
            .symlink_metadata()
            .is_ok_and(|it| it.is_dir() && it.uid() == user && it.mode() & 0o077 == 0)
    })
}

pub(super) fn command(words: &[String]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    // The shared login outlives an archive_command, and must not keep the data directory's filesystem busy.
    if Path::new("PG_VERSION").exists() {
        command.current_dir("/");
    }
    command
}
