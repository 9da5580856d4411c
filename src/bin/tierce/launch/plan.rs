//! What to launch, and what each host is told of it.

use super::{
    Placement, environment,
    host::{Host, own_name},
    login::Login,
    placement::{Slot, is_one_machine},
    protocol::{Assignment, Facts, Variables},
};
use std::{
    collections::BTreeSet,
    ffi::OsString,
    fmt::Write,
    io::{self, IsTerminal},
    net::ToSocketAddrs,
    path::PathBuf,
    time::Duration,
};

/// Newcomers must be able to guess an elastic job's port.
const ELASTIC_PORT: u16 = 29500;

/// A name, with a value or else the launcher's own.
pub type Variable = (String, Option<String>);

#[derive(Default)]
pub struct Options {
    pub rsh: Option<String>,
    pub master_addr: Option<String>,
    pub variables: Vec<Variable>,
    pub max_restarts: u32,
    pub keep_going: bool,
    pub elastic: Option<Elastic>,
    pub output_dir: Option<PathBuf>,
    /// How long ranks have to stop once they are told to, before they are killed.
    pub grace: Duration,
}

pub struct Elastic {
    /// The nodes of the running job that the ranks are to join, if they do not start one.
    join: Option<String>,
    /// The token that the launcher has made, if the user has set none.
    new_token: Option<String>,
}

impl Elastic {
    pub fn new(join: Option<String>, variables: &[Variable]) -> io::Result<Self> {
        let has_token = given("TIERCE_TOKEN").is_some()
            || variables.iter().any(|(name, _)| name == "TIERCE_TOKEN");
        let new_token = (!has_token && join.is_none()).then(new_token).transpose()?;
        Ok(Self { join, new_token })
    }
}

fn new_token() -> io::Result<String> {
    let random = || getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()));
    Ok(format!("{:016x}{:016x}", random()?, random()?))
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

impl Launch {
    /// For messages.
    pub(super) fn host_names(&self) -> Vec<String> {
        let name = |host: &Option<Host>| host.as_ref().map_or_else(own_name, Host::to_string);
        self.placement.hosts().iter().map(name).collect()
    }

