//! The one place where the library reads variables. An empty one counts as unset.

use super::{Options, interface, log};
use crate::{
    element::{Wire, Wires},
    error::{Error, Result},
    topology::Host,
};
use std::{ffi::OsString, net::IpAddr, ops::RangeInclusive, path::PathBuf, time::Duration};

pub(crate) const DEFAULT_PORT: u16 = 29500;
/// How many ports rank 0 may try where its launcher holds `MASTER_PORT`.
const SPARE_PORTS: u16 = 4;
const MAX_NODES_TO_JOIN: usize = 256;
const MAX_SITE_BYTES: usize = 255;
/// Longer timeouts, infinity included, are cut to this, which no clock overflows on.
pub(crate) const FOR_EVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// The options and the variables, merged and checked.
pub(crate) struct Settings {
    /// The address of each card, if the user chose any.
    pub cards: Vec<IpAddr>,
    pub address: Option<IpAddr>,
    pub ports: Option<RangeInclusive<u16>>,
    pub site: Option<String>,
    pub timeout: Duration,
    pub peer_timeout: Duration,
    pub token: String,
    pub encrypts: bool,
    pub is_elastic: bool,
    pub wires: Wires,
    pub trace: Option<PathBuf>,
    pub log: tracing::Dispatch,
}

type Lookup = dyn Fn(&str) -> Option<OsString>;

/// With the number of the process's parent.
pub(crate) struct Environment(Box<Lookup>, Option<u32>);

impl Environment {
    pub fn of_process() -> Self {
        Self(Box::new(|name| std::env::var_os(name)), Some(std::os::unix::process::parent_id()))
    }

