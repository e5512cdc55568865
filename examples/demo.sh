#!/bin/sh
# Starts a daemon of its own, and trains on two ranks through it. Arguments go to the trainer.
set -eu
folder=$(mktemp -d)
export BPCM_SOCKET="$folder/bpcm.sock" GLOO_SOCKET_IFNAME=lo
STATE_DIRECTORY="$folder" bpcm daemon &
daemon=$!
trap 'kill $daemon; wait $daemon; rm -r "$folder"' EXIT
trap 'exit 130' INT TERM
until [ -S "$BPCM_SOCKET" ]; do
  kill -0 $daemon
  sleep 0.1
done
bpcm run -n 2 "$(dirname "$0")/language_model.py" "$@"
