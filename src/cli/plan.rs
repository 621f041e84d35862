//! `forebay plan`.

use super::args::Common;
use super::{Failure, Stats, console, print, print_json};
use crate::Model;

#[derive(serde::Serialize)]
struct Planned {
    #[serde(flatten)]
    report: forebay_engine::plan::Report,
    /// Whether some tensors were sized from the configuration.
    estimate: bool,
    /// Why the model cannot run yet.
    missing: Option<String>,
}

pub fn run(common: &Common, json: bool) -> Result<(), Failure> {
    let stats = Stats::open(common)?;
    let model = Model::survey(&common.model)?;
    let missing = model.checkpoint.gap().map(ToString::to_string);
    let estimate = model.checkpoint.lacks_headers();
    let basis = if estimate {
        "An estimate, since weights are missing: tensors without a header are sized from config.json."
    } else {
        "The weights are missing, but their headers are all here."
    };
    let plan = model.plan(&common.options()).inspect_err(|_| {
        if estimate {
            console::say(basis);
        }
    })?;
    stats.write_planned(&plan)?;
    if json {
        return print_json(&Planned { report: plan.report(), estimate, missing });
    }
    if let Some(missing) = missing {
        print(&format!("{basis}\nThe model cannot run yet: {missing}.\n"))?;
    }
    print(&plan.to_string())
}
