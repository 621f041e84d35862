//! Routing traces and a simulated cache, for the tests and the `replay` example.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use forebay_eviction::{ExpertId, Policy};

/// Both are far above any model's, and keep a wrong file from causing a huge allocation.
const MOST_BANKS: u64 = 1024;
const MOST_EXPERTS: usize = 1 << 22;

/// The experts that each token chose in each bank.
pub struct Trace {
    pub banks: usize,
    pub used: usize,
    /// `[tokens, banks, used]`
    pub ids: Vec<u32>,
}

/// What the simulated cache asks of a policy.
pub trait Evict {
    fn observe(&mut self, bank: usize, ids: &[u32], used: usize);
    fn coldest(&self, candidates: impl Iterator<Item = ExpertId>) -> Option<ExpertId>;
}

impl Evict for Policy {
    fn observe(&mut self, bank: usize, ids: &[u32], used: usize) {
        self.observe(bank, ids, used);
    }

    fn coldest(&self, candidates: impl Iterator<Item = ExpertId>) -> Option<ExpertId> {
        self.coldest(candidates)
    }
}

impl Trace {
    /// Reads `.npy` files and plays them back to back.
    pub fn load(paths: &[PathBuf]) -> Result<Self, String> {
        let mut whole: Option<Self> = None;
        for path in paths {
            let name = path.display();
            let part = Self::read(path).map_err(|cause| {
                format!(
                    "cannot read {name}: {cause}; a trace is a .npy file of uint16 [tokens, layers, used]"
                )
            })?;
            match &mut whole {
                None => whole = Some(part),
                Some(whole) if (whole.banks, whole.used) == (part.banks, part.used) => {
                    whole.ids.extend(part.ids)
                }
                Some(whole) => {
                    return Err(format!(
                        "{name} has {} layers that use {} experts, but the trace before it has {} that use {}; \
                         chain traces of one model",
                        part.banks, part.used, whole.banks, whole.used
                    ));
                }
            }
        }
        whole.ok_or_else(|| "name at least one trace".to_owned())
    }

    fn read(path: &Path) -> Result<Self, Box<dyn std::error::Error>> {
        let file = npyz::NpyFile::new(BufReader::new(File::open(path)?))?;
        let &[tokens @ (1..), banks @ 1..=MOST_BANKS, used @ (1..)] = file.shape() else {
            let shape = file.shape();
            return Err(format!(
                "its shape is {shape:?}, not three sizes above 0 with at most {MOST_BANKS} layers"
            )
            .into());
        };
        let strides = file.strides().to_vec();
        let stored = file.into_vec::<u16>()?;
        let at =
            |i: u64| i / used / banks * strides[0] + i / used % banks * strides[1] + i % used * strides[2];
        let ids = (0..tokens * banks * used).map(|i| stored[at(i) as usize].into()).collect();
        let trace = Self { banks: banks as usize, used: used as usize, ids };
        if trace.experts_per_bank().iter().sum::<usize>() > MOST_EXPERTS {
            return Err(format!("its ids imply more than {MOST_EXPERTS} experts").into());
        }
        Ok(trace)
    }

    pub fn experts_per_bank(&self) -> Vec<usize> {
        vec![self.ids.iter().max().map_or(0, |&id| id as usize + 1); self.banks]
    }

    /// Misses per token, not counting the first quarter. The cache starts empty, admits every miss and
    /// never evicts an expert of the running row, so `slots` must be at least `used`.
    pub fn replay(&self, slots: usize, mut policy: impl Evict) -> f64 {
        let tokens = self.ids.len() / self.used / self.banks;
        let mut present: Vec<_> =
            self.experts_per_bank().iter().map(|&experts| vec![false; experts]).collect();
        let mut cached: Vec<ExpertId> = Vec::new();
        let mut misses = 0;
        for (step, row) in self.ids.chunks(self.used).enumerate() {
            let bank = step % self.banks;
            policy.observe(bank, row, self.used);
            if step / self.banks >= tokens / 4 {
                misses += row.iter().filter(|&&expert| !present[bank][expert as usize]).count();
            }
            for expert in row.iter().map(|&expert| expert as usize) {
                if std::mem::replace(&mut present[bank][expert], true) {
                    continue;
                }
                if cached.len() == slots {
                    let idle =
                        cached.iter().filter(|id| id.bank != bank || !row.contains(&(id.expert as u32)));
                    let victim = policy.coldest(idle.copied()).expect("there are slots for a whole row");
                    present[victim.bank][victim.expert] = false;
                    cached
                        .swap_remove(cached.iter().position(|&id| id == victim).expect("it was a candidate"));
                }
                cached.push(ExpertId { bank, expert });
            }
        }
        misses as f64 / (tokens - tokens / 4) as f64
    }
}
