"""Prints, as JSON, how often Holistic Trace Analysis finds each name in a profiler's trace."""

import json
import sys

from hta.common.trace import parse_trace_file

_, events, symbols = parse_trace_file(sys.argv[1])
names = symbols.get_sym_table()
counts = {names[name]: int(count) for name, count in events["name"].value_counts().items()}
print("counts", json.dumps(counts))
