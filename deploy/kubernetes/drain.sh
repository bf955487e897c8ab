#!/bin/sh
# For `--on-finding`: at a leak, takes this pod's engine out of service until the pod is deleted.
# It only creates the file that it is given. The pod's probes do the rest, so it needs no access to the API server.
set -eu
# A leak that --guard has contained reached no client, so the engine stays in service.
kind=$(python3 -c 'import json, sys; alert = json.load(sys.stdin); print("" if alert.get("contained") else alert["kind"])')
if [ "$kind" = foreign-read ]; then
    touch "$1"
fi
