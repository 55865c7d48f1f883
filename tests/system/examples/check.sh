#!/bin/bash
# Checks the examples against the packages that they drive. Arguments go to pytest.
# PyPI's torch is a CUDA build of several GB; point PIP_INDEX_URL at a CPU build to spare that.
set -euo pipefail
cd "$(dirname "$0")/../../.."

venv=$(realpath -ms "${EXAMPLES_VENV:-.venv-examples}")
pip=("$venv/bin/python" -m pip --quiet --disable-pip-version-check)
wanted=$(cat tests/system/examples/requirements.txt tests/system/examples/check.sh | cksum)
if [[ $(cat "$venv/has" 2>/dev/null) != "$wanted" ]]; then
    "${RAY_VENV:+$RAY_VENV/bin/}python3" -m venv "$venv"
    "${pip[@]}" install --requirement tests/system/examples/requirements.txt
    "${pip[@]}" install --no-deps verl==0.9.1
    # These are only read. 0.6.2 is the last with DeepSeek-V2.
    rm -rf "$venv/wheels"
    for release in megatron-bridge==0.6.2 megatron-bridge==0.8.0 megatron-core==0.21.0; do
        "${pip[@]}" download --no-deps --only-binary :all: --python-version 3.12 \
            --dest "$venv/wheels" "$release"
    done
    echo "$wanted" >"$venv/has"
fi
RAY_VENV=$venv exec "$venv/bin/python" -m pytest tests/system/examples "$@"
