#!/usr/bin/env bash
# Makes sure that the browser tests have a Chromium: the one on PATH, Debian's if we are root, or else Playwright's own.
set -euo pipefail
if command -v chromium >/dev/null; then
    exit
elif [ "$(id -u)" = 0 ] && grep -qsx ID=debian /etc/os-release; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null
else
    "$1" install chromium
fi
