#!/bin/sh
# launch.sh FOLDER tee|direct COMMAND...
# Runs a stdio server and leaves its pid in FOLDER; with `tee`, also a copy of each direction.
folder=$1 mode=$2
shift 2
if [ "$mode" = tee ]; then
    tee "$folder/to_server.jsonl" | sh "$0" "$folder" direct "$@" | tee "$folder/to_client.jsonl"
else
    echo $$ >"$folder/server.pid"
    exec "$@"
fi
