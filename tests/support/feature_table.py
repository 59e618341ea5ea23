"""Write the feature table in docs/models.md: `python -m tests.support.feature_table`."""

import re
import tomllib
from pathlib import Path

from tests.support import REPOSITORY_ROOT
from vllm_plugin.features.table import TABLE

PAGE = REPOSITORY_ROOT / "docs" / "models.md"
TESTS = tomllib.loads(Path(__file__).with_name("feature_tests.toml").read_text())
CPU_RANKS_KEY = "cuda_on_cpu_ranks"
HEADER = (
    "| Feature | Option | CUDA | CPU | NPU | Full-step graphs | Mixed-batch graphs |\n"
    "|---|---|---|---|---|---|---|\n"
)


def format_test_link(node_id):
    """Return a link to the file of the test `node_id`, with the test's name as its text."""
    path, name = node_id.split("::")
    return f"<sub>[{name}](../{path})</sub>"


def format_cell(status, device, feature):
    """Return the Markdown cell of `feature` on `device`: its `status`, and the tests of it."""
    lines, tests = [status.value.capitalize()], TESTS.get(feature.code, {})
    if device in tests:
        lines.append(format_test_link(tests[device]))
    if device == "cuda" and CPU_RANKS_KEY in tests:
        link = format_test_link(tests[CPU_RANKS_KEY])
        lines.append(f"Not run on several GPUs. On CPU ranks: {link}")
    return "<br>".join(lines)


def format_row(support, feature):
    """Return the Markdown row of `feature`."""
    name = re.sub("^an? ", "", feature.name)
    if not re.match(r"\w*[_\d]", name):  # An identifier, such as float32, keeps its case.
        name = name[0].upper() + name[1:]
    option = ", ".join(f"`{flag}`" for flag in feature.option.split(" and ") if flag)
    cells = [format_cell(getattr(support, each), each, feature) for each in ("cuda", "cpu", "npu")]
    graphs = ["" if is_kept else "Off" for is_kept in (support.full_step, support.mixed_batch)]
    return f"| {' | '.join([name, option, *cells, *graphs])} |\n"


def update_table(page):
    """Return the text `page` with the current feature table, in alphabetical order."""
    rows = [format_row(support, each) for support, group in TABLE.items() for each in group]
    rows.sort(key=lambda row: row.split(" | ")[0].lower())
    before, after = page.split(HEADER)
    return before + HEADER + "".join(rows) + re.sub(r"\A(\|.*\n)*", "", after)


if __name__ == "__main__":
    PAGE.write_text(update_table(PAGE.read_text()))
