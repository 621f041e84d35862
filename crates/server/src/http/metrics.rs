//! Figures for Prometheus.

use std::fmt;

use forebay_scheduler::Figure;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::record::Notes;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PREFIX: &str = "forebay";

pub struct Metrics {
    registry: Registry,
    requests: Family<[(&'static str, String); 2], Counter>,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    reply_tokens: Counter,
    first_token: Histogram,
    duration: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        let seconds = || Histogram::new(exponential_buckets(1.0 / 64.0, 2.0, 18));
        let mut metrics = Self {
            registry: Registry::with_prefix(PREFIX),
            requests: Family::default(),
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            reply_tokens: Counter::default(),
            first_token: seconds(),
            duration: seconds(),
        };
        let registry = &mut metrics.registry;
        registry.register("http_requests", "Requests that are over", metrics.requests.clone());
        for (name, help, counter) in [
            ("http_prompt_tokens", "Tokens in the prompts that were queued", &metrics.prompt_tokens),
            ("http_cached_tokens", "Tokens of prompts that were not computed again", &metrics.cached_tokens),
            ("http_reply_tokens", "Tokens in the replies that ended", &metrics.reply_tokens),
        ] {
            registry.register(name, help, counter.clone());
        }
        for (name, help, histogram) in [
            (
                "time_to_first_token_seconds",
                "From a request's arrival to its first output",
                &metrics.first_token,
            ),
            ("request_duration_seconds", "From a queued request's arrival to its end", &metrics.duration),
        ] {
            registry.register(name, help, histogram.clone());
        }
        metrics
    }

    pub fn observe(&self, route: &str, status: u16, notes: &Notes, first_token: Option<f64>, total: f64) {
        self.requests.get_or_create(&[("route", route.into()), ("status", status.to_string())]).inc();
        self.prompt_tokens.inc_by(notes.prompt_tokens as u64);
        self.cached_tokens.inc_by(notes.cached_tokens as u64);
        self.reply_tokens.inc_by(notes.reply_tokens as u64);
        if let Some(seconds) = first_token {
            self.first_token.observe(seconds);
        }
        if notes.prompt_tokens > 0 {
            self.duration.observe(total);
        }
    }

    pub fn render(&self, figures: Vec<Figure>) -> Result<String, fmt::Error> {
        let mut now = Registry::with_prefix(PREFIX);
        now.register_collector(Box::new(Figures(figures)));
        let mut page = String::new();
        text::encode_registry(&mut page, &self.registry)?;
        text::encode(&mut page, &now)?;
        Ok(page)
    }
}

#[derive(Debug)]
struct Figures(Vec<Figure>);

impl Collector for Figures {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for figures in self.0.chunk_by(|a, b| a.name == b.name) {
            let Figure { name, help, .. } = figures[0];
            let (name, kind) = match name.strip_suffix("_total") {
                Some(name) => (name, MetricType::Counter),
                None => (name, MetricType::Gauge),
            };
            let write = |encoder: &mut MetricEncoder, value: f64| match kind {
                MetricType::Counter => encoder.encode_counter::<[(&str, &str); 0], _, u64>(&value, None),
                _ => encoder.encode_gauge(&value),
            };
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for figure in figures {
                match figure.tier {
                    Some(tier) => write(&mut family.encode_family(&[("tier", tier)])?, figure.value)?,
                    None => write(&mut family, figure.value)?,
                }
            }
        }
        Ok(())
    }
}
