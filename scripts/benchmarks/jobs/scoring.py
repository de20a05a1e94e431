"""`captioner score` beside pycocoevalcap."""

import json
from collections import defaultdict

from benchmarks.context import BenchmarkContext
from benchmarks.datasets import generate_captions
from benchmarks.tables import print_header, print_row

_PEER_PROGRAM = """
import json, sys
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer
def tokenize_records(records):
    images = {}
    for record in records:
        images.setdefault(record["image_id"], []).append(record)
    return PTBTokenizer().tokenize(images)
results = tokenize_records(json.load(open(sys.argv[1])))
references = tokenize_records(json.load(open(sys.argv[2]))["annotations"])
for metric in Bleu(4), Rouge(), Cider():
    print(metric.compute_score(references, {image: results[image] for image in references})[0])
"""


def measure_scoring(context: BenchmarkContext) -> None:
    """Each image's first caption is scored against its others."""
    if annotations_path := context.arguments.coco_captions:
        captions = defaultdict(list)
        for record in json.loads(annotations_path.read_bytes())["annotations"]:
            captions[record["image_id"]].append(record["caption"])
    else:
        captions = dict(enumerate(generate_captions(5000, 10_000)))
    results = [{"image_id": image, "caption": texts[0]} for image, texts in captions.items()]
    references = [{"image_id": image, "caption": text} for image, texts in captions.items() for text in texts[1:]]
    paths = context.scratch_directory / "results.json", context.scratch_directory / "references.json"
    for path, content in zip(paths, (results, {"annotations": references}), strict=True):
        path.write_text(json.dumps(content))
    seconds, peer_seconds = context.compute_medians(
        lambda: context.run_command("score", *paths).seconds,
        lambda: context.run_python("-c", _PEER_PROGRAM, *paths).seconds,
        round_factor=3,
    )
    print_header("scoring, seconds of a whole process", "captioner", "pycocoevalcap", "ratio")
    print_row(f"{len(captions):,} images", seconds, peer_seconds, f"{peer_seconds / seconds:.1f}x")
