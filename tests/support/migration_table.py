"""Write the vllm-ascend table in docs/ascend.md: `python -m tests.support.migration_table`."""

import json
import re

from tests.support import REPOSITORY_ROOT
from vllm_plugin.devices.npu.migration_table import TABLE, Ignored, Mapped

PAGE = REPOSITORY_ROOT / "docs" / "ascend.md"
HEADER = "| Key of `--additional-config`, or variable | Result |\n|---|---|\n"


def format_row(entry):
    """Return the Markdown row of `entry`."""
    if isinstance(entry, Mapped):
        result = f"`{json.dumps(entry.value)}` sets `{json.dumps(entry.settings)[1:-1]}`"
    else:
        reason = re.sub(
            r"(vllm-splice doctor )?--[\w-]+|\b[A-Z]+_[A-Z_]+", r"`\g<0>`", entry.reason
        )
        result = f"{'Ignored' if isinstance(entry, Ignored) else 'Error'}. {reason}"
    return f"| {', '.join(f'`{name}`' for name in entry.names)} | {result} |\n"


def update_table(page):
    """Return the text `page` with the current table."""
    before, after = page.split(HEADER)
    return before + HEADER + "".join(map(format_row, TABLE)) + re.sub(r"\A(\|.*\n)*", "", after)


if __name__ == "__main__":
    PAGE.write_text(update_table(PAGE.read_text()))
