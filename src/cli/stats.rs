//! `--stats`.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::Path;

use forebay_engine::{Engine, plan};
use forebay_experts::Counts;
use forebay_program::Program;
use serde_json::{Value, json};

use super::{Common, Failure, create, is_stream};
use crate::Plan;

/// Where statistics go.
pub struct Stats<'a>(Option<(File, &'a Path)>);

fn device(name: &str, program: &Program, plan: &plan::Plan, counts: Counts) -> Value {
    let Counts { hits, misses } = counts;
    json!({ "name": name, "layers": program.layers.len(), "slots": plan.slots, "hits": hits, "misses": misses })
}

/// Whether what is written can be replaced later.
fn rewritable(file: &File, path: &Path) -> io::Result<bool> {
    Ok(!is_stream(path) && file.metadata()?.is_file())
}

impl<'a> Stats<'a> {
    /// Opens the file before the work, so that a bad path costs none. However the command then
    /// ends, a file holds JSON: without devices, if none was loaded.
    pub fn open(common: &'a Common) -> Result<Self, Failure> {
        let Some(path) = &common.stats else { return Ok(Self(None)) };
        let file = create(path).map_err(Failure::file("write", path))?;
        let rewritable = rewritable(&file, path).map_err(Failure::file("write", path))?;
        let mut stats = Self(Some((file, path)));
        if rewritable {
            stats.write(&[], 0)?;
        }
        Ok(stats)
    }

    /// Writes them whether the work succeeded or not. Its failure comes first.
    pub fn conclude(mut self, engine: &Engine, work: Result<(), Failure>) -> Result<(), Failure> {
        let device = device(engine.device_name(), engine.program(), engine.plan(), engine.counts());
        work.and(self.write(&[device], engine.bytes_read()))
    }

    pub fn write_planned(mut self, plan: &Plan) -> Result<(), Failure> {
        self.write(&[device("cpu", &plan.program, &plan.plan, Counts::default())], 0)
    }

    fn write(&mut self, devices: &[Value], disk_bytes: u64) -> Result<(), Failure> {
        let Some((file, path)) = &mut self.0 else { return Ok(()) };
        let peak = forebay_host::peak_resident();
        let stats = json!({ "devices": devices, "disk_bytes": disk_bytes, "peak_resident_bytes": peak });
        let mut write = || {
            if rewritable(file, path)? {
                file.set_len(0).and_then(|()| file.rewind())?;
            }
            file.write_all(format!("{stats:#}\n").as_bytes())
        };
        write().map_err(Failure::file("write", path))
    }
}
