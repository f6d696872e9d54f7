#!/usr/bin/env bash
# Builds a manylinux wheel into dist/, or into the folder given, and prints its path.
set -euo pipefail
output=$(realpath -m "${1:-$(dirname "$0")/../dist}")
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python3 -m venv "$scratch/venv"
tools=$scratch/venv/bin
"$tools/pip" install --quiet wheel >&2
# The libraries are compiled into the program, since loading some 60 shared ones takes as long as a small analysis.
# With plain -static, the first exception would sort the whole table of frames, which takes 6 ms.
"$tools/pip" wheel --no-deps --wheel-dir "$scratch" . -Cbuild-dir=build-wheel -Ccmake.define.ONNX_MEM_FROM_SOURCE=ON \
  -Ccmake.define.ONNX_MEM_STATIC_FLAG=-static-pie >&2
"$tools/wheel" unpack --dest "$scratch/files" "$scratch"/*.whl >&2

# auditwheel would move the program and put a Python launcher in its place, which takes longer than an analysis.
# A static program needs no library of the system's, so it may have the oldest tag.
if objdump --private-headers "$scratch"/files/*/*.data/scripts/onnx-mem | grep NEEDED >&2; then
  echo "error: the wheel's program needs the libraries above" >&2
  exit 1
fi

name=$("$tools/wheel" tags --remove --platform-tag "manylinux_2_17_$(uname -m)" "$scratch"/*.whl)
mkdir -p "$output"
mv "$scratch/$name" "$output/"
echo "$output/$name"
