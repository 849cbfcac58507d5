#!/usr/bin/env bash
# Put the batch job $1 back into SLURM's queue; with a second argument, only if it is being preempted.
# launch.sh calls this, and so does a rank without it. It is bash, since scontrol may lie outside
# the container that holds Python. The exit code is 2 if there is nothing to do.
fields=$(scontrol show job "$1")
# A job that no longer runs was cancelled, or is being requeued already.
[[ $fields == *JobState=RUNNING* && $fields == *BatchFlag=[1-9]* ]] || exit 2
[[ -z ${2:-} || $fields == *PreemptTime=[0-9]* ]] || exit 2
echo "Requeuing job $1." >&2
scontrol requeue "$1" && exit
echo "error: SLURM refused. Submit the job again with --out." >&2
exit 1
