//! The URL of a folder on another host: `ssh://[USER@]HOST[:PORT]/PATH`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use url::form_urlencoded;

use crate::{DEFAULT_RETRY_TIMEOUT, is_valid_name, parse_timeout};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SshUrl {
    pub(super) user: Option<String>,
    /// A name or an address, which for IPv6 is in brackets.
    pub(super) host: String,
    pub(super) port: Option<u16>,
    /// The folder, without a slash at either end. It is in the user's home if it begins with `~/`.
    pub(super) path: String,
    /// The path of pgquiet on that host.
    pub(super) program: Option<String>,
    timeout: Option<Duration>,
}

impl SshUrl {
    pub fn has_scheme(text: &str) -> bool {
        text.trim().split_once(':').is_some_and(|(scheme, _)| scheme.eq_ignore_ascii_case("ssh"))
    }

    pub(super) fn retry_timeout(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_RETRY_TIMEOUT)
    }

    /// The URL without its parameters.
    pub fn base_url(&self) -> String {
        let user = self.user.as_ref().map_or(String::new(), |it| format!("{it}@"));
        let port = self.port.map_or(String::new(), |it| format!(":{it}"));
        format!("ssh://{user}{}{port}/{}", self.host, self.path)
    }
}

/// Errors never quote the URL, in case a user has put a password into it.
impl FromStr for SshUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let rest = text.trim().split_once("://").filter(|_| SshUrl::has_scheme(text));
        let (_, rest) = rest.ok_or("the URL must begin with ssh://")?;
        let (place, settings) = rest.split_once('?').unwrap_or((rest, ""));
        let (login, path) = place.split_once('/').unwrap_or((place, ""));
        let (user, server) =
            login.rsplit_once('@').map_or((None, login), |(user, server)| (Some(user), server));
        let (host, port) = match server.rsplit_once(':').filter(|_| !server.ends_with(']')) {
            // `host:/path` is how scp writes it.
            Some((host, "")) => (host, None),
            Some((host, port)) => (
                host,
                Some(port.parse().map_err(|_| "only a port may follow the host and a colon")?),
            ),
            None => (server, None),
        };
        // ssh would take a leading dash for an option, and may put both names into a ProxyCommand.
        let is_plain = |name: &str, others: &str| {
            !name.is_empty()
                && !name.starts_with('-')
                && name.chars().all(|it| it.is_alphanumeric() || others.contains(it))
        };
        let in_brackets = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        if !in_brackets.map_or(is_plain(host, "-._"), |it| is_plain(it, ":.%"))
            || !user.is_none_or(|it| is_plain(it, "-._@"))
        {
            return Err(
                "the user and the host may have only letters, digits, dots, dashes and underscores, and no password",
            );
        }
        let path = path.trim_matches('/');
        if !is_valid_name(path) {
            return Err("the URL's path is missing, or has a component that is empty, `.` or `..`");
        }
        let mut address = SshUrl {
            user: user.map(Into::into),
            host: host.into(),
            port,
            path: path.into(),
            program: None,
            timeout: None,
        };
        for (name, value) in form_urlencoded::parse(settings.as_bytes()) {
            match &*name.to_lowercase() {
                "program" if !value.is_empty() && !value.contains(char::is_control) => {
                    address.program = Some(value.into())
                }
                "timeout" => address.timeout = Some(parse_timeout(&value)?),
                _ => return Err("the only parameters allowed with ssh are program and timeout"),
            }
        }
        Ok(address)
    }
}

impl fmt::Display for SshUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings = [
            ("program", self.program.clone()),
            ("timeout", self.timeout.map(|it| format!("{}s", it.as_secs()))),
        ];
        let given = settings.into_iter().filter_map(|(name, value)| Some((name, value?)));
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        write!(out, "{}{}{query}", self.base_url(), if query.is_empty() { "" } else { "?" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_as_typed_prints_as_one_that_means_the_same() {
        for (typed, clean) in [
            (" SSH://me@h:22//a b/$(c)/?Timeout=5s\n", "ssh://me@h:22/a b/$(c)?timeout=5s"),
            ("ssh://h:/~/a", "ssh://h/~/a"),
            ("ssh://[::1]/a", "ssh://[::1]/a"),
            ("ssh://me@corp@[::1]:2/a", "ssh://me@corp@[::1]:2/a"),
        ] {
            let address: SshUrl = typed.parse().unwrap();
            assert_eq!((address.to_string(), clean.parse()), (clean.to_owned(), Ok(address)));
        }
    }

    #[test]
    fn nothing_that_ssh_or_a_shell_would_act_on_is_a_name() {
        for text in [
            "-oProxyCommand=x/a",
            "-l@h/a",
            "h;x/a",
            "$(x)@h/a",
            "me:secret@h/a",
            "h:a/b",
            "h",
            "/a",
            "h/../a",
        ] {
            assert!(format!("ssh://{text}").parse::<SshUrl>().is_err(), "{text}");
        }
    }
}
