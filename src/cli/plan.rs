//! `forebay plan`.

use bytesize::ByteSize;
use forebay_hub::Download;
use serde_json::{Value, json};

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
    /// What is still on the hub.
    download: Option<Value>,
}

fn download_json(download: Download) -> Value {
    json!({
        "total_bytes": download.total,
        "needed_bytes": download.needed,
        "free_bytes": download.free,
        "fits": download.fits(),
        "folder": download.cache.to_string_lossy(),
    })
}

fn download_text(download: &Download) -> String {
    let [total, needed, free] = [download.total, download.needed, download.free].map(ByteSize);
    let rest = if needed < total { format!(", the rest of {total},") } else { String::new() };
    let room = match download.fits() {
        true => format!("Its disk has room: {free} are free."),
        false => format!("Its disk has no room: {free} are free. Set HF_HUB_CACHE to a folder on another."),
    };
    let cache = download.cache.display();
    format!("Only headers were read. Running the model would download {needed}{rest} to {cache}.\n{room}\n")
}

pub fn run(common: &Common, json: bool) -> Result<(), Failure> {
    let stats = Stats::open(common)?;
    let (model, download) = Model::survey(&common.model)?;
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
        let download = download.map(download_json);
        return print_json(&Planned { report: plan.report(), estimate, missing, download });
    }
    if let Some(download) = &download {
        print(&download_text(download))?;
    }
    if let Some(missing) = missing {
        print(&format!("{basis}\nThe model cannot run yet: {missing}.\n"))?;
    }
    print(&plan.to_string())
}
