#!/usr/bin/env bash
# Run a task's scripts on this machine or as a SLURM job.
#
#   ./launch.sh TASK [flags]           train; TASK is a task folder, such as face, or a copy of one
#   ./launch.sh SCRIPT TASK [flags]    train, evaluate, predict, prepare, export, finetune or demo
#   ./launch.sh compare RUN...         the options that differ, the best metrics and the curves
#   ./launch.sh new TASK DIR           write a starting point that stands alone
#   ./launch.sh test [--slow]          other arguments go to pytest
#   sbatch launch.sh TASK [flags]      on one node or many; see docs/clusters.md
#
# --dry-run prints the command instead of running it.
# NPROC sets the processes on each node (by default one for each GPU, or one on a CPU).
# PYTHON names the interpreter. If it lacks the requirements, they go into .venv.

#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

fail() {
    echo "error: $*" >&2
    exit 1
}

# One job of an array has the array's own id, and requeuing that would restart them all.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-${SLURM_JOB_ID:-}}

job_field() {
    scontrol show job "$job" | sed -n "s/.*\b$1=//p"
}

find_root() {
    local script
    root=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
    [[ ! -f $root/common/launcher.py && -n ${SLURM_JOB_ID:-} ]] || return 0
    # This is sbatch's copy. If it was submitted from within a step, it has that step's variables.
    unset SLURM_STEP_ID SLURM_STEP_NUM_TASKS
    script=$(job_field Command)
    for root in "$(dirname "$(readlink -f "${script%launch.sh*}launch.sh")")" "${SLURM_SUBMIT_DIR:-}"; do
        [[ ! -f $root/common/launcher.py ]] || return 0
    done
    fail "Cannot find the folder that launch.sh came from. Submit the job from there."
}

# Sets $python to an interpreter that satisfies the requirements file $1.
find_python() {
    local current=${PYTHON:-python3} venv=$root/.venv check=("$root/common/requirements.py" "$1")
    "$current" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        fail "$current is not Python 3.11 or later. Name one, as in PYTHON=python3.12 $0 ..."
    python=$current
    # An installed copy has its requirements from pip, and must not write beside itself.
    [[ -z ${VISION_RECIPES_INSTALLED:-} ]] || return 0
    "$python" -P "${check[@]}" 2>/dev/null && return
    python=$venv/bin/python
    [[ -z $dry_run ]] || return 0
    (
        # Of jobs that start together, one installs and the others wait.
        { exec 9>>"$venv.lock" && flock 9; } 2>/dev/null || true
        "$python" -P "${check[@]}" 2>/dev/null && exit
        echo "Installing the requirements into $venv. This takes a few minutes, once." >&2
        [[ -x $venv/bin/pip ]] || "$current" -m venv "$venv" ||
            fail "Cannot make $venv. Install Python's venv module, or run: pip install -r $1"
        "$python" -m pip install --quiet -r "$1" || fail "pip could not install $1. See above."
    )
}

count_processes() {
    local gpus=0
    if [[ " $* " != *" --device"[\ =]"cpu "* ]] && command -v nvidia-smi >/dev/null; then
        gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())') ||
            gpus=$(nvidia-smi --list-gpus | wc -l) # a dry run, before anything is installed
    fi
    echo $((gpus > 0 ? gpus : 1))
}

# Sets $command to what starts the script and flags in $@ on every node.
build_command() {
    local nodes=1 processes=$NPROC meet srun=() first address
    [[ $processes =~ ^[1-9][0-9]*$ ]] || fail "NPROC must be a positive number, not $processes."
    ((${SLURM_STEP_NUM_TASKS:-1} == 1)) ||
        fail "srun started launch.sh several times. Use sbatch launch.sh, or srun python $1."
    if [[ -n $in_job ]]; then
        nodes=${SLURM_JOB_NUM_NODES:-${SLURM_NNODES:-1}}
        # One task on each node, with all that the job has there.
        unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_CPUS_PER_GPU
        srun=(srun --nodes "$nodes" --ntasks "$nodes" --ntasks-per-node 1 --whole --cpu-bind none
            --kill-on-bad-exit=1 --export ALL)
    fi
    if ((nodes == 1)); then
        meet=(--standalone --local-addr 127.0.0.1)
        if [[ -e /sys/class/net/lo ]]; then # so that nothing depends on the host's name
            export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
        fi
    else
        first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
        address=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
        meet=(--nnodes "$nodes" --master-addr "${MASTER_ADDR:-$address}"
            --master-port "${MASTER_PORT:-$((15000 + SLURM_JOB_ID % 15000))}")
        # shellcheck disable=SC2016 # each node expands it. torchrun reads it as --node-rank.
        srun+=(bash -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' node)
    fi
    # Not SIGINT: torchrun would answer Ctrl-C with a traceback, so supervise does.
    command=("${srun[@]}" "$python" -m torch.distributed.run "${meet[@]}"
        --signals-to-handle "SIGTERM,SIGHUP,SIGQUIT"
        --nproc-per-node "$processes" -- "$@")
}

# Runs $command, and sets $status to how the run ended. common/launcher.py is the other side.
supervise() {
    local child code=0 killed
    if [[ -n $in_job && -w $PWD ]]; then # where every node can reach it
        notes=$PWD/.launch-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}-$$
        mkdir "$notes" 2>/dev/null || notes=$(mktemp -d)
    else
        notes=$(mktemp -d)
    fi
    export VISION_RECIPES_LAUNCHER=$notes
    trap 'rm -rf "$notes"' EXIT
    trap ': >"$notes/stop"' USR1 TERM INT HUP
    [[ -z $warned ]] || : >"$notes/stop"

    "${command[@]}" &
    child=$!
    if [[ -z $in_job ]]; then # srun would answer a signal by killing the ranks
        trap terminate TERM HUP
        trap interrupt INT
    fi
    # Bash runs a trap only between commands, or in `wait`.
    while kill -0 "$child" 2>/dev/null; do wait "$child" || true; done
    wait "$child" || code=$?
    trap '' USR1 TERM # SLURM repeats its signals, and they would end the commands below

    status=$(cat "$notes/status" 2>/dev/null || true)
    ((code != 0)) || status=${status:-finished}
    killed=$(cat "$notes"/rank* 2>/dev/null | paste -sd , | sed 's/,/, /g' || true)
    if [[ -s $notes/last_words ]]; then
        ((code == 0)) || cat "$notes/last_words" >&2 # or else nothing has buried them
        [[ $(head -c 6 "$notes/last_words") != error: ]] || status=failed
    elif [[ -n $status ]]; then
        return
    elif [[ -e $notes/stop ]] || is_preempted; then
        status=interrupted
        echo "Interrupted before it could save. The same command continues the run." >&2
    elif [[ -n $killed ]]; then
        echo "error: Killed without a word: $killed. Most often memory ran out: ask for more," \
            "or raise --accumulate. The same command continues the run." >&2
    else
        echo "error: The ranks did not start, or did not end cleanly. See the report above." >&2
    fi
}

