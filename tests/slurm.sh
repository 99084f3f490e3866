#!/bin/sh
# Runs a Slurm cluster of one node, on the loopback interface, until its input is closed.
#
#     sudo apt-get install --no-install-recommends slurmctld slurmd slurm-client munge
#     sudo tests/slurm.sh FOLDER      # prints "ready"; clients need SLURM_CONF=FOLDER/slurm.conf
set -eu
mkdir -p "$1/state" "$1/spool"
cd "$1"
export SLURM_CONF="$PWD/slurm.conf"
node=$(hostname -s)
port=$((20000 + $$ % 10000))

cat > slurm.conf <<CONF
ClusterName=test
SlurmctldHost=$node(127.0.0.1)
SlurmctldPort=$port
SlurmdPort=$((port + 1))
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
# A requeued job waits until its credential has expired.
AuthInfo=socket=$PWD/munge.socket,cred_expire=5
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=$node NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES State=UP
CONF
echo CgroupPlugin=cgroup/v1 > cgroup.conf

trap 'scancel --me || true; sleep 1; kill ${daemons:-}; wait' EXIT
mungekey --create --force --keyfile munge.key
munged --foreground --force --key-file munge.key --socket "$PWD/munge.socket" \
    --pid-file munge.pid --seed-file munge.seed 2> munge.log &
daemons=$!
sleep 1
slurmctld -D > /dev/null 2>&1 &
daemons="$daemons $!"
slurmd -D > /dev/null 2>&1 &
daemons="$daemons $!"
for _ in $(seq 30); do
    if [ "$(sinfo -h -o %t 2> /dev/null)" = idle ]; then
        echo ready
        cat > /dev/null
        exit
    fi
    sleep 1
done
tail slurmctld.log slurmd.log
exit 1
