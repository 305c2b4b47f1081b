//! The flags that say where to connect, as psql has them.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::ffi::OsStrExt;

use anyhow::anyhow;
use clap::Args;
use cluster::Target;
use quietio::Interrupt;

#[derive(Args, Default)]
pub struct Connection {
    /// Database name, connection string or URI
    #[arg(long, short)]
    pub dbname: Option<OsString>,
    /// Server host or socket folder
    #[arg(long, short)]
    pub host: Option<OsString>,
    /// Server port
    #[arg(long, short)]
    pub port: Option<OsString>,
    /// Role to connect as
    #[arg(long, short = 'U')]
    pub username: Option<OsString>,
    /// Never ask for a password
    #[arg(long, short = 'w', overrides_with = "password")]
    pub no_password: bool,
    /// Ask for a password before connecting
    #[arg(long, short = 'W')]
    pub password: bool,
}

impl Connection {
    pub fn is_given(&self) -> bool {
        [&self.dbname, &self.host, &self.port, &self.username].iter().any(|value| value.is_some())
    }

    /// Asks for a password if told to, or if the server wants one and somebody is there to type it.
    pub fn target(&self, interrupt: &Interrupt) -> anyhow::Result<Target> {
        // A connection string comes last, so that it wins over the other flags as it does in psql.
        let given = [
            (c"host", &self.host),
            (c"port", &self.port),
            (c"user", &self.username),
            (c"dbname", &self.dbname),
        ];
        let target = (given
            .into_iter()
            .filter_map(|(keyword, value)| Some((keyword, value.as_ref()?))))
        .fold(Target::default(), |target, (keyword, value)| target.with(keyword, value.as_bytes()));
        let is_attended = !self.no_password && std::io::stdin().is_terminal();
        if !(self.password || (is_attended && cluster::needs_password(&target, interrupt))) {
            return Ok(target);
        }
        let password = rpassword::prompt_password("Password: ").map_err(|error| {
            anyhow!(
                "cannot ask for the password: {error}\nhint: put it in ~/.pgpass or in PGPASSWORD"
            )
        })?;
        Ok(target.with(c"password", password))
    }
}
