"""`steadyloop report`: write one HTML page about a run, several runs or a sweep."""

from __future__ import annotations

import argparse

from steadyloop.trackers.wording import printable

SUMMARY = "write an HTML page of curves, images, settings and time"
DESCRIPTION = "Write one HTML file that works offline, for a run, several runs or a sweep. Runs may be live."
EXAMPLES = ["runs/image", "runs/a runs/b -o a-b.html", "runs"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="RUN", help="a run, a sweep, or a folder of runs")
    add("-o", "--output", default="report.html", metavar="FILE", help="the page to write (default: %(default)s)")
    about_size = "include logged images and text until the page has this size (default: %(default)s)"
    add("--size-mb", type=int, default=10, metavar="N", help=about_size)
    about_over = "a setting in which the runs of one group may differ; can be repeated (default: seed)"
    add("--over", action="append", metavar="NAME", help=about_over)


def execute(arguments: argparse.Namespace) -> None:
    from steadyloop.analysis.report import report

    page = report(arguments.folders, arguments.output, size_mb=arguments.size_mb, over=arguments.over or "seed")
    print(f"Wrote {printable(str(page))} ({page.stat().st_size / 1e6:.1f} MB).")
