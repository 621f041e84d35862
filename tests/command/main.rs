//! The command and the library, as users meet them.

mod bad_input;
mod completions;
mod devices;
mod estimates;
mod library;
mod oracle;
mod outputs;
mod real;
mod serve;
mod splits;
mod verify;

use std::path::{Path, PathBuf};
use std::process::Command;

use forebay_testbed::Case;
use serde_json::Value;

/// A folder in which commands run, and the model that they are given.
struct Place {
    folder: tempfile::TempDir,
    model: PathBuf,
}

struct Outcome {
    stdout: String,
    stderr: String,
}

impl Place {
    fn with(model: &Path) -> Self {
        Self { folder: tempfile::tempdir().unwrap(), model: model.to_owned() }
    }

    fn new(case: Case) -> Self {
        let mut place = Self::with(Path::new(""));
        let written = case.write(place.folder.path());
        let folder = place.path(case.name());
        std::fs::rename(&folder, place.path("model")).unwrap();
        place.model = place.path("model").join(written.strip_prefix(folder).unwrap());
        place
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&std::fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// `line` is a command and its flags, parted by spaces. The model goes between them.
    fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(env!("CARGO_BIN_EXE_forebay"));
        command.current_dir(self.folder.path()).args(words.next()).arg(&self.model).args(words);
        command
    }

    #[track_caller]
    fn succeed(&self, line: &str) -> Outcome {
        finish(&mut self.command(line), true)
    }

    /// Checks that the command fails cleanly, and that its message has these words.
    #[track_caller]
    fn fail(&self, line: &str, words: &[&str]) {
        let Outcome { stdout, stderr } = finish(&mut self.command(line), false);
        assert!(
            stdout.is_empty() && words.iter().all(|word| stderr.contains(word)),
            "{line}: {stdout}{stderr}"
        );
    }

    fn logits(&self, ids: &[u32], flags: &str) -> Vec<f32> {
        self.write("ids.json", serde_json::to_vec(ids).unwrap());
        self.succeed(&format!("logits --tokens ids.json --out out.npy {flags}"));
        read_npy(&self.path("out.npy"), ids.len())
    }
}

#[track_caller]
fn finish(command: &mut Command, success: bool) -> Outcome {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let expected = if success { &[0][..] } else { &[1, 2] };
    assert!(
        output.status.code().is_some_and(|code| expected.contains(&code)),
        "{command:?}: {}\n{stderr}",
        output.status
    );
    Outcome { stdout, stderr }
}

fn read_npy(path: &Path, rows: usize) -> Vec<f32> {
    let file = npyz::NpyFile::new(std::io::BufReader::new(std::fs::File::open(path).unwrap())).unwrap();
    assert!(file.shape().len() == 2 && file.shape()[0] == rows as u64 && file.order() == npyz::Order::C);
    file.into_vec().unwrap()
}

/// A file that `scripts/fetch_test_data.sh` makes.
fn fetched(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/fetched").join(name);
    assert!(path.exists(), "{} is missing; run scripts/fetch_test_data.sh", path.display());
    path
}
