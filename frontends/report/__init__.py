"""What the compiler made of a program: as data, as text, as a web page and as a Graphviz graph."""

from hlo.frontends.report.report import Observed, Report, build_report

__all__ = ["Observed", "Report", "build_report"]
