//! `forebay logits`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::ops::ControlFlow;
use std::path::Path;

use forebay_engine::{Engine, Feed, Logits, Observer};

use super::{Failure, Progress, Stats, args, load, open, read_text};
use crate::model::Workload;

pub fn run(arguments: &args::Logits) -> Result<(), Failure> {
    let args::Logits { common, tokens, out } = arguments;
    let (stats, ids) = (Stats::open(common)?, read_ids(tokens)?);
    let plan = open(common)?.plan_for(&common.options(), Workload::Logits)?;
    plan.admit(&ids)?;

    // An earlier result stays whole until the new one is. A link or a device is written through.
    let replace = fs::symlink_metadata(out).map_or(true, |existing| existing.is_file());
    let draft = if replace {
        out.with_added_extension(format!("{}.partial", std::process::id()))
    } else {
        out.clone()
    };
    let file = File::create(&draft).map_err(Failure::file("write", out))?;
    let result = load(plan).and_then(|mut engine| {
        let written = write(&mut engine, &ids, file, out);
        let renamed = written.and_then(|()| {
            if replace { fs::rename(&draft, out) } else { Ok(()) }.map_err(Failure::file("write", out))
        });
        stats.conclude(&engine, renamed)
    });
    if result.is_err() && replace {
        // The first failure is the one to report.
        let _ = fs::remove_file(&draft);
    }
    result
}

fn read_ids(path: &Path) -> Result<Vec<u32>, Failure> {
    let refuse = |problem: &dyn std::fmt::Display| {
        Failure::Input(format!(
            "{}: {problem}; give a JSON array of token ids, such as [1, 2, 3]",
            path.display()
        ))
    };
    let ids: Vec<u32> =
        serde_json::from_str(&read_text(File::open(path), path)?).map_err(|error| refuse(&error))?;
    if ids.is_empty() { Err(refuse(&"the array is empty")) } else { Ok(ids) }
}

/// Streams rows to a file, so that they never all lie in memory.
struct Rows {
    file: BufWriter<File>,
    result: io::Result<()>,
    progress: Progress,
}

impl Observer for Rows {
    fn logits(&mut self, _: usize, row: &[f32]) -> ControlFlow<()> {
        self.result = self.file.write_all(bytemuck::cast_slice(row));
        if self.result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    fn progress(&mut self, share: f64) -> ControlFlow<()> {
        self.progress.show(share, format_args!("computing logits"));
        ControlFlow::Continue(())
    }
}

/// Version 1.0 of NumPy's format, padded so that the data begins at byte 128.
fn npy_header(rows: usize, cols: usize) -> Vec<u8> {
    let fields = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {cols}), }}");
    [b"\x93NUMPY\x01\x00\x76\x00", format!("{fields:117}\n").as_bytes()].concat()
}

fn write(engine: &mut Engine, ids: &[u32], file: File, name: &Path) -> Result<(), Failure> {
    let mut rows = Rows { file: BufWriter::new(file), result: Ok(()), progress: Progress::default() };
    rows.file
        .write_all(&npy_header(ids.len(), engine.program().vocab))
        .map_err(Failure::file("write", name))?;
    let sequence = &mut engine.start()?;
    let computed = engine.run(&mut [Feed { sequence, tokens: ids, logits: Logits::All }], &mut rows);
    rows.result.and_then(|()| rows.file.flush()).map_err(Failure::file("write", name))?;
    Ok(computed?)
}
