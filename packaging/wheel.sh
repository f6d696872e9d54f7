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
"$tools/pip" wheel --no-deps --wheel-dir "$scratch" . -Cbuild-dir=build-wheel -Ccmake.define.ONNX_MEM_FROM_SOURCE=ON >&2
"$tools/wheel" unpack --dest "$scratch/files" "$scratch"/*.whl >&2

# auditwheel would move the program and put a Python launcher in its place, which takes longer than an analysis.
# So its two checks are made here: it needs only glibc, and the tag is the newest glibc that it asks for.
headers=$(objdump --private-headers "$scratch"/files/*/*.data/scripts/onnx-mem)
outside=$(awk '$1 == "NEEDED" { print $2 }' <<<"$headers" | grep -vE '^(ld-linux|lib(c|m|dl|rt|pthread)\.so)' || true)
if [ -n "$outside" ]; then
  echo "error: the wheel needs libraries that it does not hold: $outside" >&2
  exit 1
fi
glibc=$(grep -oP '\bGLIBC_2\.\K[0-9]+' <<<"$headers" | sort -n | tail -n 1)

name=$("$tools/wheel" tags --remove --platform-tag "manylinux_2_${glibc}_$(uname -m)" "$scratch"/*.whl)
mkdir -p "$output"
mv "$scratch/$name" "$output/"
echo "$output/$name"
