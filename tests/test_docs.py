"""Runs each page's commands and Python in order, beside the files that they name, and checks their output."""

import doctest
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image

from captioner.cli import COMMANDS, main
from captioner.config.composition import compose
from captioner.data.reading import read_corpus
from tests.runs import TINY, run_training

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A command or a program, and optionally its expected output, in which "..." matches anything.
EXAMPLE = re.compile(
    r"(?:^    captioner (.*)$|^```python\n((?s:.*?))^```)(?:\n\n```text\n((?s:.*?))^```)?", re.MULTILINE
)
NAMED_FILE = re.compile(r"^`([\w/]+\.(?:py|yaml))`.*:\n\n```\w+\n((?s:.*?))^```", re.MULTILINE)
SYNOPSIS = re.compile(r" \[|\||\.\.\.")
# Examples that need data, hardware or services. Such a training command is only composed, and any other is skipped.
UNAVAILABLE = re.compile(
    r"/data/|data=coco|multirun|devices=|=ddp|logger=|faster_rcnn|bottom_up|=pretrained|_pretrained|vlm|VLM"
)
SMALL_RUN_OVERRIDES = ["backbone=untrained", "projection=linear", "trainer.max_steps=2", "trainer.accelerator=cpu"]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("docs")
    examples = read_corpus(compose("train", TINY).data).examples
    names = {example: f"{example.id}.jpg" for example in examples}
    files = {
        "captions.csv": "image,caption\n" + "".join(f"{names[e]},{c}\n" for e in examples for c in e.captions),
        "sentences.txt": "a red circle\na blue square\n",
        "boxes.json": json.dumps({path: [[0, 0, 50, 50]] for path in (e.path.name for e in examples)}),
        "PATH/Flickr8k.token.txt": "".join(
            f"{names[e]}#{n}\t{c}\n" for e in examples for n, c in enumerate(e.captions)
        ),
        **{f"photos/{e.id}.txt": "\n".join(e.captions) for e in examples},
    }
    for split, name in (("train", "train"), ("val", "dev"), ("test", "test")):
        files[f"PATH/Flickr_8k.{name}Images.txt"] = "\n".join(names[e] for e in examples if e.split == split)
    photos = dict.fromkeys(("photo.jpg", "dog.jpg", "more_photos/one.jpg"), examples[0])
    for example in examples:
        photos |= dict.fromkeys([f"photos/{names[example]}", f"PATH/Flicker8k_Dataset/{names[example]}"], example)
        photos[f"named/{example.split}/{example.captions[0].replace(' ', '_')}.png"] = example
    for name in (*files, *photos):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(photos[name].path).save(directory / name) if name in photos else (directory / name).write_text(
            files[name]
        )
    run_training(directory / "RUN", "generator@describer=gru", "describer.hidden=16")
    main(["evaluate", str(directory / "RUN")])
    for name in ("a", "b", "one", "two"):
        shutil.copytree(directory / "RUN", directory / "runs" / name)
    return directory


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run_and_print_the_documented_output(page, workspace, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "workspace"))
    monkeypatch.syspath_prepend(Path.cwd())
    text, namespace = page.read_text(), {}
    for name, content in NAMED_FILE.findall(text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    for command, program, expected_output in EXAMPLE.findall(text.replace("\\\n", "")):
        if program:
            capsys.readouterr()
            exec(program, namespace)
            output = capsys.readouterr().out
        else:
            output = run_documented_command(command, capsys)
        if expected_output:
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(expected_output, output, flags), output


def run_documented_command(command, capsys):
    """Run `command` at a small size, check the files and the kind of output that it promises, and return its stdout."""
    name, *arguments = shlex.split(command, comments=True)
    assert name in COMMANDS
    if SYNOPSIS.search(command.partition("#")[0]):
        return ""
    if name == "train":
        overrides = [word.partition(",")[0] if "--multirun" in arguments else word for word in arguments]
        main(["train", *(word for word in overrides if not word.startswith(("--multirun", "hydra"))), "--cfg"])
        arguments = [word for word in arguments if not word.startswith("backbone=")] + SMALL_RUN_OVERRIDES
        arguments += ["regions=grid"] * ("regions=" not in command)
        arguments += ["data.train=40", "data.val=10", "data.test=10"] * ("data=" not in command)
        if "run_dir=RUN" in arguments:
            shutil.rmtree("RUN")
    if UNAVAILABLE.search(command):
        return ""
    capsys.readouterr()
    main([name, *arguments])
    output = capsys.readouterr().out
    assert output.strip() or name in ("train", "extract", "report", "export", "dream", "embed"), command
    if "--json" in arguments:
        assert json.loads(output)
    for pattern, file_name in ((r"--out (\S+)", ""), (r" out=(\S+)", "metrics.json"), (r"run_dir=(\S+)", "best.ckpt")):
        for path in re.findall(pattern, command):
            assert Path(path, file_name).stat().st_size > 0
    return output


def test_the_api_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "write_api_reference.py"))
    assert script["REFERENCE_PATH"].read_text("utf-8") == script["build_reference"]()


def test_every_link_has_a_target():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                    anchor
                )
