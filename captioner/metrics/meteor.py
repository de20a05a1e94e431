"""METEOR 1.5 (Denkowski and Lavie, 2014), computed by its authors' Java program, which pycocoevalcap ships."""

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from captioner.errors import UserError
from captioner.metrics.scorer import ImageKey, check_same_images
from captioner.text.tokenizer import tokenize

_JAR_FILE, _PARAPHRASE_FILE = "meteor-1.5.jar", "data/paraphrase-en.gz"
# Without the two properties, the user's locale would determine how Java decodes text and formats numbers.
_JAVA_COMMAND = ("java", "-Xmx2G", "-Dfile.encoding=UTF-8", "-Duser.language=en")
_METEOR_ARGUMENTS = ("-", "-", "-stdio", "-l", "en", "-norm")
_FIELD_SEPARATOR = "|||"
_JAVA_HINT = "Install a Java runtime, such as Debian's default-jre-headless, and put `java` on the PATH."


def require_meteor() -> Path:
    """Return the directory of the METEOR program, or raise a UserError that lists every missing dependency.

    Call it before any long computation whose result needs METEOR.
    """
    spec = find_spec("pycocoevalcap")
    directories = [Path(location, "meteor") for location in (spec and spec.submodule_search_locations) or ()]
    errors = []
    if not directories:
        errors.append("pycocoevalcap is not installed. Run: pip install 'captioner[meteor]'")
    elif missing_files := [name for name in (_JAR_FILE, _PARAPHRASE_FILE) if not (directories[0] / name).is_file()]:
        errors.append(
            f"{directories[0]} lacks {' and '.join(missing_files)}. "
            "Run: pip install --force-reinstall --no-deps pycocoevalcap"
        )
    if shutil.which("java") is None:
        errors.append(f"Java is not installed. {_JAVA_HINT}")
    # macOS has a `java` command even without a Java runtime.
    elif subprocess.run([*_JAVA_COMMAND, "-version"], stdin=subprocess.DEVNULL, capture_output=True).returncode:
        errors.append(f"Java does not start: `{' '.join(_JAVA_COMMAND)} -version` fails. {_JAVA_HINT}")
    if errors:
        raise UserError("\n  ".join(["METEOR cannot run:", *errors]))
    return directories[0]


def compute_meteor(predictions: Mapping[ImageKey, str], references: Mapping[ImageKey, Sequence[str]]) -> float:
    """Return the corpus score of the raw `predictions` against `references`, both by image id.

    It is computed from the images' pooled statistics, and is not the mean of their scores.
    """
    check_same_images(predictions, references)
    directory = require_meteor()
    # stderr goes to a file, because Java would block on a full pipe that nothing reads.
    with tempfile.TemporaryFile() as stderr_file:
        command = [*_JAVA_COMMAND, "-jar", _JAR_FILE, *_METEOR_ARGUMENTS]
        process = subprocess.Popen(
            command, cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr_file
        )
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            statistics = []
            for image_id, texts in references.items():
                _send_request(process.stdin, "SCORE", [_format_field(text) for text in (*texts, predictions[image_id])])
                statistics.append(_read_response(process.stdout))
            _send_request(process.stdin, "EVAL", statistics)
            # One line for each image precedes the corpus score.
            responses = [_read_response(process.stdout) for _ in range(len(statistics) + 1)]
            return float(responses[-1])
        except (BrokenPipeError, EOFError) as error:
            stderr_file.seek(0)
            reason = stderr_file.read().decode(errors="replace").strip()[:500] or error
            raise UserError(
                f"METEOR's Java process failed: {reason}\nCheck that 2 GB of memory are free, or score without METEOR."
            ) from error
        finally:
            process.kill()
            process.wait()
            process.stdout.close()
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()


def _format_field(text: str) -> str:
    """Return the tokens of `text`, without the separators that would end a field or a request."""
    return " ".join(" ".join(tokenize(text)).replace(_FIELD_SEPARATOR, " ").splitlines())


def _send_request(pipe: IO[bytes], command: str, fields: Sequence[str]) -> None:
    pipe.write(f" {_FIELD_SEPARATOR} ".join([command, *fields]).encode(errors="replace") + b"\n")
    pipe.flush()


def _read_response(pipe: IO[bytes]) -> str:
    """Return one line of numbers. Any other line raises EOFError, since later responses would be out of sequence."""
    line = pipe.readline().decode(errors="replace").strip()
    if not line[:1].isdigit():
        raise EOFError(line or "it sent no response")
    return line
