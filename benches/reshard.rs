//! Reshards 512 dimensions of weights and momentum from 8 ranks to 6, in turns with `cp -r` and
//! `sync`. Usage: `reshard FOLDER [CLASSES]`. The folder needs room for twice 4 KiB a class.

#[expect(dead_code)]
mod common;

use std::{
    error::Error,
    fs::{self, File},
    io::Write,
    path::Path,
    process::Command,
    time::Instant,
};
use tierce::Resharding;

const DIMENSIONS: usize = 512;
const ROUNDS: usize = 3;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

fn make(source: &Path, classes: usize) -> Outcome {
    fs::create_dir(source)?;
    let columns = classes / 8;
    let meta = source.join("meta.json");
    let classes = 8 * columns;
    fs::write(
        meta,
        format!(r#"{{"pretrain_nranks": 8, "emb_dim": {DIMENSIONS}, "num_classes": {classes}}}"#),
    )?;
    let mut message = vec![8, 5];
    for size in [DIMENSIONS, columns] {
        prost::encoding::uint64::encode(2, &(size as u64), &mut message);
    }
    let mut row = vec![0; 4 * columns];
    for (rank, ending) in (0..8).flat_map(|rank| [(rank, "w_0"), (rank, "w_0_velocity_0")]) {
        let mut file = File::create(source.join(format!("dist@softmax@rank@{rank:05}.{ending}")))?;
        file.write_all(&[&[0; 16][..], &(message.len() as u32).to_le_bytes(), &message].concat())?;
        for _ in 0..DIMENSIONS {
            fastrand::fill(&mut row);
            file.write_all(&row)?;
        }
    }
    Ok(())
}

fn run(command: &mut Command) -> Outcome {
    if command.status()?.success() { Ok(()) } else { Err(format!("{command:?} failed").into()) }
}

fn main() -> Outcome {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let folder = tempfile::tempdir_in(arguments.first().ok_or("usage: reshard FOLDER [CLASSES]")?)?;
    let classes = arguments.get(1).map_or(Ok(2_000_000), |count| count.parse())?;
    let [source, target] = ["source", "target"].map(|name| folder.path().join(name));
    make(&source, classes)?;
    let time = |work: &dyn Fn() -> Outcome| -> Outcome<f64> {
        run(&mut Command::new("sync"))?;
        let start = Instant::now();
        work().and(run(&mut Command::new("sync")))?;
        let seconds = start.elapsed().as_secs_f64();
        fs::remove_dir_all(&target).map(|()| seconds).map_err(Into::into)
    };
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        times[0].push(time(&|| run(Command::new("cp").arg("-r").args([&source, &target])))?);
        times[1].push(time(&|| Ok(Resharding::new(&source, &target, 6)?.run()?))?);
    }
    println!("cp {:.2?} s, reshard {:.2?} s", times[0], times[1]);
    let [copy, reshard] = times.map(|mut each| {
        each.sort_by(f64::total_cmp);
        each[ROUNDS / 2]
    });
    println!(
        "{:.2} times as long, with a peak of {} MiB",
        reshard / copy,
        common::peak_kib() >> 10
    );
    Ok(())
}
