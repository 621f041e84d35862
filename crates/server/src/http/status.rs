//! `GET /status`: what the page shows of the engine. It never waits for a step.

use axum::response::Response;
use forebay_scheduler::{Figure, Layer, Tier};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Error, Exchange};

#[derive(Serialize)]
struct Status<'a, Plan> {
    model: &'a str,
    version: &'static str,
    context: usize,
    figures: Value,
    plan: Option<&'a Plan>,
    plan_text: Option<String>,
    layers: Vec<Experts>,
}

#[derive(Serialize)]
struct Experts {
    layer: usize,
    /// A letter for each.
    tiers: String,
    /// In thousandths.
    heat: Option<Vec<u16>>,
}

fn experts(Layer { number, census }: &Layer) -> Experts {
    let letter = |tier| match tier {
        Tier::Disk => 'd',
        Tier::Ram => 'r',
        Tier::Vram => 'v',
    };
    Experts {
        layer: *number,
        tiers: census.tiers().into_iter().map(letter).collect(),
        heat: census.heat().map(|heat| heat.iter().map(|share| (share * 1000.0).round() as u16).collect()),
    }
}

fn by_name(figures: Vec<Figure>) -> Value {
    let mut named = json!({});
    for Figure { name, tier, value, .. } in figures {
        match tier {
            Some(tier) => named[name][tier] = value.into(),
            None => named[name] = value.into(),
        }
    }
    named
}

pub async fn status(exchange: Exchange) -> Result<Response, Error> {
    let service = exchange.service();
    let (model, overview) = (service.name().to_owned(), service.overview());
    let status = Status {
        model: &model,
        version: env!("CARGO_PKG_VERSION"),
        context: service.context(),
        figures: by_name(service.figures()),
        plan: overview.as_ref().map(|it| &it.plan),
        plan_text: overview.as_ref().map(|it| it.plan.to_string()),
        layers: overview.iter().flat_map(|it| &it.layers).map(experts).collect(),
    };
    exchange.json(&status)
}
