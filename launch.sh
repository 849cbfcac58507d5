#!/usr/bin/env bash
# Train a task on this machine's GPUs, or run the tests.
#
#   ./launch.sh TASK [flags]     TASK is a task folder, such as face, or a copy of one
#   ./launch.sh test [--slow]    other arguments go to pytest
#
# NPROC sets the number of processes (by default one for each GPU, or one on a CPU).
# PYTHON names the interpreter. If it lacks the requirements, they go into .venv.
set -euo pipefail

root=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")

fail() {
    echo "error: $*" >&2
    exit 1
}

# Sets $python to an interpreter that satisfies the requirements file $1.
find_python() {
    local current=${PYTHON:-python3} venv=$root/.venv check=("$root/common/requirements.py" "$1")
    "$current" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        fail "$current is not Python 3.11 or later. Name one, as in PYTHON=python3.12 $0 ..."
    for python in "$current" "$venv/bin/python"; do
        "$python" -P "${check[@]}" 2>/dev/null && return
    done
    echo "Installing the requirements into $venv. This takes a few minutes, once." >&2
    [[ -x $venv/bin/pip ]] || "$current" -m venv "$venv" ||
        fail "Cannot make $venv. Install Python's venv module, or run: pip install -r $1"
    "$python" -m pip install --quiet -r "$1" || fail "pip could not install $1. See above."
}

count_processes() {
    local gpus=0
    if [[ " $* " != *" --device"[\ =]"cpu "* ]] && command -v nvidia-smi >/dev/null; then
        gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())')
    fi
    echo $((gpus > 0 ? gpus : 1))
}

train() {
    local script=$1 processes status=0
    shift
    processes=${NPROC:-$(count_processes "$@")}
    [[ $processes =~ ^[1-9][0-9]*$ ]] || fail "NPROC must be a positive number, not $processes."
    if [[ -e /sys/class/net/lo ]]; then # so that nothing depends on the host's name
        export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
    fi

    # torchrun buries a failure's cause under its own report, so the run leaves it here.
    VISION_RECIPES_LAST_WORDS=$(mktemp)
    export VISION_RECIPES_LAST_WORDS
    trap 'rm -f "$VISION_RECIPES_LAST_WORDS"' EXIT

    "$python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
        --nproc-per-node "$processes" -- "$script" "$@" &
    torchrun=$!
    # Bash runs a trap only between commands, or in `wait`.
    trap 'kill -TERM "$torchrun" 2>/dev/null' TERM INT USR1 HUP
    while kill -0 "$torchrun" 2>/dev/null; do wait "$torchrun" || true; done
    wait "$torchrun" || status=$?
    cat "$VISION_RECIPES_LAST_WORDS" >&2
    return "$status"
}

case ${1:---help} in
-h | --help)
    sed -n '2,/^set /s/^# \{0,1\}//p' "${BASH_SOURCE[0]}"
    ;;
test)
    find_python "$root/requirements-test.txt"
    cd "$root"
    exec "$python" -m pytest "${@:2}"
    ;;
*)
    folder=$1
    [[ -f $folder/train.py ]] || folder=$root/$1
    if [[ ! -f $folder/train.py ]]; then
        tasks=$(cd "$root" && dirname ./*/train.py | cut -c3- | paste -sd ' ')
        fail "$1 is not a task folder. Choose from: $tasks"
    fi
    find_python "$root/requirements.txt"
    if [[ " ${*:2} " == *" --help "* || " ${*:2} " == *" -h "* ]]; then
        exec "$python" "$folder/train.py" "${@:2}"
    fi
    train "$folder/train.py" "${@:2}"
    ;;
esac
