//! `--stats`.

use std::fs::File;
use std::path::Path;

use forebay_engine::{Engine, plan};
use forebay_experts::Counts;
use forebay_program::Program;
use serde_json::json;

use super::{Common, Failure};
use crate::Plan;

/// Where statistics go, if anywhere.
pub struct Stats<'a>(Option<&'a Path>);

impl<'a> Stats<'a> {
    /// Finds out before the work whether the file can be written.
    pub fn open(common: &'a Common) -> Result<Self, Failure> {
        if let Some(path) = &common.stats {
            File::options().append(true).create(true).open(path).map_err(Failure::file("write", path))?;
        }
        Ok(Self(common.stats.as_deref()))
    }

    /// Writes them whether the work succeeded or not. Its failure comes first.
    pub fn conclude(self, engine: &Engine, work: Result<(), Failure>) -> Result<(), Failure> {
        work.and(self.write(
            engine.program(),
            engine.plan(),
            engine.device_name(),
            engine.counts(),
            engine.bytes_read(),
        ))
    }

    pub fn write_planned(self, plan: &Plan) -> Result<(), Failure> {
        self.write(&plan.program, &plan.plan, "cpu", Counts::default(), 0)
    }

    fn write(
        self,
        program: &Program,
        plan: &plan::Plan,
        device: &str,
        counts: Counts,
        read: u64,
    ) -> Result<(), Failure> {
        let Some(path) = self.0 else { return Ok(()) };
        let stats = json!({
            "devices": [{
                "name": device,
                "layers": program.layers.len(),
                "slots": plan.slots,
                "hits": counts.hits,
                "misses": counts.misses,
            }],
            "disk_bytes": read,
            "peak_resident_bytes": forebay_host::peak_resident(),
        });
        std::fs::write(path, format!("{stats:#}\n")).map_err(Failure::file("write", path))
    }
}
