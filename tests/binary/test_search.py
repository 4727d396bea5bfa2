"""A stripped binary finds its debug file, and a debug file its binary."""

import base64
import http.server
import os
import shutil
import struct
import threading

import pytest

from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.errors import BinaryError, NoDebugInfoError
from autofdo_py.binary.program import open_program
from tests.binary.builds import everything, split_off_debug_file
from tests.support.tools import require_tool, run

BUILD_ID = "ab" + "cd" * 19
WITH_ID, WITHOUT_ID = f"-Wl,--build-id=0x{BUILD_ID}", "-Wl,--build-id=none"
BY_ID = f".build-id/ab/{BUILD_ID[2:]}"


@pytest.mark.parametrize("identity", [WITH_ID, WITHOUT_ID])
@pytest.mark.parametrize("folder", ["bin", "bin/.debug", "debug", "debug/{root}/bin"])
def test_by_debug_link(built, tmp_path, identity, folder):
    debug_file = tmp_path / folder.format(root=tmp_path) / "symbols"
    stripped = split_off_debug_file(built(identity), tmp_path / "bin/app", debug_file)
    assert everything(stripped, debug_dirs=[tmp_path / "debug"]) == everything(built(identity))


def test_by_build_id(built, tmp_path):
    debug_file = tmp_path / f"debug/{BY_ID}.debug"
    stripped = split_off_debug_file(built(WITH_ID), tmp_path / "app", debug_file, link=False)
    assert not open_program(stripped).has_debug_info
    assert everything(stripped, debug_dirs=[tmp_path / "debug"]) == everything(built(WITH_ID))


def test_symbols_come_from_the_debug_file(built, tmp_path):
    program = open_program(split_off_debug_file(built(), tmp_path / "app", tmp_path / "app.debug"))
    assert program.code.symbol_address("main") is None
    assert program.symbol_address("main") == ElfFile(built()).symbol_address("main")


def test_files_split_by_elfutils(built, tmp_path):
    run(require_tool("eu-strip"), "-f", tmp_path / "app.debug", "-o", tmp_path / "app", built())
    assert everything(tmp_path / "app") == everything(tmp_path / "app.debug") == everything(built())


@pytest.mark.parametrize("identity", ["-Wl,--build-id", WITHOUT_ID])
def test_debug_file_of_another_build_is_refused(built, tmp_path, identity):
    stripped = split_off_debug_file(built(identity), tmp_path / "app", tmp_path / "app.debug")
    split_off_debug_file(built(identity, "-O1"), tmp_path / "newer", tmp_path / "app.debug")
    with pytest.raises(NoDebugInfoError, match=r"app\.debug \(does not match\).*-g.*--debug-dir"):
        everything(stripped)
    with pytest.raises(BinaryError, match=r"only debug information.*app \(does not match\)"):
        open_program(tmp_path / "app.debug")


def test_binary_built_without_debug_information_still_has_functions(built):
    program = open_program(built("-g0"))
    assert not program.has_debug_info
    assert len(program.functions) == len(open_program(built()).functions)
    with pytest.raises(NoDebugInfoError, match="build it with -g"):
        everything(built("-g0"))


@pytest.mark.parametrize("place", ["debug/app", "installed/tool", f"perf-cache/{BY_ID}/elf"])
def test_debug_file_finds_its_code(built, tmp_path, place):
    debug_file = tmp_path / "debug/app.debug"
    stripped = split_off_debug_file(built(WITH_ID), tmp_path / place, debug_file)
    assert not ElfFile(debug_file).has_code
    candidates = [built("-O1"), tmp_path / "gone", tmp_path / "installed/tool"]
    assert open_program(debug_file, code_candidates=candidates).code.path == str(stripped)
    assert everything(debug_file, code_candidates=candidates) == everything(built(WITH_ID))


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        if self.path.startswith("/silent"):
            self.server.finished.wait(30)
        else:
            super().do_GET()

    def end_headers(self):
        if self.server.signature:
            self.send_header("X-DEBUGINFOD-IMASIGNATURE", self.server.signature)
        super().end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(built, tmp_path, monkeypatch):
    """A debuginfod server on loopback, with both halves of the binary that is also at `app`."""
    root = tmp_path / "served"
    files = root / "buildid" / BUILD_ID
    split_off_debug_file(built(WITH_ID), files / "executable", files / "debuginfo")
    shutil.copy(files / "executable", tmp_path / "app")
    httpd = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), lambda *a: Handler(*a, directory=root)
    )
    httpd.requests, httpd.finished, httpd.files = [], threading.Event(), files
    httpd.signature = ""
    httpd.url = f"http://127.0.0.1:{httpd.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("DEBUGINFOD_URLS", httpd.url)
    threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
    yield httpd
    httpd.finished.set()
    httpd.shutdown()
    httpd.server_close()


def test_debuginfod_is_asked_once(built, tmp_path, server):
    assert (
        everything(tmp_path / "app") == everything(tmp_path / "app") == everything(built(WITH_ID))
    )
    assert server.requests == [(f"/buildid/{BUILD_ID}/debuginfo", None)]


