import json
import math
import subprocess
import sys

import pytest

from captioner.cli import main
from captioner.cli.console import print_json, print_row
from captioner.errors import format_list
from tests.runs import run_failing_command

RAW, ESCAPED = "a\x1b]0;title\x07\x9b\r\u202eb", r"a\x1b]0;title\x07\x9b\r\u202eb"


def test_user_errors_are_escaped(tmp_path):
    assert ESCAPED in run_failing_command("score", tmp_path / RAW, tmp_path / RAW)
    assert format_list(["a\nerror: b"]) == r"  a\nerror: b"


def test_usage_errors_are_escaped(capsys):
    with pytest.raises(SystemExit):
        main(["words", "run", "word", RAW])
    assert ESCAPED in capsys.readouterr().err


def test_logs_warnings_and_tracebacks_are_escaped():
    program = f"""
import logging, warnings
from captioner.runtime.console import configure_logging
configure_logging()
text = {RAW!r}
logging.getLogger("captioner.data").info("own %s", text)
logging.getLogger("library").warning("library %s", text)
warnings.warn("warning " + text)
raise ValueError("exception " + text)
"""
    stderr = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    for source in ("own", "library", "warning", "exception"):
        assert f"{source} {ESCAPED}" in stderr
    assert "\x1b" not in stderr


def test_rows_are_escaped_and_keep_other_scripts(capsys):
    print_row(RAW, "x\ty\n", "می\u200cشود 犬")
    assert capsys.readouterr().out == f"{ESCAPED}\tx\\ty\\n\tمی\u200cشود 犬\n"


def test_printed_json_is_strict_and_lossless(capsys):
    print_json({RAW: -math.inf})
    output = capsys.readouterr().out
    assert json.loads(output) == {RAW: None}
    assert output.replace("\n", "").isprintable()
