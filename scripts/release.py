#!/usr/bin/env python3
"""Build a release archive and its checksum.

    scripts/release.py [TARGET] [--out DIR] [--binary FILE] [--notice FILE]

TARGET is a Rust target such as x86_64-pc-windows-gnu, and by default this machine's.
"""

import argparse
import hashlib
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
OWN_FILES = ["README.md", "LICENSE-APACHE", "LICENSE-MIT", "NOTICE"]
COMPLETIONS = {
    "bash": "forebay.bash",
    "elvish": "forebay.elv",
    "fish": "forebay.fish",
    "powershell": "_forebay.ps1",
    "zsh": "_forebay",
}
LICENCE_FILE = re.compile(r"licen[cs]e|unlicense|copying|copyright|notice", re.IGNORECASE)
# These ask for no more than their text. Any other needs a look before it is shipped.
PERMISSIVE = {"0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "BSL-1.0", "ISC", "LLVM-exception"}
PERMISSIVE |= {"MIT", "Unicode-3.0", "Unlicense", "Zlib"}

Package = dict[str, Any]


def output(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed")
    return result.stdout.decode()


def build(*flags: str) -> Path:
    command = ["cargo", "build", "--locked", "--package", "forebay", "--bin", "forebay", *flags]
    messages = map(json.loads, output(*command, "--message-format=json-render-diagnostics").splitlines())
    return next(Path(message["executable"]) for message in messages if message.get("executable"))


def linked(target: str) -> list[Package]:
    """The packages whose code is in the binary, Forebay's own among them."""
    flags = [
        "--package",
        "forebay",
        "--target",
        target,
        "--edges",
        "normal,no-proc-macro",
        "--prefix",
        "none",
    ]
    names = {tuple(line.split()[:2]) for line in output("cargo", "tree", "--locked", *flags).splitlines()}
    packages = json.loads(output("cargo", "metadata", "--locked", "--format-version", "1"))["packages"]
    return [package for package in packages if (package["name"], f"v{package['version']}") in names]


def licence_files(package: Package) -> list[Path]:
    """Those in its folders too, which cover code and tables that it has taken from others."""
    files = sorted(Path(package["manifest_path"]).parent.rglob("*"))
    return [file for file in files if file.is_file() and LICENCE_FILE.match(file.name)]


def notices(packages: list[Package], extra: list[Path]) -> str:
    """Each text once, under the names of all that carry it."""
    holders: dict[str, list[str]] = {}
    for package in packages:
        name, licence, files = (
            f"{package['name']} {package['version']}",
            package["license"],
            licence_files(package),
        )
        if not set(re.findall(r"[\w.+-]+", licence or "unstated")) <= PERMISSIVE | {"AND", "OR", "WITH"}:
            sys.exit(f"{name} has the licence {licence}; see what it asks for, and add it to PERMISSIVE")
        # Boost's licence asks for no notice with an executable.
        if not files and licence != "BSL-1.0":
            sys.exit(f"{name} comes without the text of its licence, so it cannot be shipped")
        for file in files:
            part = file.relative_to(Path(package["manifest_path"]).parent).as_posix()
            holders.setdefault(file.read_text("utf-8").strip(), []).append(f"{name} ({licence}): {part}")
    for file in extra:
        holders.setdefault(file.read_text("utf-8").strip(), []).append(f"{file.parent.name}/{file.name}")
    rule = "=" * 100
    sections = ["\n".join([rule, *names, rule, "", text, ""]) for text, names in holders.items()]
    return "\n".join(["The licences of the libraries in Forebay's executable.\n", *sections])


def impersonal(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member


def pack(folder: Path, out: Path, windows: bool) -> Path:
    if windows:
        return Path(shutil.make_archive(str(out / folder.name), "zip", folder.parent, folder.name))
    archive = out / f"{folder.name}.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name, filter=impersonal)
    return archive


def main() -> None:
    host = output("rustc", "--print", "host-tuple").strip()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", nargs="?", default=host)
    parser.add_argument("--out", type=Path, default=ROOT / "target/dist", help="where the archive goes")
    parser.add_argument("--binary", type=Path, help="pack this build of the checkout, and make none")
    parser.add_argument("--notice", type=Path, action="append", default=[], help="one more licence to ship")
    arguments = parser.parse_args()
    target, native, windows = arguments.target, arguments.target == host, "windows" in arguments.target
    if target.endswith("windows-gnu") and not arguments.notice:
        parser.error("MinGW's runtime is linked in, so give its licence with --notice; see docs/install.md")
    standard = Path(output("rustc", "--print", "sysroot").strip()) / "share/doc/rust/COPYRIGHT-library.html"
    for file in filter(None, [arguments.binary, standard, *arguments.notice]):
        if not file.is_file():
            parser.error(f"the archive needs {file}, which is missing")

    packages = linked(target)
    version = next(package["version"] for package in packages if package["name"] == "forebay")
    third_party = notices([package for package in packages if package["source"]], arguments.notice)
    binary = (arguments.binary or build("--release", *([] if native else ["--target", target]))).resolve()
    runnable = binary if native else build()

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / f"forebay-{version}-{target}"
        shutil.copytree(ROOT / "docs", folder / "docs")
        shutil.copy(binary, folder / ("forebay.exe" if windows else "forebay"))
        for name in OWN_FILES:
            shutil.copy(ROOT / name, folder)
        (folder / "LICENSE-THIRD-PARTY").write_text(third_party, "utf-8")
        shutil.copy(standard, folder / "LICENSE-RUST.html")
        (folder / "completions").mkdir()
        for shell, name in COMPLETIONS.items():
            (folder / "completions" / name).write_bytes(output(runnable, "completions", shell).encode())
        arguments.out.mkdir(parents=True, exist_ok=True)
        archive = pack(folder, arguments.out.resolve(), windows)
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    Path(f"{archive}.sha256").write_bytes(f"{digest}  {archive.name}\n".encode())
    print(archive)


if __name__ == "__main__":
    main()