def test_debuginfod_gives_the_code(built, tmp_path, server):
    (tmp_path / "alone").mkdir()
    debug_file = shutil.copy(server.files / "debuginfo", tmp_path / "alone")
    assert everything(debug_file) == everything(built(WITH_ID))
    assert server.requests == [(f"/buildid/{BUILD_ID}/executable", None)]


def test_silent_and_empty_servers_are_passed_over(tmp_path, server, monkeypatch):
    monkeypatch.setenv("DEBUGINFOD_URLS", f"{server.url}/silent {server.url}/empty {server.url}/")
    monkeypatch.setenv("DEBUGINFOD_TIMEOUT", "1")
    assert open_program(tmp_path / "app").has_debug_info
    assert len(server.requests) == 3


def test_wrong_download_is_not_kept_and_no_password_is_shown(built, tmp_path, server, monkeypatch):
    shutil.copy(built("-O1"), server.files / "debuginfo")
    monkeypatch.setenv("DEBUGINFOD_URLS", server.url.replace("//", "//user:secret@"))
    with pytest.raises(NoDebugInfoError, match=rf"{server.url} \(does not match\)") as caught:
        everything(tmp_path / "app")
    assert "secret" not in str(caught.value)
    assert [login for _, login in server.requests] == [
        f"Basic {base64.b64encode(b'user:secret').decode()}"
    ]
    assert not list((tmp_path / "debuginfod-cache" / BUILD_ID).iterdir())


def test_download_size_is_limited(tmp_path, server, monkeypatch):
    monkeypatch.setenv("DEBUGINFOD_MAXSIZE", "100")
    with pytest.raises(NoDebugInfoError, match="larger than DEBUGINFOD_MAXSIZE"):
        everything(tmp_path / "app")


def test_the_cache_gets_the_modes_that_elfutils_gives_it(tmp_path, server, monkeypatch):
    monkeypatch.setenv("DEBUGINFOD_CACHE_PATH", str(tmp_path / "new/cache"))
    umask = os.umask(0)
    try:
        everything(tmp_path / "app")
    finally:
        os.umask(umask)
    made = [tmp_path / "new", *sorted((tmp_path / "new").rglob("*"))]
    assert [path.stat().st_mode & 0o777 for path in made] == [0o700, 0o700, 0o700, 0o400]


def sign(path, certificate, key_type="ec"):
    """Return a file's IMA signature by a new key, as a server sends it."""
    openssl, key = require_tool("openssl"), path.with_name("key")
    options = {"ec": "ec_paramgen_curve:P-256", "rsa": "rsa_keygen_bits:2048"}[key_type]
    certificate.parent.mkdir(exist_ok=True)
    new_key = "-newkey", key_type, "-pkeyopt", options, "-nodes", "-keyout", key
    output = "-outform", certificate.suffix[1:], "-out", certificate
    run(openssl, "req", "-x509", "-subj", "/CN=test", *new_key, *output)
    run(openssl, "dgst", "-sha256", "-sign", key, "-out", path.with_name("signature"), path)
    signature = path.with_name("signature").read_bytes()
    return (struct.pack(">BBBIH", 3, 2, 4, 0, len(signature)) + signature).hex()


@pytest.fixture
def enforcing(tmp_path, server, monkeypatch):
    """The server, listed as on Fedora. The certificates in `trusted` count."""
    monkeypatch.setenv("DEBUGINFOD_URLS", f"ima:enforcing {server.url} ima:ignore")
    monkeypatch.setenv("DEBUGINFOD_IMA_CERT_PATH", f"{tmp_path}/absent:{tmp_path}/trusted:")
    sign(server.files / "executable", tmp_path / "trusted/another.pem")
    return server


@pytest.mark.parametrize(("key_type", "name"), [("ec", "signer.der"), ("rsa", "signer.pem")])
def test_a_signed_download_passes_ima_enforcing(tmp_path, enforcing, key_type, name):
    enforcing.signature = sign(enforcing.files / "debuginfo", tmp_path / "trusted" / name, key_type)
    assert open_program(tmp_path / "app").has_debug_info


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("unsigned", "has no signature"),
        ("other hash", "of an unknown kind"),
        ("untrusted", "no certificate"),
        ("changed", "no certificate"),
        ("no openssl", "needs openssl"),
    ],
)
def test_ima_enforcing_keeps_all_else_out_of_the_cache(
    tmp_path, enforcing, monkeypatch, fault, words
):
    served = enforcing.files / "debuginfo"
    signature = sign(served, tmp_path / ("own" if fault == "untrusted" else "trusted") / "key.der")
    enforcing.signature = {"unsigned": "", "other hash": f"030201{signature[6:]}"}.get(
        fault, signature
    )
    if fault == "changed":
        served.write_bytes(served.read_bytes() + b"\0")
    if fault == "no openssl":
        monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NoDebugInfoError, match=words):
        everything(tmp_path / "app")
    assert not list((tmp_path / "debuginfod-cache" / BUILD_ID).iterdir())


def test_an_ima_policy_holds_until_the_next_known_one(tmp_path, server, monkeypatch):
    urls = f"ima:enforcing ima:new {server.url} ima:ignore {server.url}"
    monkeypatch.setenv("DEBUGINFOD_URLS", urls)
    assert open_program(tmp_path / "app").has_debug_info
    assert len(server.requests) == 2
