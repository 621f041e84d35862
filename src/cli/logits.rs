//! `forebay logits`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use forebay_engine::plan::DEFAULT_CONTEXT;
use forebay_engine::{Engine, Feed, Logits, Observer};

use super::{Failure, Preload, Progress, Stats, args, create, interrupt, is_stream, load, open, read_text};
use crate::model::Workload;

/// Several times the ids of the longest context.
const LONGEST_LIST: u64 = 64 << 20;

pub fn run(arguments: &args::Logits) -> Result<(), Failure> {
    let args::Logits { common, tokens, out } = arguments;
    let (stats, ids, mut options) = (Stats::open(common)?, read_ids(tokens)?, common.options());
    options.context = options.context.or(NonZeroUsize::new(ids.len().min(DEFAULT_CONTEXT)));
    let plan = open(common)?.plan_for(&options, Workload::Logits)?;
    plan.admit(&ids)?;

    let unwritable = |cause| Failure::file("write", out)(cause);
    let (path, draft) = destination(out).map_err(unwritable)?;
    let mut engine = load(plan, Preload::None)?;
    let file = create(draft.as_ref().unwrap_or(&path)).map_err(unwritable);
    let mut result = file.and_then(|file| write(&mut engine, &ids, file, out));
    if let Some(draft) = draft {
        result = result.and_then(|()| fs::rename(&draft, path).map_err(unwritable));
        // After a failure, that failure is the one to report. After a success, the draft is gone.
        let _ = fs::remove_file(&draft);
    }
    stats.conclude(&engine, result)
}

/// Where the result goes, and for a file the draft that replaces it once it is whole.
fn destination(out: &Path) -> io::Result<(PathBuf, Option<PathBuf>)> {
    let path = match fs::metadata(out) {
        Ok(existing) if existing.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
        Ok(existing) if !existing.is_file() || is_stream(out) => return Ok((out.to_owned(), None)),
        Ok(_) => fs::canonicalize(out)?,
        Err(_) => out.to_owned(),
    };
    let draft = path.with_added_extension(format!("{}.partial", std::process::id()));
    File::create(&draft).and_then(|_| fs::remove_file(&draft))?;
    Ok((path, Some(draft)))
}

fn read_ids(path: &Path) -> Result<Vec<u32>, Failure> {
    let refuse = |problem: &dyn std::fmt::Display| {
        Failure::Input(format!(
            "{}: {problem}; give a JSON array of token ids, such as [1, 2, 3]",
            path.display()
        ))
    };
    let ids: Vec<u32> = serde_json::from_str(&read_text(File::open(path), path, LONGEST_LIST)?)
        .map_err(|error| refuse(&error))?;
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
        interrupt::check()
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
