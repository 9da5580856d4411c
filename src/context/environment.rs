//! The one place where the library reads variables. An empty one counts as unset.

use super::{Options, interface, log};
use crate::{
    control::Venue,
    element::Wire,
    error::{Error, Result},
    topology::{Host, MAX_RANKS, Rank},
};
use std::{ffi::OsString, net::IpAddr, time::Duration};

const DEFAULT_PORT: u16 = 29500;
/// Longer timeouts, infinity included, are cut to this, which no clock overflows on.
pub(super) const FOR_EVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// The options and the variables, merged and checked.
pub(super) struct Settings {
    pub interface: Option<IpAddr>,
    pub timeout: Duration,
    pub peer_timeout: Duration,
    pub token: String,
    pub wire: Wire,
    pub log: tracing::Dispatch,
}

type Lookup = dyn Fn(&str) -> Option<OsString>;

pub(super) struct Environment(Box<Lookup>);

impl Environment {
    pub fn of_process() -> Self {
        Self(Box::new(|name| std::env::var_os(name)))
    }

    fn text(&self, name: &str) -> Option<String> {
        Some(self.0(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn parsed<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let parse = |text: String| parse(&text).ok_or_else(|| bad(name, &text, expected));
        self.text(name).map(parse).transpose()
    }

    fn port(&self, name: &str) -> Result<Option<u16>> {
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

    pub fn settings(&self, options: Options) -> Result<Settings> {
        let iface = options.iface.or_else(|| self.text("TIERCE_IFACE"));
        let filter = options.log.or_else(|| self.text("TIERCE_LOG"));
        let wire = |text: &str| {
            Wire::ALL.into_iter().find(|wire| wire.to_string().eq_ignore_ascii_case(text))
        };
        Ok(Settings {
            interface: iface
                .map(|text| {
                    interface::find(&text).map_err(|expected| bad("TIERCE_IFACE", &text, &expected))
                })
                .transpose()?,
            timeout: self.timeout("TIERCE_TIMEOUT", options.timeout, 600)?,
            peer_timeout: self.timeout("TIERCE_PEER_TIMEOUT", options.peer_timeout, 30)?,
            token: options.token.or_else(|| self.text("TIERCE_TOKEN")).unwrap_or_default(),
            wire: match options.wire {
                Some(wire) => wire,
                None => {
                    self.parsed("TIERCE_WIRE", "exact, bf16 or int8", wire)?.unwrap_or_default()
                }
            },
            log: log::dispatch(filter.as_deref())
                .ok_or_else(|| bad("TIERCE_LOG", &filter.unwrap_or_default(), log::EXPECTED))?,
        })
    }

    /// This process's rank, the world's size, and where to find rank 0.
    pub fn placement(&self, port: Option<u16>) -> Result<(Rank, usize, Venue)> {
        let sizes = format!("a number from 1 to {MAX_RANKS}");
        let size = |text: &str| text.parse().ok().filter(|size| (1..=MAX_RANKS).contains(size));
        let size = self.parsed("WORLD_SIZE", &sizes, size)?;
        let world_size = size.unwrap_or(1);
        let ranks = match size {
            Some(size) => format!("a number from 0 to {}, as WORLD_SIZE is {size}", size - 1),
            None => "0, as WORLD_SIZE is not set".into(),
        };
        let rank = self
            .parsed("RANK", &ranks, |text| text.parse().ok().filter(|&rank| rank < world_size))?;
        let host =
            self.parsed("MASTER_ADDR", "a host's name or IP address, without a port", Host::parse)?;
        let required = |name| {
            Error::invalid(format!(
                "{name} is not set, but WORLD_SIZE is {world_size}: expected RANK, and rank 0's address in MASTER_ADDR"
            ))
        };
        let (rank, host) = match (rank, host) {
            _ if world_size == 1 => (0, Host::localhost()),
            (None, _) => return Err(required("RANK")),
            (_, None) => return Err(required("MASTER_ADDR")),
            (Some(rank), Some(host)) => (rank, host),
        };
        Ok((Rank(rank), world_size, Venue::Master(host, self.master_port(port)?)))
    }

    fn master_port(&self, option: Option<u16>) -> Result<u16> {
        let (own, master) =
            (self.port("TIERCE_PORT")?, self.port("MASTER_PORT")?.unwrap_or(DEFAULT_PORT));
        let held = self
            .text("TORCHELASTIC_USE_AGENT_STORE")
            .is_some_and(|text| text.eq_ignore_ascii_case("true"));
        match option.or(own) {
            Some(0) => Err(bad("the option for TIERCE_PORT", "0", "a port from 1 to 65535")),
            Some(port) => Ok(port),
            None if held => Ok(master.checked_add(1).unwrap_or(master - 1)),
            None => Ok(master),
        }
    }

    /// Tells this try at this job from others, as far as the launcher does.
    pub fn identity(&self) -> String {
        let names = ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"];
        let known = names.iter().filter_map(|name| Some(format!("{name}={}", self.text(name)?)));
        known.collect::<Vec<_>>().join(" ")
    }
}

fn bad(name: &str, value: &str, expected: &str) -> Error {
    Error::invalid(format!("{name} is {value:?}: expected {expected}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &'static str) -> Result<(Rank, usize, Venue, Settings)> {
        let environment = Environment(Box::new(move |name| {
            let mut pairs = variables.split(',').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        }));
        let (rank, world_size, venue) = environment.placement(None)?;
        Ok((rank, world_size, venue, environment.settings(Options::default())?))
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
            ("MASTER_ADDR=a:80", "MASTER_ADDR is \"a:80\""),
            ("MASTER_PORT=65536", "MASTER_PORT is \"65536\""),
            ("MASTER_PORT=0", "MASTER_PORT is \"0\""),
            ("TIERCE_WIRE=fp8", "TIERCE_WIRE is \"fp8\": expected exact, bf16 or int8"),
            ("TIERCE_PORT=0", "TIERCE_PORT is \"0\""),
            ("TIERCE_TIMEOUT=nan", "TIERCE_TIMEOUT is \"nan\""),
            ("TIERCE_PEER_TIMEOUT=-3", "TIERCE_PEER_TIMEOUT is \"-3\""),
            ("TIERCE_IFACE=nosuch0", "TIERCE_IFACE is \"nosuch0\": expected"),
            ("TIERCE_LOG=loud", "TIERCE_LOG is \"loud\": expected"),
        ] {
            let message = read(variables).err().unwrap().to_string();
            assert!(message.starts_with(expected), "{message}");
        }
    }

    #[test]
    fn values_read_the_same_with_line_ends_and_in_any_case() {
        let variables = "RANK=1\r,WORLD_SIZE= 2,MASTER_ADDR=LocalHost\r,TIERCE_TIMEOUT=INF,\
                         TIERCE_LOG=Debug,TIERCE_IFACE=127.0.0.0/8,TORCHELASTIC_USE_AGENT_STORE=True";
        let (rank, world_size, venue, settings) = read(variables).unwrap();
        assert_eq!((rank, world_size, settings.timeout), (Rank(1), 2, FOR_EVER));
        assert_eq!(settings.interface, Some([127, 0, 0, 1].into()));
        assert!(matches!(venue, Venue::Master(host, 29501) if host == Host::localhost()));
    }
}
