//! A host as the user has written it.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Host {
    pub user: Option<String>,
    /// It keeps its letter case, since ssh's configuration tells `GPU1` from `gpu1`.
    pub name: String,
    /// Where its sshd listens.
    pub port: Option<u16>,
}

/// Whether `text` can be nothing but a name to ssh and to a shell.
pub(super) fn is_word(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._@".contains(c))
}

fn is_ipv6(text: &str) -> bool {
    let (address, interface) = text.split_once('%').unwrap_or((text, "none"));
    address.parse::<Ipv6Addr>().is_ok() && is_word(interface)
}

pub(super) fn own_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

impl Host {
    /// Reads a name or an address, perhaps after `user@`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (user, name) =
            text.rsplit_once('@').map_or((None, text), |(user, name)| (Some(user), name));
        let bare = name.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(name);
        if user.is_none_or(is_word) && (is_word(name) || is_ipv6(bare)) {
            return Ok(Self { user: user.map(String::from), name: bare.into(), port: None });
        }
        Err(format!("{text:?} is no host: expected a name or an address, perhaps after user@"))
    }

    /// Equal for spellings that differ only in letter case.
    pub fn key(&self) -> Self {
        Self { name: self.name.to_ascii_lowercase(), ..self.clone() }
    }

    /// What ssh is given.
    pub fn destination(&self) -> String {
        self.user.as_ref().map_or(self.name.clone(), |user| format!("{user}@{}", self.name))
    }

    /// Whether it plainly names the launcher's own machine and user, so that it needs no login.
    pub fn is_here(&self) -> bool {
        let is = |name: &str| self.name.eq_ignore_ascii_case(name);
        self.user.is_none() && self.port.is_none() && (is("localhost") || is(&own_name()))
    }

    pub fn loopback_address(&self) -> Option<IpAddr> {
        self.name.parse().ok().filter(IpAddr::is_loopback)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.destination())?;
        self.port.map_or(Ok(()), |port| write!(f, " (port {port})"))
    }
}
