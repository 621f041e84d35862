//! The outcome of a check.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use super::lab::Stop;
use super::locate::Location;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Status {
    Pass,
    Fail,
    Skip,
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub check: String,
    pub status: Status,
    /// What was compared and found, or why nothing was.
    pub detail: String,
    pub figures: Value,
    pub location: Option<Location>,
}

impl Row {
    pub(super) fn new(check: &str, status: Status, detail: impl Into<String>) -> Self {
        Self { check: check.into(), status, detail: detail.into(), figures: Value::Null, location: None }
    }

    /// For a check that could not end. Only an interruption is passed on.
    pub(super) fn stopped(check: &str, stop: &Stop) -> Result<Self, Interrupted> {
        match stop {
            Stop::Interrupted => Err(Interrupted),
            Stop::Unable(reason) => Ok(Self::new(check, Status::Skip, reason)),
            Stop::NotFinite(_) | Stop::Fault(_) => Ok(Self::new(check, Status::Fail, stop.to_string())),
        }
    }
}

/// The audience asked to stop.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = format!("{:?}", self.status).to_uppercase();
        write!(f, "{status}  {:<23} {}", self.check, self.detail.replace('\n', &format!("\n{:30}", "")))
    }
}