    /// `host`, unless it is this machine and no `--rsh` says how to reach it.
    fn remote<'a>(&self, host: &'a Option<Host>) -> Option<&'a Host> {
        host.as_ref().filter(|host| self.options.rsh.is_some() || !host.is_here())
    }

    /// One for each host.
    pub(super) fn logins(&self) -> io::Result<Vec<Login>> {
        let login = |(host, count_gpus)| {
            Login::new(self.remote(host), self.options.rsh.as_deref(), count_gpus)
        };
        self.placement.hosts().iter().zip(self.placement.counts_gpus()).map(login).collect()
    }

    /// The silence after which a host behind a network is lost.
    pub(super) fn patience() -> Duration {
        let seconds =
            given("TIERCE_PEER_TIMEOUT").and_then(|text| text.to_str()?.trim().parse::<f64>().ok());
        let seconds = seconds.filter(|&seconds| seconds > 0.0).unwrap_or(30.0);
        Duration::from_secs_f64(seconds.clamp(2.0, 1e8))
    }

    /// The ways to call the first host, best first. Its name comes first, since that picks the network,
    /// unless it is an alias of ssh's or means another host to the others.
    fn master_addrs(&self, facts: &[Facts]) -> Vec<String> {
        if let Some(given) = &self.options.master_addr {
            return vec![given.clone()];
        }
        let Some(first) = &self.placement.hosts()[0] else { return vec!["127.0.0.1".into()] };
        let is_loopback =
            first.name.eq_ignore_ascii_case("localhost") || first.loopback_address().is_some();
        if is_loopback && is_one_machine(facts) {
            return vec![first.name.clone()];
        }
        let is_usable = !is_loopback && (&*first.name, 0).to_socket_addrs().is_ok();
        is_usable
            .then(|| first.name.clone())
            .into_iter()
            .chain([facts[0].address.clone()])
            .collect()
    }

    fn master_port(&self, free_port: u16) -> OsString {
        let default = if self.options.elastic.is_some() { ELASTIC_PORT } else { free_port };
        // Under another launcher, the port in the environment is that one's.
        given("MASTER_PORT")
            .filter(|_| given("RANK").is_none())
            .unwrap_or(default.to_string().into())
    }

    /// Only the launcher knows a token that it has made, so it must say it.
    pub(super) fn advice_on_joining(&self, facts: &[Facts]) -> Option<String> {
        let token = self.options.elastic.as_ref()?.new_token.as_ref()?;
        let port = given("TIERCE_PORT").unwrap_or(self.master_port(ELASTIC_PORT));
        let host = match &self.placement.hosts()[0] {
            None if self.placement.has_loopback_nodes() => "127.0.0.1".into(),
            None => own_name(),
            Some(_) => self.master_addrs(facts).remove(0),
        };
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        Some(format!(
            "to add ranks: TIERCE_TOKEN={token} tierce run --join {host}:{} -- PROGRAM",
            port.display()
        ))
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
        facts: &[Facts],
        restarts: u32,
    ) -> io::Result<Vec<Assignment>> {
        let pair = |(name, value): (&str, String)| (OsString::from(name), OsString::from(value));
        let carried = self.carried_variables();
        let mut variables = Variables::from([
            (
                "MASTER_PORT".into(),
                self.master_port(first_allowed_port(&carried).unwrap_or(facts[0].port)),
            ),
            ("PYTHONUNBUFFERED".into(), given("PYTHONUNBUFFERED").unwrap_or("1".into())),
        ]);
        match &self.options.elastic {
            Some(Elastic { new_token, .. }) => {
                variables.extend(new_token.clone().map(|token| pair(("TIERCE_TOKEN", token))));
            }
            None => variables.push(pair(("TIERCE_TOKEN", new_token()?))),
        }
        variables.extend(carried);
        if let Some(Elastic { join, .. }) = &self.options.elastic {
            variables.push(pair(("TIERCE_ELASTIC", "1".into())));
            variables.extend(join.clone().map(|nodes| pair(("TIERCE_JOIN", nodes))));
        }
        let has_interface = variables.iter().any(|(name, _)| name == "TIERCE_IFACE");
        variables.push(pair(("WORLD_SIZE", slots.len().to_string())));
        variables.push(pair(("TIERCE_RESTART_COUNT", restarts.to_string())));

        let folder = std::env::current_dir()?.into_os_string();
        let hosts = self.placement.hosts();
        let master_addrs = self.master_addrs(facts);
        let is_first_here = self.remote(&hosts[0]).is_none() && self.options.master_addr.is_none();
        let expected_program = (self.program.as_ref())
            .and_then(|program| environment::find_program(program, &variables, &folder));
        let assignment = |(host, facts): (&Option<Host>, &Facts)| {
            let is_remote = self.remote(host).is_some();
            // Where no name of this machine resolves, its address is the one that ssh has come from.
            let caller = facts.caller.clone().filter(|_| is_remote && is_first_here);
            Assignment {
                folder: folder.clone(),
                program: self.program.clone(),
                arguments: self.arguments.clone(),
                environment: if is_remote { environment::active() } else { Vec::new() },
                expected_program: expected_program.clone(),
                variables: variables.clone(),
                world_size: slots.len(),
                master_addrs: master_addrs.iter().cloned().chain(caller).collect(),
                ranks: Vec::new(),
                // A terminal would stop a launcher that read it in the background.
                has_input: self.program.is_some() && restarts == 0 && !io::stdin().is_terminal(),
                restarts_per_rank: self.options.elastic.as_ref().map(|_| self.options.max_restarts),
                patience: is_remote.then(Self::patience),
            }
        };
        let mut assignments: Vec<_> = hosts.iter().zip(facts).map(assignment).collect();
        for (rank, slot) in slots.iter().enumerate() {
            let mut own = vec![
                ("RANK", rank.to_string()),
                ("GROUP_RANK", slot.node.to_string()),
                ("LOCAL_RANK", slot.local_rank.to_string()),
                ("LOCAL_WORLD_SIZE", slot.local_world_size.to_string()),
            ];
            // The nodes of `--layout` exist only by their addresses, so those override the user's.
            if let Some(address) =
                slot.address.filter(|_| !has_interface || hosts[slot.host].is_none())
            {
                own.push(("TIERCE_IFACE", address.to_string()));
            }
            assignments[slot.host].ranks.push((rank, own.into_iter().map(pair).collect()));
        }
        Ok(assignments)
    }

    /// What would be done, found without reaching any host. It shows no variable's value.
    pub fn describe(&self) -> io::Result<String> {
        let names = self.host_names();
        let guess = |name: &String| Facts { machine: name.clone(), ..Facts::default() };
        let slots = self.placement.slots(&names.iter().map(guess).collect::<Vec<_>>());
        let mut ranks = vec![Vec::new(); names.len()];
        for (rank, slot) in slots.iter().enumerate() {
            ranks[slot.host].push(rank);
        }
        let counts_gpus = self.placement.counts_gpus();
        let logins = self.logins()?;
        let mut text = String::new();
        for (host, name) in names.iter().enumerate() {
            let ranks = &ranks[host];
            let more =
                if counts_gpus[host] && ranks.len() == 1 { ", or one for each GPU" } else { "" };
            let _ =
                writeln!(text, "{name}: ranks {ranks:?}{more}, through {:?}", logins[host].words);
        }

        let mut variables = self.carried_variables();
        if logins.iter().any(|login| login.is_remote) {
            variables.extend(environment::active());
        }
        let variables: BTreeSet<_> = variables.into_iter().map(|(name, _)| name).collect();
        let program = self.program.clone().unwrap_or("tierce".into());
        let command = [&[program], &self.arguments[..]].concat();
        let folder = std::env::current_dir()?;
        let _ = writeln!(text, "each runs {command:?} in {folder:?}, and is given {variables:?}");
        Ok(text)
    }
}

/// The start of `TIERCE_PORTS`. The ranks say what is wrong with a bad value.
fn first_allowed_port(variables: &Variables) -> Option<u16> {
    let (_, ports) = variables.iter().rfind(|(name, _)| name == "TIERCE_PORTS")?;
    ports.to_str()?.split(['-', ':']).next()?.trim().parse().ok().filter(|&port| port > 0)
}
