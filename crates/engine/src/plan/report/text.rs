//! A report as `forebay plan` prints it.

use std::fmt;

use super::{Experts, Report, Usage, VramBytes, size};

impl Experts {
    fn line(&self) -> String {
        format!("expert cache: {} of {} experts, {} each", self.slots, self.total, size(self.slot_bytes))
    }
}

fn section(f: &mut fmt::Formatter<'_>, title: &str, lines: &[(usize, &str)]) -> fmt::Result {
    writeln!(f, "\n{title}")?;
    lines.iter().try_for_each(|(bytes, what)| writeln!(f, "{:>12}  {what}", size(*bytes)))
}

fn within(place: &str, peak: usize, budget: usize) -> String {
    format!("In {place}: at most {}, of a budget of {}", size(peak), size(budget))
}

impl Usage {
    /// Of one stage.
    fn memory(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const WEIGHTS: &str = "weights that every token uses";
        let ram = &self.ram_bytes;
        let (cache, scratch) = (self.experts.line(), ram.fixed.scratch + ram.prefill_scratch);
        let (cache, process) = ((ram.expert_cache, &*cache), (ram.fixed.process, "the process itself"));
        let title = within("RAM", self.peak_bytes, self.budget_bytes);
        if let Some(vram) = &self.vram {
            let VramBytes { fixed, expert_cache, prefill_scratch } = vram.bytes;
            let lines = [
                (fixed.weights, WEIGHTS),
                (expert_cache, &vram.experts.line()),
                (fixed.state, "state"),
                (fixed.scratch + prefill_scratch, "scratch"),
                (fixed.overhead, "the driver and the kernels"),
            ];
            section(f, &within("VRAM", vram.peak_bytes, vram.budget_bytes), &lines)?;
            let mut lines = vec![
                cache,
                (ram.fixed.weights, "weights on their way"),
                (scratch, "staging and scratch"),
                process,
            ];
            lines.extend((ram.fixed.state > 0).then_some((ram.fixed.state, "the prefix cache")));
            lines.extend(vram.unified.then_some((vram.in_ram, "of what is in VRAM")));
            section(f, &format!("{title}; up to {} is page-locked", size(vram.pinned_bytes)), &lines)?;
        } else {
            let state = (ram.fixed.state, "state");
            section(f, &title, &[(ram.fixed.weights, WEIGHTS), cache, state, (scratch, "scratch"), process])?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { architecture, layers, device, precision, threads, context, chunk, usage, .. } = self;
        let Usage { disk_bytes: disk, bytes_per_token: token, .. } = usage;
        let model =
            |usage: &Usage| usage.vram.as_ref().map(|it| format!(" ({})", it.model)).unwrap_or_default();
        let alone = if self.stages.is_empty() { model(usage) } else { String::new() };
        writeln!(f, "{architecture}, {layers} layers, on {device}{alone} with {threads} threads")?;
        writeln!(f, "Precision {precision}, context {context}, chunk {chunk}")?;
        writeln!(
            f,
            "{} gives this map of layers to devices. Another may change the logits' low bits.",
            self.flags
        )?;
        if self.stages.is_empty() {
            usage.memory(f)?;
        } else {
            for stage in &self.stages {
                writeln!(f, "\n== {}{}, {}", stage.device, model(&stage.usage), stage.description)?;
                stage.usage.memory(f)?;
            }
            writeln!(f, "\n== All devices\n\n{}", within("RAM", usage.peak_bytes, usage.budget_bytes))?;
        }
        section(f, "On disk", &[(disk.experts, "routed experts"), (disk.tables, "tables, read by row")])?;
        let mut costs = Vec::from_iter(token.vram.map(|bytes| (bytes, "read from VRAM")));
        costs.extend([
            (token.ram, "read from RAM"),
            (token.disk, "read from disk"),
            (token.state, "of state added"),
        ]);
        section(f, "A decoded token costs", &costs)?;
        writeln!(f, "\n{}", usage.estimated_decode.headline())?;
        if self.stages.is_empty() {
            usage.estimated_decode.write_parts(f, "")?;
        }
        for stage in &self.stages {
            stage.usage.estimated_decode.write_parts(f, &format!("{}: ", stage.device))?;
        }
        write!(f, "\nWhy")?;
        self.reasons.iter().try_for_each(|reason| write!(f, "\n  {reason}"))
    }
}
