//! `--stats`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use forebay_engine::{Engine, plan};
use forebay_experts::Counts;
use forebay_program::Program;
use serde_json::{Value, json};

use super::{Common, Failure, is_stream};
use crate::Plan;

/// Where statistics are yet to go. A command that ends before it has a device lists none.
pub struct Stats<'a>(Option<(File, &'a Path)>);

fn device(name: &str, program: &Program, plan: &plan::Plan, counts: Counts) -> Value {
    let Counts { hits, misses } = counts;
    json!({ "name": name, "layers": program.layers.len(), "slots": plan.slots, "hits": hits, "misses": misses })
}

impl<'a> Stats<'a> {
    /// Opens the file before the work, so that a bad path costs none.
    pub fn open(common: &'a Common) -> Result<Self, Failure> {
        let Some(path) = &common.stats else { return Ok(Self(None)) };
        let file = if is_stream(path) { File::options().append(true).open(path) } else { File::create(path) };
        Ok(Self(Some((file.map_err(Failure::file("write", path))?, path))))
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
        let Some((mut file, path)) = self.0.take() else { return Ok(()) };
        let peak = forebay_host::peak_resident();
        let stats = json!({ "devices": devices, "disk_bytes": disk_bytes, "peak_resident_bytes": peak });
        file.write_all(format!("{stats:#}\n").as_bytes()).map_err(Failure::file("write", path))
    }
}

impl Drop for Stats<'_> {
    fn drop(&mut self) {
        // Whatever ended the command early is the failure to report.
        let _ = self.write(&[], 0);
    }
}
