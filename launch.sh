#!/usr/bin/env bash
# Run a task's scripts on this machine or as a SLURM job.
#
#   ./launch.sh TASK [flags]           train; TASK is a task folder, such as face, or a copy of one
#   ./launch.sh SCRIPT TASK [flags]    train, evaluate, predict, prepare, export, clean, finetune, train_finder or demo
#   ./launch.sh doctor [TASK flags]    in a few minutes: will this job work here, and how fast?
#   ./launch.sh compare RUN...         the options that differ, the best metrics and the curves
#   ./launch.sh new TASK DIR           write a starting point that stands alone
#   ./launch.sh experiment [NAME ...]  measure a table of docs/results.md; with no name, list them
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
    [[ ! -f $root/common/run.py && -n ${SLURM_JOB_ID:-} ]] || return 0
    # This is sbatch's copy. If it was submitted from within a step, it has that step's variables.
    unset SLURM_STEP_ID SLURM_STEP_NUM_TASKS
    script=$(job_field Command)
    for root in "$(dirname "$(readlink -f "${script%launch.sh*}launch.sh")")" "${SLURM_SUBMIT_DIR:-}"; do
        [[ ! -f $root/common/run.py ]] || return 0
    done
    fail "Cannot find the folder that launch.sh came from. Submit the job from there."
}

