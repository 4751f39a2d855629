"""Measures this package beside its peers: timed on a GPU, and counted where there is none."""

import argparse
import sys
from pathlib import Path

from bench import cases, chart, publish, run, tables
from bench.options import add_runner_options, runner_of, shape
from bench.providers import OURS, PROVIDERS
from bench.results import KINDS, Results, load, save


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.load:
        try:
            results = load(options.load)
        except (OSError, ValueError) as error:
            parser.error(str(error))
    else:
        results = _measure(parser, options)
        save(results, options.out / "results.json")

    print(tables.report(results, details=options.details))
    if not options.load:
        _note(f"Wrote {options.out / 'results.json'}")
        _draw(results, options.out / "chart.svg")
    failures = [omission for omission in results.omissions if omission.failed]
    if failures:
        _note(f"{len(failures)} measurements failed")
    if options.publish and any(failure.provider in OURS for failure in failures):
        _note("Nothing is published, since this package failed")
    elif options.publish and results.simulated and results.of("timed"):
        parser.error("--publish was given a rehearsal; expected a run that measured")
    elif options.publish:
        publish.publish(results)
        _note(f"Updated {publish.DOCS / 'results.md'}")
    return 1 if failures else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="operations:\n" + "\n".join(f"  {n:13} {w}" for n, w in cases.OPERATIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    filters = parser.add_argument_group("filters, each of which takes several values")
    for name, choices in (
        ("operation", cases.OPERATIONS),
        ("provider", PROVIDERS),
        ("dtype", cases.ITEM_BYTES),
        ("measure", KINDS),
    ):
        filters.add_argument(
            f"--{name}",
            nargs="+",
            action="extend",
            default=[],
            choices=list(choices),
            metavar="NAME",
            help=", ".join(choices),
        )
    filters.add_argument(
        "--shape",
        nargs="+",
        action="extend",
        default=[],
        type=shape,
        metavar="ROWSxWIDTH",
        help="any size; of norm, unless --operation is given",
    )
    add_runner_options(parser)
    parser.add_argument("--details", action="store_true", help="print every provider's figures")
    parser.add_argument("--load", type=Path, metavar="FILE", help="show stored results instead")
    parser.add_argument("--publish", action="store_true", help="update docs/results.md")
    return parser


def _measure(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Results:
    runner = runner_of(parser, options)
    on_device = "counted" if runner.simulated and not options.rehearse else "timed"
    if "counted" in options.measure and not runner.simulated:
        parser.error("counts come from the simulator; expected --simulate with --measure counted")
    if "timed" in options.measure and on_device != "timed":
        parser.error("there is no GPU to time; --rehearse takes the same steps on the simulator")
    # Host times have a shape of their own, so a run that names a case leaves them out.
    names_cases = options.operation or options.shape or options.dtype
    kinds = options.measure or ([on_device] if names_cases else [on_device, "host", "first-call"])

    if options.rehearse:
        suite = cases.SMALL_SUITE
    else:
        suite = cases.SIMULATOR_SUITE if runner.simulated else cases.GPU_SUITE
    try:
        chosen = cases.select(suite, options.operation, options.shape, options.dtype)
    except ValueError as error:
        parser.error(str(error))
    providers = [name for name in PROVIDERS if name in (options.provider or PROVIDERS)]
    if not any(
        case.operation in PROVIDERS[name].operations for case in chosen for name in providers
    ):
        parser.error(f"none of {', '.join(providers)} has such an operation")
    if on_device == "counted":
        _note("Counting on a simulated H100, which gives no kernel times.")
    return run.benchmark(runner, kinds, chosen, providers)


def _draw(results: Results, path: Path) -> None:
    try:
        if chart.draw(results, path):
            _note(f"Wrote {path}")
    except ModuleNotFoundError as error:
        _note(f"No chart, since {error.name} is not installed")


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
