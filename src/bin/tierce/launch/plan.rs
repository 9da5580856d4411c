//! What to launch, and what each host is told of it.

use super::{
    Placement,
    placement::Slot,
    protocol::{Assignment, Facts, Variables},
    remote::agent_command,
};
use std::{
    ffi::OsString,
    fmt::Write,
    io::{self, IsTerminal},
    net::{IpAddr, ToSocketAddrs},
    path::PathBuf,
    time::Duration,
};

/// A name, with a value or else the launcher's own.
pub type Variable = (String, Option<String>);

#[derive(Default)]
pub struct Options {
    pub rsh: Option<String>,
    pub master_addr: Option<String>,
    pub variables: Vec<Variable>,
    pub max_restarts: u32,
    pub keep_going: bool,
    pub output_dir: Option<PathBuf>,
}

pub struct Launch {
    pub placement: Placement,
    /// `None` for each host's own `tierce`, whose standard output then has no prefix.
    pub program: Option<OsString>,
    pub arguments: Vec<OsString>,
    pub options: Options,
}

fn given(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

fn without_user(host: &str) -> &str {
    host.rsplit('@').next().unwrap_or(host)
}

fn loopback(host: &str) -> Option<IpAddr> {
    without_user(host).parse().ok().filter(IpAddr::is_loopback)
}

fn own_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().to_lowercase()
}

impl Launch {
    /// For messages.
    pub(super) fn host_names(&self) -> Vec<String> {
        self.placement
            .hosts()
            .iter()
            .map(|host| host.0.map_or_else(own_name, String::from))
            .collect()
    }