interrupt() {
    : >"$notes/stop"
    echo " Saving after the next step. A second Ctrl-C waits 30 s at most." >&2
    trap terminate INT
}

terminate() {
    : >"$notes/stop"
    kill -TERM "$child" 2>/dev/null || true
}

is_preempted() {
    [[ -n $in_job && $(job_field PreemptTime) == [0-9]* ]]
}

run_on_all_ranks() {
    build_command "$@"
    if [[ -n $dry_run ]]; then
        printf '%q ' "${command[@]}"
        echo
        return
    fi
    supervise
    case $status in
    finished | stopped) ;;
    interrupted)
        # A job that no longer runs was cancelled, or is being requeued already.
        if [[ -n $in_job && $(job_field JobState) == RUNNING* && $(job_field BatchFlag) == 1* ]]; then
            echo "Requeuing job $job." >&2
            scontrol requeue "$job" || fail "SLURM refused. Submit the job again with --out."
        fi
        return 75
        ;;
    *) return 1 ;;
    esac
}

run_alone() {
    if [[ -n $dry_run ]]; then
        printf '%q ' "$python" "$@"
        echo
    else
        exec "$python" "$@"
    fi
}

# Runs the script $1 of the task $2 with the remaining flags.
run_script() {
    local name=$1 task=${2:-} folder=${2:-} requirements=requirements.txt tasks
    shift $(($# < 2 ? $# : 2))
    [[ -f $folder/train.py ]] || folder=$root/$task
    if [[ ! -f $folder/train.py ]]; then
        tasks=$(cd "$root" && dirname ./*/train.py | cut -c3- | paste -sd ' ')
        [[ -n $task && $task != -* ]] || fail "Name a task after $name. Choose from: $tasks"
        fail "$task is not a task folder. Choose from: $tasks"
    fi
    [[ -f $folder/$name.py ]] || fail "$task has no $name.py. See --help."
    [[ $name != export || $* != *.onnx* ]] || requirements="requirements-export.txt"
    find_python "$root/$requirements"
    if [[ " $* " == *" --help "* || " $* " == *" -h "* || $name =~ ^(predict|export|demo)$ ]]; then
        run_alone "$folder/$name.py" "$@"
        return
    fi
    NPROC=${NPROC:-$(count_processes "$@")}
    if [[ $name =~ ^(evaluate|prepare)$ && $NPROC == 1 && -z $in_job ]]; then
        run_alone "$folder/$name.py" "$@"
    else
        run_on_all_ranks "$folder/$name.py" "$@"
    fi
}

in_job='' dry_run='' warned='' arguments=()
trap 'warned=yes' USR1 # it may come while the requirements are installed
for argument in "$@"; do
    if [[ $argument == --dry-run ]]; then dry_run=yes; else arguments+=("$argument"); fi
done
set -- "${arguments[@]}"
find_root
if [[ -n ${SLURM_JOB_ID:-} && -z ${SLURM_STEP_ID:-} ]]; then in_job=yes; fi

case ${1:---help} in
-h | --help)
    usage=$(sed -n '2,/^$/s/^# \{0,1\}//p' "${BASH_SOURCE[0]}")
    if [[ -n ${VISION_RECIPES_INSTALLED:-} ]]; then
        usage=$(grep -v 'sbatch\|pytest\|^PYTHON' <<<"${usage//.\/launch.sh/vision-recipes}")
    fi
    echo "$usage"
    ;;
test)
    [[ -z ${VISION_RECIPES_INSTALLED:-} ]] ||
        fail "The tests run in a clone, or in a folder from: vision-recipes new TASK DIR"
    find_python "$root/requirements-test.txt"
    cd "$root"
    run_alone -m pytest -n auto --maxprocesses 4 --dist worksteal "${@:2}"
    ;;
compare | new)
    [[ -f $root/tools/$1.py ]] || fail "This folder has no tools/$1.py. Use a clone's launch.sh."
    find_python "$root/requirements.txt"
    run_alone "$root/tools/$1.py" "${@:2}"
    ;;
train | finetune | evaluate | predict | prepare | export | demo) run_script "$@" ;;
*) run_script train "$@" ;;
esac
