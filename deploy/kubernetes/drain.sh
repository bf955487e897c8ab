#!/bin/sh
# For `--on-finding`: at a leak, takes this pod's engine out of service until the pod is deleted.
# It only creates the file that it is given. The pod's probes do the rest, so it needs no access to the API server.
set -eu
kind=$(python3 -c 'import json, sys; print(json.load(sys.stdin)["kind"])')
if [ "$kind" = foreign-read ]; then
    touch "$1"
fi
