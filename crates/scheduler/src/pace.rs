//! How many rows of prefill a step takes, and whose. None of this can change a token.

use std::time::{Duration, Instant};

use forebay_engine::plan::Split;
use forebay_program::PAGE;

use crate::task::Running;

/// What a step should take while others stream, and while none does. A step that is stopped loses its work.
const BESIDE_STREAMS: Duration = Duration::from_millis(500);
const ALONE: Duration = Duration::from_secs(4);

/// After a step that could not be kept short, streams run alone for this part of its time.
const STREAMS_PART: u32 = 4;

/// Between steps, hand-offs may keep streams waiting for this part of a step's time, and no longer than this.
const TRANSFERS_PART: u32 = 4;
const TRANSFERS_BESIDE_STREAMS: Duration = Duration::from_millis(50);

pub struct Pace {
    chunk: usize,
    least: usize,
    lanes: usize,
    /// How many steps of the engine's keep all devices busy.
    rounds: usize,
    /// Whether prefill stops at the end of each page, for a snapshot.
    by_page: bool,
    seconds_a_row: Option<f64>,
    streams_only_until: Instant,
    last_step: Duration,
}

impl Pace {
    pub fn new(plan: &Split, needs_snapshots: bool) -> Self {
        // The engine cuts what is one step here into enough to keep several devices busy.
        let (chunk, least) = (plan.chunk, plan.least_rows() * plan.lanes);
        let (rounds, by_page) = (plan.steps_a_run(), needs_snapshots && plan.least_rows() <= PAGE);
        let (streams_only_until, last_step) = (Instant::now(), Duration::ZERO);
        let lanes = plan.lanes;
        Self { chunk, least, lanes, rounds, by_page, seconds_a_row: None, streams_only_until, last_step }
    }

    /// The tokens that each of these may choose in a step with these counts. Streams go on for several if they
    /// can take turns on several devices.
    pub fn rounds(&self, running: &[Running], counts: &[usize]) -> Vec<usize> {
        let all_stream = running.iter().zip(counts).all(|(it, &count)| count == 1 && it.is_decoding());
        let most = if all_stream && running.len() > 1 { self.rounds } else { 1 };
        // Pages are found, and snapshots taken, between steps.
        running.iter().map(|it| most.min(PAGE - it.position() % PAGE).min(it.next_stop())).collect()
    }

    /// The time that hand-offs may take before the next step. Beside prompts alone, they get as much as those.
    pub fn for_transfers(&self, running: &[Running]) -> Duration {
        if running.is_empty() {
            TRANSFERS_BESIDE_STREAMS
        } else if running.iter().any(Running::is_decoding) {
            (self.last_step / TRANSFERS_PART).min(TRANSFERS_BESIDE_STREAMS)
        } else {
            self.last_step.clamp(BESIDE_STREAMS, ALONE)
        }
    }

    /// The tokens that each of these, oldest first, is to read in the next step. A hand-off that waits
    /// for the step's end counts as a stream.
    pub fn share_out(&self, running: &[Running], hands_off: bool) -> Vec<usize> {
        let most = |it: &Running| {
            it.until_stop().min(if self.by_page { PAGE - it.position() % PAGE } else { usize::MAX })
        };
        let mut counts = vec![0; running.len()];
        if let Some(index) = running.iter().position(|it| it.position() < it.task.suspect_until) {
            counts[index] = most(&running[index]).min(self.chunk);
            return counts;
        }

        let (streams, mut prompts): (Vec<_>, Vec<_>) =
            (0..running.len()).partition(|&index| running[index].is_decoding());
        streams.iter().for_each(|&index| counts[index] = 1);
        if prompts.is_empty() || !streams.is_empty() && Instant::now() < self.streams_only_until {
            return counts;
        }
        let alone = streams.is_empty() && !hands_off;
        let (time, chunks) = if alone { (ALONE, self.rounds) } else { (BESIDE_STREAMS, self.lanes) };
        let timely = self.seconds_a_row.map_or(PAGE, |seconds| (time.as_secs_f64() / seconds) as usize);
        let mut rows = timely.max(self.least).min((chunks * self.chunk).saturating_sub(streams.len()).max(1));

        // A prompt that half the step can take to its next stop goes first. The others go by age.
        let mut half = rows / 2;
        prompts.retain(|&index| {
            let count = most(&running[index]);
            let is_short = count == running[index].until_stop() && count <= half;
            if is_short {
                (counts[index], half, rows) = (count, half - count, rows - count);
            }
            !is_short
        });
        // The shortest has a quarter, lest it wait for all of a much longer one.
        if let Some(&index) = prompts.iter().min_by_key(|&&index| running[index].unread())
            && running[index].unread() < running[prompts[0]].unread() / 2
        {
            counts[index] = most(&running[index]).min(rows / 4);
            rows -= counts[index];
        }
        for index in prompts {
            let more = (most(&running[index]) - counts[index]).min(rows);
            (counts[index], rows) = (counts[index] + more, rows - more);
        }
        counts
    }

    pub fn learn(&mut self, counts: &[usize], time: Duration) {
        self.last_step = time;
        let rows: usize = counts.iter().sum();
        if rows >= self.least.min(self.chunk) && counts.iter().any(|&count| count > 1) {
            self.seconds_a_row = Some(time.as_secs_f64() / rows as f64);
            if time > 2 * BESIDE_STREAMS && counts.contains(&1) {
                self.streams_only_until = Instant::now() + time / STREAMS_PART;
            }
        }
    }
}