    /// `host`, unless it is this machine and no `--rsh` says how to reach it.
    fn remote<'a>(&self, host: Option<&'a str>) -> Option<&'a str> {
        host.filter(|&host| self.options.rsh.is_some() || host != "localhost" && host != own_name())
    }

    /// For each host, the words that start its agent, and the silence after which it is lost.
    pub(super) fn connections(&self) -> io::Result<Vec<(Vec<OsString>, Option<Duration>)>> {
        let seconds =
            given("TIERCE_PEER_TIMEOUT").and_then(|text| text.to_str()?.trim().parse::<f64>().ok());
        let seconds = seconds.filter(|&seconds| seconds > 0.0).unwrap_or(30.0).clamp(2.0, 1e8);
        let connection = |(host, count_gpus)| {
            let host = self.remote(host);
            Ok((
                agent_command(host, self.options.rsh.as_deref(), count_gpus)?,
                host.map(|_| Duration::from_secs_f64(seconds)),
            ))
        };
        self.placement.hosts().into_iter().map(connection).collect()
    }

    /// The first host's name, unless that is an alias of ssh's, or means another host to the others.
    fn master_addr(&self, first: &Facts) -> String {
        let hosts = self.placement.hosts();
        let name = hosts[0].0.map_or("127.0.0.1", without_user);
        let is_local = |host: &str| host == "localhost" || loopback(host).is_some();
        let misleads = is_local(name)
            && !hosts.iter().all(|host| host.0.is_none_or(|host| is_local(without_user(host))));
        let usable = !misleads && (name, 0).to_socket_addrs().is_ok();
        self.options
            .master_addr
            .clone()
            .unwrap_or_else(|| if usable { name.into() } else { first.address.clone() })
    }

    /// Every `TIERCE_` one but this host's own address, and those that were chosen.
    fn carried_variables(&self) -> Variables {
        let own = std::env::vars_os().filter(|(name, value)| {
            name.to_string_lossy().starts_with("TIERCE_")
                && name != "TIERCE_ADDRESS"
                && !value.is_empty()
        });
        let chosen = self.options.variables.iter().filter_map(|(name, value)| {
            Some((
                name.into(),
                value.as_ref().map(OsString::from).or_else(|| std::env::var_os(name))?,
            ))
        });
        own.chain(chosen).collect()
    }

    /// One for each host. A later variable overrides an earlier one, so the user's token is kept.
    pub(super) fn assignments(
        &self,
        slots: &[Slot],
        first: &Facts,
        restarts: u32,
    ) -> io::Result<Vec<Assignment>> {
        let random = || getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()));
        let pair = |(name, value): (&str, String)| (OsString::from(name), OsString::from(value));
        // Under another launcher, the port in the environment is that one's.
        let port = given("MASTER_PORT").filter(|_| given("RANK").is_none());
        let carried = self.carried_variables();
        let free_port = first_allowed_port(&carried).unwrap_or(first.port);
        let mut variables = Variables::from([
            ("MASTER_PORT".into(), port.unwrap_or(free_port.to_string().into())),
            ("TIERCE_TOKEN".into(), format!("{:016x}{:016x}", random()?, random()?).into()),
            ("PYTHONUNBUFFERED".into(), given("PYTHONUNBUFFERED").unwrap_or("1".into())),
        ]);
        variables.extend(carried);
        let has_interface = variables.iter().any(|(name, _)| name == "TIERCE_IFACE");
        let job = [
            ("WORLD_SIZE", slots.len().to_string()),
            ("MASTER_ADDR", self.master_addr(first)),
            ("TIERCE_RESTART_COUNT", restarts.to_string()),
        ];
        variables.extend(job.map(pair));

        let folder = std::env::current_dir()?.into_os_string();
        let hosts = self.placement.hosts();
        let assignment = |(_, patience)| Assignment {
            folder: folder.clone(),
            program: self.program.clone(),
            arguments: self.arguments.clone(),
            variables: variables.clone(),
            ranks: Vec::new(),
            // A terminal would stop a launcher that read it in the background.
            has_input: self.program.is_some() && restarts == 0 && !io::stdin().is_terminal(),
            patience,
        };
        let mut assignments: Vec<_> = self.connections()?.into_iter().map(assignment).collect();
        for (rank, slot) in slots.iter().enumerate() {
            let place = [
                ("RANK", rank),
                ("LOCAL_RANK", slot.local_rank),
                ("LOCAL_WORLD_SIZE", slot.local_world_size),
            ];
            let named = hosts[slot.host].0.and_then(loopback).filter(|_| !has_interface);
            let interface =
                slot.address.map(IpAddr::from).or(named).map(|ip| ("TIERCE_IFACE", ip.to_string()));
            let own =
                place.map(|(name, value)| (name, value.to_string())).into_iter().chain(interface);
            assignments[slot.host].ranks.push((rank, own.map(pair).collect()));
        }
        Ok(assignments)
    }

    /// What would be done, found without reaching any host. It shows no variable's value.
    pub fn describe(&self) -> io::Result<String> {
        let slots = self.placement.slots(|_| 1);
        let mut text = String::new();
        let hosts =
            self.host_names().into_iter().zip(self.placement.hosts()).zip(self.connections()?);
        for (index, ((name, (_, counts_gpus)), (words, _))) in hosts.enumerate() {
            let ranks: Vec<_> =
                (0..slots.len()).filter(|&rank| slots[rank].host == index).collect();
            let more = if counts_gpus { ", or one for each GPU" } else { "" };
            let _ = writeln!(text, "{name}: ranks {ranks:?}{more}, through {words:?}");
        }
        let names: std::collections::BTreeSet<_> =
            self.carried_variables().into_iter().map(|pair| pair.0).collect();
        let command: Vec<_> = [self.program.clone().unwrap_or("tierce".into())]
            .into_iter()
            .chain(self.arguments.clone())
            .collect();
        let _ = writeln!(
            text,
            "each runs {command:?} in {:?}, and is given {names:?}",
            std::env::current_dir()?
        );
        Ok(text)
    }
}

/// The start of `TIERCE_PORTS`. The ranks say what is wrong with a bad value.
fn first_allowed_port(variables: &Variables) -> Option<u16> {
    let (_, ports) = variables.iter().rfind(|(name, _)| name == "TIERCE_PORTS")?;
    ports.to_str()?.split(['-', ':']).next()?.trim().parse().ok().filter(|&port| port > 0)
}
