"""The command line that every example shares."""

import argparse
from pathlib import Path


def arguments(description: str | None, default_name: str) -> argparse.Namespace:
    """Parse `--quick` and `--out`. The picture goes to `default_name`, as a PNG, by default."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a rough run of a few seconds")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(default_name).with_suffix(".png"),
        help="where to write the picture (default: %(default)s)",
    )
    parsed = parser.parse_args()
    # Fail on a bad path now, not after the training.
    parsed.out.parent.mkdir(parents=True, exist_ok=True)
    return parsed