# Sets $python to an interpreter that satisfies the requirements file $1.
find_python() {
    local current=${PYTHON:-python3} venv=$root/.venv check=("$root/common/runtime/requirements.py" "$1")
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

# One for each GPU that the interpreter $1 sees, unless the arguments after it choose the CPU.
count_processes() {
    local count=0
    if [[ " $* " != *" --device"[\ =]"cpu "* && -n ${CUDA_VISIBLE_DEVICES-all} ]]; then
        # Without a driver, asking torch would only cost its start.
        count=$("$1" -c 'import os
if any(os.path.exists("/dev/" + name) for name in ("nvidiactl", "kfd", "dxg")):
    import torch; print(torch.cuda.device_count())' 2>/dev/null) ||
            count=$(nvidia-smi --list-gpus 2>/dev/null | wc -l) || true # a dry run, before the install
    fi
    echo $((count > 0 ? count : 1))
}

# What srun starts on each node. Only there can the GPUs be counted: salloc's shell may have none.
run_on_node() {
    PET_NPROC_PER_NODE=${NPROC:-$(count_processes "$@")} # torchrun reads PET_* as its flags
    export PET_NPROC_PER_NODE PET_NODE_RANK=$SLURM_NODEID
    exec "$@"
}

# Sets $command to what starts the script and flags in $@ on every node.
build_command() {
    local nodes=1 meet srun=() processes=() gpus=() tasks first address each=${SLURM_GPUS_PER_TASK:-}
    [[ ${NPROC:-1} =~ ^[1-9][0-9]*$ ]] || fail "NPROC must be a positive number, not $NPROC."
    [[ -z ${NPROC:-} ]] || processes=(--nproc-per-node "$NPROC")
    if [[ -n $in_job ]]; then
        nodes=${SLURM_JOB_NUM_NODES:-${SLURM_NNODES:-1}}
        # From SLURM 23.11 on, only this variable has it: gres/gpu=N, or gres/gpu:TYPE=N.
        [[ ! ${SLURM_TRES_PER_TASK:-} =~ gres[/:]gpu(:[^,=]+)?[=:]([0-9]+)(,|$) ]] || each=${BASH_REMATCH[2]}
        if [[ -n $each ]]; then # our one task would get one task's share
            [[ ${SLURM_TASKS_PER_NODE:-1} != *,* ]] ||
                fail "This job's nodes have unlike numbers of tasks ($SLURM_TASKS_PER_NODE)." \
                    "Add --ntasks-per-node, or ask for --gpus-per-node instead of --gpus-per-task."
            tasks=${SLURM_TASKS_PER_NODE:-1}
            tasks=${tasks%%[^0-9]*} # as in 8(x2)
            gpus=(--gpus-per-node $((${each##*:} * tasks)))
        fi
        # One task on each node, with all that the job has there. srun would read these as limits.
        unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_CPUS_PER_GPU SLURM_TRES_BIND \
            SLURM_GPUS_PER_TASK SLURM_GPU_BIND SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_TRES
        srun=(srun --nodes "$nodes" --ntasks "$nodes" --ntasks-per-node 1 --whole --cpu-bind none
            "${gpus[@]}" --kill-on-bad-exit=1 --export ALL bash "$root/launch.sh" --on-node)
    elif [[ -n ${SLURM_PTY_PORT:-} ]]; then # the other tasks of `srun --pty` have no shell
        ((${SLURM_JOB_NUM_NODES:-1} == 1)) ||
            echo "warning: A shell from srun --pty uses only its own node. For all, use salloc." >&2
    elif ((${SLURM_STEP_NUM_TASKS:-1} > 1)); then
        fail "srun started launch.sh several times. Use sbatch launch.sh, or srun python $1."
    fi
    if [[ -z $in_job && ${NPROC:-} == 1 ]]; then
        command=("$python" "$@") # torchrun would only add its own start
        return
    elif ((nodes == 1)); then
        meet=(--standalone --local-addr 127.0.0.1)
        if [[ -e /sys/class/net/lo ]]; then # so that nothing depends on the host's name
            export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
        fi
    else
        first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
        address=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
        meet=(--nnodes "$nodes" --master-addr "${MASTER_ADDR:-$address}"
            --master-port "${MASTER_PORT:-$((15000 + SLURM_JOB_ID % 15000))}")
    fi
    # -P, or a copy of a task that is called `code` would hide Python's own from torchrun.
    # Not SIGINT: torchrun would answer Ctrl-C with a traceback, so supervise does.
    command=("${srun[@]}" "$python" -P -m torch.distributed.run "${meet[@]}"
        --signals-to-handle "SIGTERM,SIGHUP,SIGQUIT" "${processes[@]}" -- "$@")
}

# Runs $command, and sets $status to how the run ended. common/cluster.py is the other side.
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
    trap ': >"$notes/stop"' USR1 USR2 TERM INT HUP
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
    trap '' USR1 USR2 TERM # SLURM repeats its signals, and they would end the commands below

    status=$(cat "$notes/status" 2>/dev/null || true)
    ((code != 0)) || status=${status:-finished}
    killed=$(cat "$notes"/rank* 2>/dev/null | paste -sd , | sed 's/,/, /g' || true)
    if [[ -s $notes/last_words ]]; then
        ((code == 0)) || cat "$notes/last_words" >&2 # or else nothing has buried them
        [[ $(head -c 6 "$notes/last_words") != error: || $status == hung ]] || status=failed
    elif [[ -n $status ]]; then
        return
    elif [[ -e $notes/stop ]] || is_preempted; then
        status=interrupted
        echo "Interrupted before it could save. The same command continues the run." >&2
    elif grep -qs Aborted "$notes"/crash*; then
        echo "error: A rank has aborted. Most often NCCL lost the network, or waited too long: see" \
            "its report above. The same command continues the run." >&2
        ! may_retry || status=hung
    elif [[ -n $killed ]]; then
        cat "$notes"/crash* >&2 2>/dev/null || true
        echo "error: Killed without a word: $killed. Most often memory ran out: ask for more," \
            "or lower --workers. The same command continues the run." >&2
    else
        echo "error: The ranks did not start, or did not end cleanly. See the report above." >&2
    fi
}

# Unless the run has now aborted three times with no new checkpoint.
may_retry() {
    local last stamp
    last=$(cat "$notes/checkpoint" 2>/dev/null) || return 1
    stamp=$(stat -c %y "$last" 2>/dev/null || echo none)
    mkdir -p "${last%/*}" && echo "$stamp" >>"${last%/*}/.aborts-1" || return 1
    (($(grep -cxF "$stamp" "${last%/*}/.aborts-1") < 3))
}

interrupt() {
    : >"$notes/stop"
    if [[ -z $can_save ]]; then
        terminate
        return
    fi
    echo " Saving the work so far. A second Ctrl-C waits 30 s at most." >&2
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
    local can_save=yes requeue=2
    [[ $1 != */evaluate.py && $1 != */doctor.py ]] || can_save=''
    [[ -n $in_job ]] || NPROC=${NPROC:-$(count_processes "$python" "$@")}
    build_command "$@"
    if [[ -n $dry_run ]]; then
        printf '%q ' "${command[@]}"
        echo
        return
    fi
    supervise
    case $status in
    finished | stopped) ;;
    interrupted | hung)
        if [[ -n $in_job ]]; then
            bash "$root/common/runtime/requeue.sh" "$job" && requeue=0 || requeue=$?
        fi
        [[ $requeue == 0 || ($requeue == 2 && $status == interrupted) ]] || return 1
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

asks_for_help() {
    [[ " $* " == *" --help "* || " $* " == *" -h "* ]]
}

# Sets $folder to that of the task $2, which followed the word $1.
find_task() {
    local tasks
    folder=$2
    [[ -f $folder/train.py ]] || folder=$root/$2
    [[ ! -f $folder/train.py ]] || return 0
    tasks=$(cd "$root" && dirname ./*/train.py | cut -c3- | paste -sd ' ')
    [[ -n $2 && $2 != -* ]] || fail "Name a task after $1. Choose from: $tasks"
    fail "$2 is not a task folder. Choose from: $tasks"
}

find_tool() {
    [[ -f $root/tools/$1.py ]] || fail "This folder has no tools/$1.py. Use a clone's launch.sh."
    find_python "$root/requirements.txt"
}

# Runs the script $1 of the task $2 with the remaining flags.
run_script() {
    local name=$1 task=${2:-} model="" requirements=requirements.txt
    shift $(($# < 2 ? $# : 2))
    find_task "$name" "$task"
    [[ -f $folder/$name.py ]] || fail "$task has no $name.py. See --help."
    [[ ! $* =~ --checkpoint[=\ ]([^\ ]*) ]] || model=${BASH_REMATCH[1]}
    if [[ ($name == export && $* == *.onnx*) || $model == *.onnx ]] ||
        grep -qs '\.onnx' "$folder/trained/$model.json"; then
        requirements="requirements-export.txt"
    fi
    find_python "$root/$requirements"
    if asks_for_help "$@" || [[ $name =~ ^(predict|export|demo)$ ]]; then
        run_alone "$folder/$name.py" "$@"
        return
    fi
    [[ -n $in_job ]] || NPROC=${NPROC:-$(count_processes "$python" "$@")}
    if [[ $name =~ ^(evaluate|prepare|clean)$ && -z $in_job && $NPROC == 1 ]]; then
        run_alone "$folder/$name.py" "$@"
    else
        run_on_all_ranks "$folder/$name.py" "$@"
    fi
}

run_doctor() {
    local script=()
    find_tool doctor
    if asks_for_help "$@"; then
        run_alone "$root/tools/doctor.py" --help
        return
    fi
    if [[ ${1:--} != -* ]]; then
        find_task doctor "$1"
        script=("$folder/train.py")
        shift
    fi
    run_on_all_ranks "$root/tools/doctor.py" "${script[@]}" "$@"
}

run_experiment() {
    local file=$root/experiments/${1:-}.py
    [[ -d $root/experiments ]] || fail "The experiments run in a clone of the repository."
    if [[ ${1:--} == -* ]]; then
        python=${PYTHON:-python3}
        run_alone "$root/experiments/catalogue.py"
        return
    fi
    grep -qs '^Data: ' "$file" || fail "There is no experiment $1. To list them, run: $0 experiment"
    find_python "$root/requirements-test.txt" # the baselines need its scikit-learn
    run_alone "$file" "${@:2}"
}

[[ ${1:-} != --on-node ]] || run_on_node "${@:2}"

in_job='' dry_run='' warned='' arguments=()
trap 'warned=yes' USR1 USR2 # it may come while the requirements are installed
for argument in "$@"; do
    if [[ $argument == --dry-run ]]; then dry_run=yes; else arguments+=("$argument"); fi
done
set -- "${arguments[@]}"
find_root
# Some clusters run salloc's shell as a step of its own, with this number.
if [[ -n ${SLURM_JOB_ID:-} && ${SLURM_STEP_ID:-4294967290} == 4294967290 ]]; then in_job=yes; fi

case ${1:---help} in
-h | --help)
    usage=$(sed -n '2,/^$/s/^# \{0,1\}//p' "${BASH_SOURCE[0]}")
    if [[ -n ${VISION_RECIPES_INSTALLED:-} ]]; then
        usage=$(grep -v 'experiment\|sbatch\|pytest\|^PYTHON' <<<"${usage//.\/launch.sh/vision-recipes}")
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
    find_tool "$1"
    run_alone "$root/tools/$1.py" "${@:2}"
    ;;
experiment) run_experiment "${@:2}" ;;
doctor) run_doctor "${@:2}" ;;
train | train_finder | finetune | evaluate | predict | prepare | clean | export | demo) run_script "$@" ;;
*) run_script train "$@" ;;
esac
