#!/usr/bin/env bash
# Run a command beside a private two-node SLURM, then stop it:
#
#   tests/clusters/private_slurm.sh FOLDER COMMAND...
#
# It needs root, and Debian's slurm-wlm and munge. Everything lives in its own network and process
# namespaces, so nothing outside can reach it and nothing outlives it. FOLDER gets its settings and
# logs. Jobs go to the partition `low`, or to `grace`, which has a GraceTime; `high` preempts both.
set -euo pipefail

if [[ -z ${IN_PRIVATE_NAMESPACE:-} ]]; then
    IN_PRIVATE_NAMESPACE=yes exec unshare --net --pid --mount-proc --fork --kill-child "$0" "$@"
fi
mkdir -p "$1"
folder=$(readlink -f "$1")
shift
ip link set lo up
ip address add 127.0.0.2/8 dev lo # or getaddrinfo sees no configured address

export SLURM_CONF=$folder/slurm.conf GLOO_SOCKET_IFNAME=lo
cat >"$SLURM_CONF" <<EOF
ClusterName=private
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=$folder/munge.socket,cred_expire=5
StateSaveLocation=$folder/state
SlurmctldLogFile=$folder/slurmctld.log
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdSpoolDir=$folder/spool-%n
SlurmdLogFile=$folder/slurmd-%n.log
SlurmdPidFile=$folder/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,bf_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
GresTypes=gpu
NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 Port=7001 CPUs=2 Gres=gpu:2
NodeName=two NodeHostname=localhost NodeAddr=127.0.0.1 Port=7002 CPUs=2 Gres=gpu:2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=grace Nodes=ALL PriorityTier=1 GraceTime=120
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
EOF
printf 'CgroupPlugin=cgroup/v1\nCgroupAutomount=no\n' >"$folder/cgroup.conf"
# Two harmless devices stand in for each node's GPUs. SLURM then sets CUDA_VISIBLE_DEVICES.
printf 'Name=gpu File=/dev/%s\n' null zero >"$folder/gres.conf"
mkdir -p "$folder"/{state,spool-one,spool-two}
[[ -e $folder/munge.key ]] || mungekey --create --keyfile "$folder/munge.key"

munged --force --key-file "$folder/munge.key" --socket "$folder/munge.socket" \
    --pid-file "$folder/munge.pid" --seed-file "$folder/munge.seed" --log-file "$folder/munge.log"
slurmctld -c
slurmd -N one
slurmd -N two
for _ in {1..60}; do
    if [[ $(sinfo --noheader --partition low --states idle --format %D 2>/dev/null) == 2 ]]; then
        # This shell stays, as the namespace's first process: its end is the end of all others.
        "$@"
        exit
    fi
    sleep 0.5
done
echo "error: The nodes did not come up. See the logs in $folder." >&2
exit 1