    /// What the parent was started with, and then its parent, for as far as they can be read.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> {
        let of = |process: Option<u32>| {
            let read = |file| {
                std::fs::read(format!("/proc/{}/{file}", process?))
                    .ok()
                    .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
            };
            let variables = read("environ")?;
            let status = read("status")?;
            let parent =
                status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok());
            let lookup = move |name: &str| {
                variables
                    .split('\0')
                    .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
            };
            Some(Self(Box::new(lookup), parent))
        };
        std::iter::successors(of(self.1), move |child| of(child.1))
    }

    pub fn text(&self, name: &str) -> Option<String> {
        Some(self.0(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub fn parsed<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let parse = |text: String| parse(&text).ok_or_else(|| bad(name, &text, expected));
        self.text(name).map(parse).transpose()
    }

    pub fn port(&self, name: &str) -> Result<Option<u16>> {
        self.parsed(name, "a port from 1 to 65535", |text| {
            text.parse().ok().filter(|&port| port != 0)
        })
    }

    fn timeout(&self, name: &str, option: Option<Duration>, default: u64) -> Result<Duration> {
        let expected = "a number of seconds above 0";
        let seconds = |text: &str| text.parse::<f64>().ok().filter(|&seconds| seconds > 0.0);
        let seconds = match option {
            Some(Duration::ZERO) => {
                return Err(bad(&format!("the option for {name}"), "0", expected));
            }
            Some(timeout) => timeout.as_secs_f64(),
            None => self.parsed(name, expected, seconds)?.unwrap_or(default as f64),
        };
        Ok(Duration::from_secs_f64(seconds.min(FOR_EVER.as_secs_f64())))
    }

    pub fn call_timeout(&self, option: Option<Duration>) -> Result<Duration> {
        self.timeout("TIERCE_TIMEOUT", option, 600)
    }

    fn wire(&self, name: &str, option: Option<Wire>) -> Result<Option<Wire>> {
        let parse = |text: &str| {
            Wire::ALL.into_iter().find(|wire| wire.to_string().eq_ignore_ascii_case(text))
        };
        if option.is_some() {
            Ok(option)
        } else {
            self.parsed(name, "exact, bf16, int8 or int8-all", parse)
        }
    }

    fn site(&self, option: Option<String>) -> Result<Option<String>> {
        let Some(name) = option.or_else(|| self.text("TIERCE_SITE")) else { return Ok(None) };
        if name.len() > MAX_SITE_BYTES {
            return Err(bad(
                "TIERCE_SITE",
                &name,
                &format!("a name of at most {MAX_SITE_BYTES} bytes"),
            ));
        }
        Ok(Some(name.trim().to_owned()).filter(|name| !name.is_empty()))
    }

    fn address(&self, option: Option<IpAddr>) -> Result<Option<IpAddr>> {
        let expected = "the IP address at which others reach this node";
        let checked = |ip: IpAddr| {
            Some(ip.to_canonical()).filter(|ip| !ip.is_unspecified() && !ip.is_multicast())
        };
        let Some(ip) = option else {
            let parse = |text: &str| checked(text.trim_matches(['[', ']']).parse().ok()?);
            return self.parsed("TIERCE_ADDRESS", expected, parse);
        };
        checked(ip)
            .map(Some)
            .ok_or_else(|| bad("the option for TIERCE_ADDRESS", &ip.to_string(), expected))
    }

    fn ports(&self, option: Option<RangeInclusive<u16>>) -> Result<Option<RangeInclusive<u16>>> {
        let expected = "a first and a last port from 1 to 65535, such as 40000-40099";
        let is_valid = |ports: &RangeInclusive<u16>| *ports.start() > 0 && !ports.is_empty();
        let parse = |text: &str| {
            let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(is_valid)
        };
        match option {
            None => self.parsed("TIERCE_PORTS", expected, parse),
            Some(ports) if is_valid(&ports) => Ok(Some(ports)),
            Some(ports) => Err(bad("the option for TIERCE_PORTS", &format!("{ports:?}"), expected)),
        }
    }

    fn switch(&self, name: &str, option: Option<bool>) -> Result<bool> {
        let parse = |text: &str| match &*text.to_ascii_lowercase() {
            "1" | "true" | "yes" | "on" => Some(true),
            "0" | "false" | "no" | "off" => Some(false),
            _ => None,
        };
        option.map_or_else(|| Ok(self.parsed(name, "1 or 0", parse)?.unwrap_or(false)), Ok)
    }

    /// The nodes through which this process is to join a running job, if it is.
    pub fn nodes_to_join(&self, options: &Options) -> Result<Option<Vec<(Host, u16)>>> {
        let list = options.join.clone().or_else(|| self.text("TIERCE_JOIN"));
        let Some(list) = list.filter(|list| !list.trim().is_empty()) else { return Ok(None) };
        let default_port = self.root_ports(options, false)?[0];
        let entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let node = |entry| {
            Host::parse_with_port(entry).map(|(host, port)| (host, port.unwrap_or(default_port)))
        };
        let nodes = entries.map(node).collect::<Option<Vec<_>>>();
        let expected = format!(
            "1 to {MAX_NODES_TO_JOIN} nodes with commas between, each as host or host:port"
        );
        let nodes = nodes.filter(|nodes| (1..=MAX_NODES_TO_JOIN).contains(&nodes.len()));
        nodes.map(Some).ok_or_else(|| bad("TIERCE_JOIN", &list, &expected))
    }

    /// Whether `tierce run` has started this process in place of one that was lost.
    pub fn is_restart(&self) -> bool {
        self.text("TIERCE_RESTART_COUNT").is_some_and(|count| count != "0")
    }

    /// The user's token, and whether to encrypt.
    pub fn secrecy(&self, options: &Options) -> Result<(String, bool)> {
        let encrypts = self.switch("TIERCE_ENCRYPT", options.encrypt)?;
        let token = options.token.clone().or_else(|| self.text("TIERCE_TOKEN")).unwrap_or_default();
        if encrypts && token.is_empty() {
            return Err(Error::invalid(
                "TIERCE_ENCRYPT needs a token: set TIERCE_TOKEN to the same long secret on every node, \
                 such as one from `openssl rand -hex 32`",
            ));
        }
        Ok((token, encrypts))
    }

    pub fn settings(&self, options: Options) -> Result<Settings> {
        let (token, encrypts) = self.secrecy(&options)?;
        let iface = options.iface.or_else(|| self.text("TIERCE_IFACE"));
        let filter = options.log.or_else(|| self.text("TIERCE_LOG"));
        let wire = self.wire("TIERCE_WIRE", options.wire)?.unwrap_or_default();
        let site_wire = self.wire("TIERCE_SITE_WIRE", options.site_wire)?.unwrap_or(wire);
        let cards = |text: String| {
            interface::find_each(&text).map_err(|expected| bad("TIERCE_IFACE", &text, &expected))
        };
        Ok(Settings {
            cards: iface.map(cards).transpose()?.unwrap_or_default(),
            address: self.address(options.address)?,
            ports: self.ports(options.ports)?,
            site: self.site(options.site)?,
            timeout: self.call_timeout(options.timeout)?,
            peer_timeout: self.timeout("TIERCE_PEER_TIMEOUT", options.peer_timeout, 30)?,
            token,
            encrypts,
            is_elastic: self.switch("TIERCE_ELASTIC", options.elastic)?,
            wires: Wires { inside: wire, between: site_wire },
            trace: options.trace.or_else(|| self.text("TIERCE_TRACE").map(PathBuf::from)),
            log: log::dispatch(filter.as_deref())
                .ok_or_else(|| bad("TIERCE_LOG", &filter.unwrap_or_default(), log::EXPECTED))?,
        })
    }

    /// The ports of which rank 0 takes the first that is free. `is_held` says that the launcher itself
    /// listens on `MASTER_PORT`.
    pub fn root_ports(&self, options: &Options, is_held: bool) -> Result<Vec<u16>> {
        let own = self.port("TIERCE_PORT")?;
        let master = self.port("MASTER_PORT")?.unwrap_or(DEFAULT_PORT);
        match options.port.or(own) {
            Some(0) => Err(bad("the option for TIERCE_PORT", "0", "a port from 1 to 65535")),
            Some(port) => Ok(vec![port]),
            None if is_held => {
                let range = self.ports(options.ports.clone())?.unwrap_or(ports_beside(master));
                Ok(range.take(SPARE_PORTS.into()).collect())
            }
            None => Ok(vec![master]),
        }
    }

    /// Those of these variables that are set, as text for an identity.
    pub fn identity(&self, names: &[&str]) -> String {
        // Only `tierce run` gives all nodes the same count, and only where it restarts all ranks at once.
        // Each of torchrun's agents keeps its own.
        let is_shared = !self.switch("TIERCE_ELASTIC", None).unwrap_or(false);
        let names = names.iter().chain(is_shared.then_some(&"TIERCE_RESTART_COUNT"));
        let known = names.filter_map(|name| Some(format!("{name}={}", self.text(name)?)));
        known.collect::<Vec<_>>().join(" ")
    }
}

/// People give their jobs neighbouring ports, so these are far from the launcher's. They are also below
/// the ports that Linux lends to connections, and differ for any two launchers up to 4,000 apart.
fn ports_beside(master: u16) -> RangeInclusive<u16> {
    let first = 10_000 + master % 4000 * SPARE_PORTS;
    first..=first + SPARE_PORTS - 1
}

pub(crate) fn bad(name: &str, value: &str, expected: &str) -> Error {
    Error::invalid(format!("{name} is {value:?}: expected {expected}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        bootstrap::{Place, RootAddress},
        topology::Rank,
    };

    fn read(variables: &str) -> Result<(Place, Settings)> {
        let variables = variables.to_owned();
        let lookup = move |name: &str| {
            let mut pairs = variables.split(',').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        };
        let environment = Environment(Box::new(lookup), None);
        environment.nodes_to_join(&Options::default())?;
        Ok((environment.place(&Options::default())?, environment.settings(Options::default())?))
    }

    /// The hosts on which rank 0 may be, with spaces between, and its ports.
    fn root_of(place: &Place) -> (String, Vec<u16>) {
        let RootAddress::Master { hosts, ports } = &place.root_address else { panic!() };
        (hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "), ports.clone())
    }

    #[test]
    fn a_bad_variable_is_named_with_its_value() {
        for (variables, expected) in [
            ("RANK=1", "RANK is \"1\": expected 0, as WORLD_SIZE is not set"),
            ("RANK=2,WORLD_SIZE=2", "RANK is \"2\": expected a number from 0 to 1"),
            ("RANK=-1,WORLD_SIZE=2", "RANK is \"-1\""),
            ("WORLD_SIZE=0", "WORLD_SIZE is \"0\": expected a number from 1 to 16384"),
            ("WORLD_SIZE=2,MASTER_ADDR=a", "RANK is not set"),
            ("WORLD_SIZE=2,RANK=0,MASTER_ADDR=", "MASTER_ADDR is not set"),
            ("PMIX_RANK=0", "PMIX_RANK is set, so a launcher has started this process as a rank"),
            ("PMI_ID=1,MASTER_ADDR=a", "PMI_ID is set, so a launcher"),
            ("OMPI_COMM_WORLD_RANK=1", "OMPI_COMM_WORLD_RANK is set, so a launcher"),
            ("MASTER_ADDR=a:80", "MASTER_ADDR is \"a:80\""),
            ("MASTER_PORT=65536", "MASTER_PORT is \"65536\""),
            ("MASTER_PORT=0", "MASTER_PORT is \"0\""),
            ("TIERCE_WIRE=fp8", "TIERCE_WIRE is \"fp8\": expected exact, bf16, int8 or int8-all"),
            ("TIERCE_SITE_WIRE=fp8", "TIERCE_SITE_WIRE is \"fp8\": expected exact"),
            ("TIERCE_PORT=0", "TIERCE_PORT is \"0\""),
            ("TIERCE_TIMEOUT=nan", "TIERCE_TIMEOUT is \"nan\""),
            ("TIERCE_PEER_TIMEOUT=-3", "TIERCE_PEER_TIMEOUT is \"-3\""),
            ("TIERCE_IFACE=nosuch0", "TIERCE_IFACE is \"nosuch0\": expected"),
            ("TIERCE_ADDRESS=node7", "TIERCE_ADDRESS is \"node7\": expected the IP address"),
            ("TIERCE_ADDRESS=0.0.0.0", "TIERCE_ADDRESS is \"0.0.0.0\""),
            ("TIERCE_PORTS=9-3", "TIERCE_PORTS is \"9-3\": expected a first and a last port"),
            ("TIERCE_PORTS=0-3", "TIERCE_PORTS is \"0-3\""),
            ("TIERCE_ENCRYPT=maybe", "TIERCE_ENCRYPT is \"maybe\": expected 1 or 0"),
            ("TIERCE_ENCRYPT=True,TIERCE_TOKEN= ", "TIERCE_ENCRYPT needs a token"),
            ("TIERCE_ELASTIC=very", "TIERCE_ELASTIC is \"very\": expected 1 or 0"),
            ("TIERCE_JOIN=a:0", "TIERCE_JOIN is \"a:0\": expected 1 to 256 nodes"),
            ("TIERCE_JOIN=a b", "TIERCE_JOIN is \"a b\""),
            ("TIERCE_LOG=loud", "TIERCE_LOG is \"loud\": expected"),
        ] {
            let message = read(variables).err().unwrap().to_string();
            assert!(message.starts_with(expected), "{message}");
        }
    }

    #[test]
    fn each_launchers_variables_give_a_place() {
        const BATCH: &str = "SLURM_PROCID=0,SLURM_NTASKS=8,ENVIRONMENT=BATCH,MASTER_ADDR=m";
        for (variables, expected) in [
            ("OMPI_COMM_WORLD_RANK=1,OMPI_COMM_WORLD_SIZE=3,MASTER_ADDR=m", (1, 3, "m")),
            (
                "PMI_RANK=2,PMI_SIZE=3,MASTER_ADDR=m,SLURM_PROCID=1,SLURM_STEP_NUM_TASKS=2",
                (2, 3, "m"),
            ),
            (
                "SLURM_PROCID=5,SLURM_STEP_NUM_TASKS=6,SLURM_NTASKS=9,SLURM_STEP_NODELIST=n[07-09]",
                (5, 6, "n07 n08 n09"),
            ),
            (
                "RANK=3,WORLD_SIZE=4,MASTER_ADDR=m,SLURM_PROCID=1,SLURM_STEP_NUM_TASKS=2",
                (3, 4, "m"),
            ),
            (BATCH, (0, 1, "localhost")),
            ("PMIX_RANK=1,WORLD_SIZE=3,MASTER_ADDR=m", (1, 3, "m")),
            ("PMI_ID=2,PMI_PORT=m:1,WORLD_SIZE=3,MASTER_ADDR=m", (2, 3, "m")),
            ("PMIX_RANK=1,SLURM_PROCID=1,SLURM_STEP_NUM_TASKS=2,MASTER_ADDR=m", (1, 2, "m")),
            ("FLUX_TASK_RANK=1,FLUX_JOB_SIZE=2,MASTER_ADDR=fe80::1%eth0", (1, 2, "[fe80::1%eth0]")),
        ] {
            let (place, _) = read(variables).unwrap();
            assert_eq!((place.rank.0, place.world_size, &*root_of(&place).0), expected);
        }
        let inside_a_step =
            "PMI_RANK=2,PMI_SIZE=3,SLURM_PROCID=1,SLURM_STEP_NUM_TASKS=2,SLURM_STEP_NODELIST=n";
        assert!(read(inside_a_step).err().unwrap().to_string().contains("set MASTER_ADDR to"));
    }

    #[test]
    fn values_read_the_same_with_line_ends_and_in_any_case() {
        let variables = "RANK=1\r,WORLD_SIZE= 2,MASTER_ADDR=LocalHost\r,TIERCE_TIMEOUT=INF,\
                         TIERCE_LOG=Debug,TIERCE_IFACE=127.0.0.0/8";
        let (place, settings) = read(variables).unwrap();
        assert_eq!((place.rank, place.world_size, settings.timeout), (Rank(1), 2, FOR_EVER));
        assert_eq!(settings.cards, [IpAddr::from([127, 0, 0, 1])]);
        assert_eq!(root_of(&place), ("localhost".into(), vec![29500]));
    }

    #[test]
    fn rank_0_keeps_clear_of_the_ports_that_people_give_torchrun() {
        let ports = |more: &str| {
            let job = "RANK=0,WORLD_SIZE=2,MASTER_ADDR=m,TORCHELASTIC_USE_AGENT_STORE=True";
            root_of(&read(&format!("{job},{more}")).unwrap().0).1
        };
        assert_eq!(ports("MASTER_PORT=29500"), [16000, 16001, 16002, 16003]);
        assert_eq!(ports("MASTER_PORT=29501"), [16004, 16005, 16006, 16007]);
        assert_eq!(ports("MASTER_PORT=65535"), [16140, 16141, 16142, 16143]);
        assert_eq!(ports("TIERCE_PORTS=40000-40001"), [40000, 40001]);
        assert_eq!(ports("TIERCE_PORTS=40000-40001,TIERCE_PORT=7"), [7]);
    }
}
