"""Time metriclab beside its peers, and check that both give the same answer. See docs/benchmarks.md."""

import argparse
import os
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path

from benchmarks.harness import Absent, Bench
from benchmarks.page import HEADER, footer, write

SECTIONS = sorted(path.stem for path in Path(__file__).parent.glob("benchmarks/sections/*.py"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}")
    add("--data", type=Path, required=True, metavar="DIR", help="holds CUB_200_2011/, cars196/ and tables/")
    for peer in ("pylmnn", "mlpack"):
        add(f"--{peer}", type=os.path.abspath, metavar="PYTHON", help=f"an interpreter that has {peer}")
    either("--write", type=Path, metavar="PAGE", help="replace these sections' tables in this page")
    either("--quick", action="store_true", help="tiny inputs, only to see that it runs")
    args = parser.parse_intermixed_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"There is no section {', '.join(unknown)}. Choose from {', '.join(SECTIONS)}.")

    failed, pythons = [], {"pylmnn": args.pylmnn, "mlpack": args.mlpack}
    for name in args.sections or SECTIONS:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["METRICLAB_CACHE"] = f"{scratch}/cache"
            bench = Bench(args.data.absolute(), Path(scratch), args.quick, pythons)
            try:
                section = import_module(f"benchmarks.sections.{name}")
                if getattr(section, "OPT_IN", False) and not args.sections:
                    continue
                print(f"\n## {name}\n\n{HEADER}", flush=True)
                section.run(bench)
            except (Absent, ModuleNotFoundError) as reason:
                print(f"Skipped {name}: {reason}")
                continue
            except Exception:  # the other sections are still worth their minutes
                traceback.print_exc()
                failed.append(name)
                continue
        print(f"\n{footer(bench)}\n\nThe section took {time.monotonic() - began:.0f} s.")
        if args.write:
            write(args.write, name if bench.device == "cpu" else f"{name}-gpu", bench)
    if failed:
        print(f"\nFAILED, and not written: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
