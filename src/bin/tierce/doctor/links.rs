//! Measures links between nodes, one at a time.

use std::{
    fmt,
    time::{Duration, Instant},
};
use tierce::{HeterParallelContext, Result, diagnosis};

const ROUND_TRIPS: usize = 21;
const MOST_BYTES: usize = 32 << 20;
/// A link is measured for this long, and for this many round trips, so that it can find its flows.
const TIME_ON_A_LINK: Duration = Duration::from_millis(500);
const TRIPS_ON_A_LINK: f64 = 100.0;
/// A link is slow below this share of the best. Links of one kind can differ by half.
const SLOW: f64 = 0.4;

#[derive(Clone, Copy)]
pub struct Measurement {
    /// In seconds.
    round_trip: f64,
    /// In bits a second.
    pub rate: f64,
    flows: f64,
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { round_trip, rate, flows } = *self;
        let plural = if flows == 1.0 { "" } else { "s" };
        write!(
            f,
            "{:.2} Gbit/s on {flows} flow{plural}, round trip {:.0} us",
            rate / 1e9,
            round_trip * 1e6
        )
    }
}

/// Every rank calls it, and gets the result.
pub fn measure(ctx: &HeterParallelContext, from: usize, to: usize) -> Result<Measurement> {
    let mut found = [0.0; 3];
    if ctx.rank() == from {
        let data = vec![1u8; MOST_BYTES];
        let trip = |bytes: usize| {
            let start = Instant::now();
            ctx.send(&data[..bytes], to)?;
            if bytes > 1 {
                ctx.recv(&mut [0u8], to)?;
            }
            Ok(start.elapsed().as_secs_f64())
        };
        let mut trips = (0..ROUND_TRIPS).map(|_| trip(1)).collect::<Result<Vec<_>>>()?;
        trips.sort_by(f64::total_cmp);
        let round_trip = trips[ROUND_TRIPS / 2];
        let period = TIME_ON_A_LINK.max(Duration::from_secs_f64(TRIPS_ON_A_LINK * round_trip));
        let start = Instant::now();
        // Sizes grow, and only the last few count, since a link may let a short burst through.
        let mut bytes = 256 << 10;
        let mut rates = Vec::new();
        while rates.len() < 4 || start.elapsed() < period {
            let took = trip(bytes)?;
            // A message waits one round trip for its receiver, and its answer takes another.
            rates.push(8.0 * bytes as f64 / (took - 2.0 * round_trip).max(took / 2.0));
            bytes =
                if took < period.as_secs_f64() / 8.0 { MOST_BYTES.min(4 * bytes) } else { bytes };
        }
        let rate = rates.into_iter().rev().take(3).fold(0.0, f64::max);
        found = [round_trip, rate, diagnosis::flows(ctx, to) as f64];
        ctx.send::<u8>(&[], to)?;
    } else if ctx.rank() == to {
        let mut data = vec![1u8; MOST_BYTES];
        loop {
            let bytes = ctx.probe(from, 0, Duration::MAX)?.map_or(0, |envelope| envelope.len);
            ctx.recv(&mut data[..bytes], from)?;
            match bytes {
                0 => break,
                1 => {}
                _ => ctx.send(&[0u8], from)?,
            }
        }
    }
    let [round_trip, rate, flows] = share(ctx, found, from)?;
    Ok(Measurement { round_trip, rate, flows })
}

/// Gives every rank what `from` has found, by way of rank 0. A far link takes so long to measure that a
/// broadcast would warn and then time out, so the other ranks wait in a probe, which does neither.
fn share(ctx: &HeterParallelContext, mut found: [f64; 3], from: usize) -> Result<[f64; 3]> {
    if ctx.rank() == from && from != 0 {
        ctx.send(&found, 0)?;
    }
    let sender = if ctx.rank() == 0 { from } else { 0 };
    if sender != ctx.rank() {
        ctx.probe(sender, 0, Duration::MAX)?;
        ctx.recv(&mut found, sender)?;
    }
    if ctx.rank() == 0 {
        let sends: Vec<_> = (1..ctx.world_size()).map(|to| ctx.start_send(found, to)).collect();
        for send in sends {
            send.wait()?;
        }
    }
    Ok(found)
}

/// Among links of one kind, each with its remedy.
pub fn problems(rates: &[(String, f64)]) -> Vec<(String, &'static str)> {
    let best = rates.iter().map(|link| link.1).fold(0.0, f64::max);
    let describe = |(name, rate): &(String, f64)| {
        let problem = format!(
            "the link {name} is slow, at {:.0}% of the best, and holds up every call",
            100.0 * rate / best
        );
        (
            problem,
            "check its cable, port and rate limits, or choose a faster interface with TIERCE_IFACE",
        )
    };
    rates.iter().filter(|link| link.1 < SLOW * best).map(describe).collect()
}
