//! `forebay completions`.

use std::process::Command;

use crate::finish;

const FOREBAY: &str = env!("CARGO_BIN_EXE_forebay");

#[test]
fn every_shell_gets_the_commands_and_their_flags() {
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = finish(Command::new(FOREBAY).args(["completions", shell]), true).stdout;
        assert!(["serve", "vram-slots"].iter().all(|word| script.contains(word)), "{shell}");
    }
    assert!(finish(Command::new(FOREBAY).args(["completions", "csh"]), false).stderr.contains("zsh"));
}

#[cfg(target_os = "linux")]
#[test]
fn bash_completes_commands_flags_and_values() {
    let tab = r#"source <("$0" completions bash); COMP_WORDS=(forebay "$@"); COMP_CWORD=$#
        _forebay forebay "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
    for (typed, offered) in [
        ("pl", "plan"),
        ("run m --ram", "--ram --ram-slots"),
        ("serve --precision e", "exact"),
        ("plan --device c", "cpu cuda"),
        ("plan --stats Cargo.t", "Cargo.toml"),
        ("plan --ram Cargo.t", "Cargo.t"),
    ] {
        let output = finish(Command::new("bash").args(["-c", tab, FOREBAY]).args(typed.split(' ')), true);
        assert_eq!(output.stdout.trim(), offered);
    }
}
