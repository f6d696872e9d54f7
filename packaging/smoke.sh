#!/usr/bin/env bash
# Tries the committed project as a user would, outside the checkout. Each check compiles all of it once.
#   wheel  builds the wheel, installs it with no index, and runs it with no compiler in PATH, and on a script
#   hook   lets pre-commit install it from a local git URL, then commits a model and a larger one
# usage: packaging/smoke.sh [wheel] [hook]
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
revision=$(git -C "$repository" rev-parse HEAD)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone --quiet "$repository" "$scratch/source"
samples=$scratch/source/samples

fail() {
  echo "FAILED: $1" >&2
  exit 1
}

# main_job ENVIRONMENT: the program and the package, with nothing of this shell's environment.
main_job() {
  cp "$samples/efficientnet_b5.onnx" "$scratch/b5.onnx"
  (
    cd "$scratch"
    env -i PATH="$1/bin" onnx-mem b5.onnx --input 1x3x1024x1024
    env -i PATH=/nowhere "$1/bin/python" -c '
import onnx_mem
(result,) = onnx_mem.analyze("b5.onnx", input=(1, 3, 1024, 1024), mode="train", device="t4")
assert result.peak_bytes > result.at_peak["weights"] > 0
print(result)'
  )
  if ldd "$1/bin/onnx-mem" | grep '=>' | grep -vF "$1/" | grep -vE '\blib(c|m|dl|rt|pthread)\.so'; then
    fail "the libraries above are not the bundled ones"
  fi
}

check_wheel() {
  local wheel
  wheel=$("$scratch/source/packaging/wheel.sh" "$scratch/dist")
  python3 -m venv "$scratch/offline"
  env -i PATH="$scratch/offline/bin" pip install --quiet --no-index "$wheel"
  main_job "$scratch/offline"
  compgen -G "$scratch/offline/lib/*/site-packages/*.dist-info/licenses/packaging/licenses/onnx.txt" >/dev/null ||
    fail "the wheel lacks the licences"
  # PyTorch is large, so it is taken from the environment of ./dev test. That has no copy of onnx_mem.
  local pytorch=$repository/.cache/pytorch/bin/python
  "$pytorch" -m venv --system-site-packages "$scratch/torch"
  "$scratch/torch/bin/pip" install --quiet --no-index "$wheel"
  cp "$samples/train.py" "$scratch/train.py"
  (cd "$scratch" && env -i PATH=/usr/bin:/bin "$scratch/torch/bin/onnx-mem" run --device t4 train.py) | grep 'torch.no_grad()' ||
    fail "the wheel's run did not find the sample's slip"
  echo "ok: $(basename "$wheel"), $(du -h "$wheel" | cut -f 1)"
}

commit() { git add --all && git commit --quiet --message "$1" 2>&1; }

# blocked HOOK MESSAGE: the commit must fail, and through this hook's verdict.
blocked() {
  local log
  log=$(commit "$2") && fail "$1 let through: $2"
  echo "$log"
  grep -A 1 -x -- "- hook id: $1" <<<"$log" | grep -qx -- '- exit code: 1' || fail "$1 did not block: $2"
  git reset --quiet --hard
}

check_hook() {
  export PRE_COMMIT_HOME=$scratch/pre-commit-home
  python3 -m venv "$scratch/tools"
  "$scratch/tools/bin/pip" install --quiet pre-commit
  git init --quiet --initial-branch main "$scratch/project"
  cd "$scratch/project"
  git config user.name "Smoke Test"
  git config user.email smoke@example.invalid
  cat >.pre-commit-config.yaml <<YAML
repos:
  - repo: file://$scratch/source
    rev: $revision
    hooks:
      - id: onnx-mem
      - id: onnx-mem-config
YAML
  cat >onnx-mem.toml <<TOML
[[model]]
path = "models/*.onnx"
input = "8x3x224x224"
mode = "train"
limit = "2GiB"
TOML
  mkdir models
  cp "$samples/efficientnet_b0.onnx" models/net.onnx
  "$scratch/tools/bin/pre-commit" install --install-hooks
  commit "Add a model within its budget" || fail "a model within its budget was blocked"

  cp "$samples/efficientnet_b5.onnx" models/net.onnx
  blocked onnx-mem "Grow the model"
  sed -i s/2GiB/100MiB/ onnx-mem.toml
  blocked onnx-mem-config "Shrink the budget"

  # pre-commit's environment is a plain pip install from the git URL.
  main_job "$(echo "$PRE_COMMIT_HOME"/repo*/py_env-*)"
  echo "ok: pre-commit"
}

[ $# -gt 0 ] || set -- wheel hook
for check in "$@"; do
  case $check in
    wheel | hook) "check_$check" ;;
    *) fail "usage: packaging/smoke.sh [wheel] [hook]" ;;
  esac
done
