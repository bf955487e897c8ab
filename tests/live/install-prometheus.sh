#!/usr/bin/env bash
# Unpacks Debian's Prometheus and promtool into the folder given. It needs no root, and starts no service.
set -euo pipefail
rig=$(realpath -m "$1")
rm -rf "$rig/apt" "$rig/usr"
mkdir -p "$rig/apt/lists/partial"
apt=(apt-get -qq -o "Dir::State::Lists=$rig/apt/lists" -o Dir::Cache::pkgcache= -o APT::Sandbox::User=root)
cd "$rig/apt"
"${apt[@]}" update
unpack() { "${apt[@]}" download "$1" && dpkg -x "$1"_*.deb "$rig"; }
unpack prometheus
# Later releases of Debian package it apart.
[ -e "$rig/usr/bin/promtool" ] || unpack promtool
rm -r "$rig/apt"
