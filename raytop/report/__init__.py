"""What each job held, used and went through, over a whole recording."""

from raytop.report.output import report_json, report_text
from raytop.report.tally import Report, build_report

__all__ = ["Report", "build_report", "report_json", "report_text"]
