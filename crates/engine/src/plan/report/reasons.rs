//! Why a plan is as it is.

use super::super::{DEFAULT_CONTEXT, Plan, Split, VramPlan};

/// Those that hold for all stages.
pub fn common(split: &Split) -> Vec<String> {
    let settings = &split.settings;
    let budget = match settings.ram {
        Some(_) => "The budget is what --ram says.",
        None => {
            "The budget is the memory that this process can have now, less a small margin. --ram sets it."
        }
    };
    let context = match settings.context {
        Some(_) => "The context is what was asked for.",
        None if split.context == DEFAULT_CONTEXT => "The context is the default. --context sets it.",
        None if split.context == split.program.max_context => "The context is the model's longest.",
        None => "The context is below the default, to leave memory for experts. --context sets it.",
    };
    let chunk = match settings.chunk {
        Some(_) => "The chunk is what --chunk says, within the context.",
        None if split.stages.len() > 1 => {
            "The chunk is as long as all devices have room and use for. --chunk sets it."
        }
        None if split.plans().any(|plan| plan.vram.as_ref().is_some_and(|vram| !vram.settled)) => {
            "The chunk is as long as memory allows, since each one uploads nearly every miss. --chunk sets it."
        }
        None if split.plans().all(Plan::is_resident) => "A longer chunk would save no reads.",
        None => "The chunk is long, since each one reads nearly every expert. --chunk sets it.",
    };
    let mut reasons = vec![budget, context, chunk];
    if !split.plans().all(Plan::holds_all_experts) {
        reasons.push(
            "The bytes from disk take experts to be equally likely. Real routing repeats, as the estimate assumes.",
        );
    }
    reasons.into_iter().map(String::from).collect()
}

/// Those of one stage's caches.
pub fn own(plan: &Plan) -> Vec<String> {
    let (settings, borrowed) = (&plan.settings, plan.most_borrowed());
    let cache = match settings.slots {
        _ if plan.experts == 0 => "These layers have no routed experts.",
        _ if plan.vram.as_ref().is_some_and(|vram| vram.settled) => {
            "Every expert fits in VRAM, so all are loaded at the start, through a few slots of RAM."
        }
        _ if plan.vram.as_ref().is_some_and(|vram| vram.card.unified) => {
            "The GPU's slots are the one cache. Misses are read from disk through a few slots of RAM."
        }
        _ if plan.holds_all_experts() => "Every expert fits, so each is read once, through the page cache.",
        Some(slots) if slots == plan.slots => {
            "--ram-slots limits the cache. Misses are read directly from disk."
        }
        _ => "The cache has all the memory that is left. Misses are read directly from disk.",
    };
    let of_vram = plan.vram.iter().flat_map(|vram| vram_reasons(plan, vram));
    let loan =
        (borrowed > 0).then(|| format!("A full chunk borrows the {borrowed} coldest slots for its scratch."));
    of_vram.chain([cache]).map(String::from).chain(loan).collect()
}

fn vram_reasons(plan: &Plan, vram: &VramPlan) -> Vec<&'static str> {
    let settings = &plan.settings;
    let mut reasons = vec![match settings.vram {
        _ if vram.card.aside > 0 => {
            "The GPU uses the RAM that firmware has set aside for it, and then the host's budget."
        }
        _ if vram.card.unified => "The GPU's memory is the host's, so that budget covers both.",
        Some(_) => "The budget in VRAM is what --vram says.",
        None => "The budget in VRAM is what is free now, less a margin. --vram sets it.",
    }];
    if vram.settled {
        return reasons;
    }
    reasons.push(match settings.vram_slots {
        Some(slots) if slots == vram.slots => "--vram-slots limits the cache in VRAM.",
        _ => "The cache in VRAM has all that is left there.",
    });
    if !vram.card.unified {
        reasons.push(match settings.cpu_share {
            Some(0.0) => "Its misses are all uploaded.",
            Some(_) => "Its misses are uploaded or computed on the CPU, as --cpu-share says.",
            None => "Its misses are uploaded or computed on the CPU, by their measured speeds.",
        });
        if !plan.holds_all_experts() {
            reasons.push("RAM cannot hold every expert, so it holds other ones than VRAM does.");
        }
    }
    if vram.pinned_slots < plan.slots {
        reasons.push("--pinned leaves some slots of RAM unpinned, and uploads from those are slower.");
    }
    reasons
}
