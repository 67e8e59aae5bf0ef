#!/usr/bin/env bash
# Run the layer-level tests on each vLLM release, in an environment that is deleted afterwards.
#   tests/plugin/every_release.sh [RELEASE ...]    default: all from 0.25 to the newest
# Needs uv. Each release downloads a few GB into uv's cache.
set -uo pipefail
cd "$(dirname "$0")/../.."
unset PYTHONDONTWRITEBYTECODE

uv=${UV:-uv}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PYTHONPYCACHEPREFIX=$scratch/bytecode # outlives each environment, so torch compiles once

newest_release() {
    echo "vllm>=0.25$1" | "$uv" pip compile - --no-deps --no-header --no-annotate 2>/dev/null |
        sed -n 's/^vllm==//p'
}

releases=("$@")
if [ $# -eq 0 ]; then
    release=$(newest_release "")
    while [ -n "$release" ]; do
        releases=("$release" "${releases[@]}")
        release=$(newest_release ",<$release")
    done
fi
if [ ${#releases[@]} -eq 0 ]; then
    echo "$uv finds no vLLM release. Is it installed, and can it reach the package index?" >&2
    exit 2
fi

status=0
for release in "${releases[@]}"; do
    echo "==> vLLM $release"
    env=$scratch/env
    if "$uv" venv --quiet --python '>=3.10,<3.15' "$env" &&
        "$uv" pip install --quiet --python "$env" "vllm==$release" -e . -e testing/cpu_host --group test &&
        "$env/bin/pytest" -q -p no:cacheprovider tests/plugin -m "not interpreter" &&
        TRITON_INTERPRET=1 "$env/bin/pytest" -q -p no:cacheprovider -m interpreter \
            tests/plugin/test_handover.py tests/plugin/test_lora.py; then
        echo "$release passed" >>"$scratch/results"
    else
        echo "$release FAILED" >>"$scratch/results"
        status=1
    fi
    rm -rf "$env"
done
cat "$scratch/results"
exit $status
