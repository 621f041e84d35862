//! `--stats`.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::Path;
use std::time::Duration;

use forebay_engine::plan::StagePlan;
use forebay_engine::{Engine, Stage};
use forebay_experts::{Counts, Traffic};
use serde_json::{Value, json};

use super::{Common, Failure, create, is_stream};
use crate::Plan;

/// Where statistics go.
pub struct Stats<'a>(Option<(File, &'a Path)>);

/// What a run has done. The default is for one that was only planned.
#[derive(Default)]
struct Figures {
    ram: Counts,
    disk_bytes: u64,
    disk_stalled: Duration,
    vram: Traffic,
}

/// The device with its own cache's counts, and then each tier. Bytes and stalls are those of filling it.
fn device(StagePlan { portion, plan }: &StagePlan, figures: &Figures) -> Value {
    let Figures { ram, disk_bytes, disk_stalled, vram } = figures;
    let tier = |slots: usize, Counts { hits, misses }: Counts, bytes: u64, stalled: Duration| {
        json!({
            "slots": slots,
            "hits": hits,
            "misses": misses,
            "bytes_moved": bytes,
            "stalled_seconds": stalled.as_secs_f64(),
        })
    };
    let mut tiers = json!({ "ram": tier(plan.slots, *ram, *disk_bytes, *disk_stalled) });
    let (slots, Counts { hits, misses }) = match &plan.vram {
        None => (plan.slots, *ram),
        Some(card) => {
            tiers["ram"]["pinned_bytes"] = (card.staging + vram.pinned_bytes).into();
            tiers["vram"] = tier(card.slots, vram.counts, vram.uploaded_bytes, vram.stalled);
            tiers["vram"]["cpu_experts"] = vram.cpu_experts.into();
            tiers["vram"]["cpu_seconds"] = vram.cpu_time.as_secs_f64().into();
            (card.slots, vram.counts)
        }
    };
    let (name, layers) = (plan.device_name(), portion.layers.len());
    json!({ "name": name, "layers": layers, "slots": slots, "hits": hits, "misses": misses, "tiers": tiers })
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
        let figures = |stage: &Stage| Figures {
            ram: stage.counts(),
            disk_bytes: stage.bytes_read(),
            disk_stalled: stage.stalled(),
            vram: stage.traffic().unwrap_or_default(),
        };
        let devices =
            engine.plan().stages.iter().zip(engine.stages()).map(|(it, stage)| device(it, &figures(stage)));
        work.and(self.write(&devices.collect::<Vec<_>>(), engine.bytes_read()))
    }

    pub fn write_planned(mut self, plan: &Plan) -> Result<(), Failure> {
        self.write(&Vec::from_iter(plan.plan.stages.iter().map(|it| device(it, &Figures::default()))), 0)
    }

    /// For work that no one engine did.
    pub fn write_peak(mut self) -> Result<(), Failure> {
        self.write(&[], 0)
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
