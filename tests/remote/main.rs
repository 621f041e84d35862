//! `forebay plan` on models that are still on a mock hub.

#[expect(dead_code, reason = "the hub's own tests use the rest")]
#[path = "../../crates/hub/tests/fetch/mock.rs"]
mod mock;

use std::fs;
use std::process::Command;

use forebay_testbed::Case;
use mock::Mock;
use serde_json::Value;
use tempfile::TempDir;

struct Setup {
    folder: TempDir,
    mock: Mock,
    name: String,
}

impl Setup {
    fn new(case: Case) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = case.write(folder.path());
        let files = fs::read_dir(folder.path().join(case.name())).unwrap().map(Result::unwrap);
        let files =
            files.map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap()));
        let quant = path.is_file().then(|| format!(":{}", path.file_name().unwrap().display()));
        Self { mock: Mock::start(files.collect()), name: format!("o/m{}", quant.unwrap_or_default()), folder }
    }

    /// `line` is a command and its flags. Returns stdout.
    #[track_caller]
    fn run(&self, line: &str) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_forebay"));
        command.args(line.split(' ')).args(["--device", "cpu", "--ram", "300MiB", &self.name]);
        // The user's token, proxy and cache must play no part.
        command.envs([("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), ("HF_HUB_OFFLINE", "0")]);
        for name in ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY"] {
            command.env_remove(name).env_remove(name.to_lowercase());
        }
        command.env("HF_HUB_CACHE", self.folder.path().join("cache"));
        let output =
            command.env("HF_ENDPOINT", format!("http://127.0.0.1:{}", self.mock.port)).output().unwrap();
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn plan(&self) -> Value {
        serde_json::from_str(&self.run("plan --json")).unwrap()
    }
}

#[test]
fn headers_give_the_plan_that_the_downloaded_files_give() {
    use Case::*;
    for case in [Granite, GraniteGguf, DeepseekV4, DeepseekV4Gguf, DeepseekV4Nvfp4, Qwen3Moe, Qwen4ExpFp8] {
        let setup = Setup::new(case);
        let (mut remote, text) = (setup.plan(), setup.run("plan"));
        assert!(!setup.folder.path().join("cache").exists());
        let download = remote["download"].take();
        let size: usize = setup.mock.state().files.values().map(Vec::len).sum();
        assert_eq!([&download["total_bytes"], &download["needed_bytes"]], [size; 2], "{case:?}");
        assert_eq!(download["fits"], true);

        setup.run("bench --prompt-tokens 1 --gen-tokens 0");
        setup.mock.take_requests();
        assert_eq!(remote, setup.plan(), "{case:?}");
        let preface = text.strip_suffix(&setup.run("plan")).unwrap();
        let size = bytesize::ByteSize(size as u64);
        assert!(preface.contains(&format!("would download {size} to")) && preface.contains("has room"));
        assert_eq!(setup.mock.take_requests().len(), 0);
    }
}
