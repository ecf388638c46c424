#!/bin/sh
# Any exit code but 0 stops here, so the last line can be a cluster submission.
set -e
sanity-callbacks check --report sanity-report.json train.py "$@"
echo "the job may be submitted"
