"""A run's CSV and TensorBoard logs."""

import csv
import io
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from captioner.storage.files import write_text

METRICS, SAMPLES, TENSORBOARD = "metrics.csv", "samples.csv", "tensorboard"

# The keys are "step", "epoch", "time", "values" by metric name, and "samples" for a validation.
HistoryEntry = dict[str, Any]


class RunLogs:
    """Writes `history`, which the checkpoint stores, to the CSV and TensorBoard files in `run_directory`.

    The constructor rewrites the files, so that the entries that a killed job logged after its last checkpoint are not
    duplicated.
    """

    def __init__(self, run_directory: Path, history: Sequence[HistoryEntry]) -> None:
        self.run_directory, self.history = run_directory, list(history)
        for event_file in (run_directory / TENSORBOARD).glob("events.out.tfevents.*"):
            event_file.unlink()
        self.summary_writer = SummaryWriter(run_directory / TENSORBOARD)
        for entry in history:
            self._write_events(entry)
        self._write_tables()

    def add_entry(self, entry: HistoryEntry) -> None:
        """Append `entry` to the logs. The CSV files are rewritten if it has samples or a new column."""
        self.history.append(entry)
        self._write_events(entry)
        if "samples" in entry or not entry["values"].keys() <= set(self._columns):
            self._write_tables()
        else:
            with (self.run_directory / METRICS).open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow(_to_row(entry))

    def close(self) -> None:
        """Flush and close the TensorBoard event file."""
        self.summary_writer.close()

    def _write_events(self, entry: HistoryEntry) -> None:
        for name, value in entry["values"].items():
            self.summary_writer.add_scalar(name, value, entry["step"], entry["time"])
        if samples := entry.get("samples"):
            lines = "\n".join(f"{sample['image']}: {sample['caption']}" for sample in samples)
            # Indented, so that TensorBoard does not render the text as Markdown.
            self.summary_writer.add_text("val/samples", textwrap.indent(lines, "    "), entry["step"], entry["time"])

    def _write_tables(self) -> None:
        rows = [_to_row(entry) for entry in self.history]
        self._columns = list(dict.fromkeys(["step", "epoch", *(name for row in rows for name in row)]))
        _write_csv(self.run_directory / METRICS, self._columns, rows)
        samples = [
            {"step": entry["step"], **{column: _escape_formula(value) for column, value in sample.items()}}
            for entry in self.history
            for sample in entry.get("samples", ())
        ]
        _write_csv(self.run_directory / SAMPLES, ["step", "image", "caption", "reference"], samples)


def _to_row(entry: HistoryEntry) -> dict[str, float]:
    return {"step": entry["step"], "epoch": entry["epoch"], **entry["values"]}


def _escape_formula(value: object) -> str:
    """Return `value` as text that a spreadsheet does not evaluate as a formula."""
    return f"'{value}" if str(value).startswith(("=", "+", "-", "@")) else str(value)


def _write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())
