//! Opens checkpoints that these tests write byte by byte, sound and damaged.

mod gguf;
mod gguf_properties;
mod gguf_writer;
mod published;
mod safetensors;
mod schemes;
mod split;

use std::fmt::Debug;
use std::path::Path;

use forebay_checkpoint::Error;

const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 2669283096\n";

#[track_caller]
fn refused<T: Debug>(result: Result<T, Error>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    for word in words {
        assert!(message.contains(word), "{word:?} is not in {message:?}");
    }
}

fn resize(path: &Path, len: u64) {
    std::fs::File::options().write(true).open(path).unwrap().set_len(len).unwrap();
}
