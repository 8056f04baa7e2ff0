"""Print docs/report.schema.json, derived from the stored classes. `make api-docs` runs it."""

import json

from evalkit.reports.json_report import build_report_schema

print(json.dumps(build_report_schema(), indent=2))
