//! Measures the ring's links, one at a time.

use std::time::{Duration, Instant};
use tierce::{HeterParallelContext, Result};

const ROUND_TRIPS: usize = 21;
const MOST_BYTES: usize = 32 << 20;
const TIME_ON_A_LINK: Duration = Duration::from_millis(300);
/// A link is slow below this share of the best. Links of one kind can differ by half.
const SLOW: f64 = 0.4;

/// The round trip in seconds, and the rate in bits a second. Every rank calls it, and gets them.
pub fn measure(ctx: &HeterParallelContext, from: usize, to: usize) -> Result<[f64; 2]> {
    let mut found = [0.0; 2];
    if ctx.rank() == from {
        let data = vec![1u8; MOST_BYTES];
        let start = Instant::now();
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
        // Sizes grow, and only the last few count, since a link may let a short burst through.
        let mut bytes = 256 << 10;
        let mut rates = Vec::new();
        while rates.len() < 4 || start.elapsed() < TIME_ON_A_LINK {
            let took = trip(bytes)?;
            rates.push(8.0 * bytes as f64 / took);
            bytes = if took < TIME_ON_A_LINK.as_secs_f64() / 4.0 {
                MOST_BYTES.min(4 * bytes)
            } else {
                bytes
            };
        }
        found = [trips[ROUND_TRIPS / 2], rates.into_iter().rev().take(3).fold(0.0, f64::max)];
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
    ctx.broadcast(&mut found, from).map(|()| found)
}

/// Each with its remedy.
pub fn problems(rates: &[(String, f64)]) -> Vec<(String, &'static str)> {
    let best = rates.iter().map(|link| link.1).fold(0.0, f64::max);
    let describe = |(name, rate): &(String, f64)| {
        let problem = format!(
            "the link {name} is slow, at {:.0}% of the best, and holds up the whole ring",
            100.0 * rate / best
        );
        (
            problem,
            "check its cable, port and rate limits, or choose a faster interface with TIERCE_IFACE",
        )
    };
    rates.iter().filter(|link| link.1 < SLOW * best).map(describe).collect()
}
