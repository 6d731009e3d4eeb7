#!/bin/sh
# Installed as PREFIX/lib/wireup/bin/NAME, this runs PREFIX/bin/wireup as the launcher NAME.
script=$(readlink -f "$0")
exec "${script%/*}/../../../bin/wireup" "${script##*/}" "$@"
