# Starts Slurm on two nodes, inside fresh namespaces. Runs "$@" as three ranks in each way that people do.
set -eu
mount -t tmpfs none /run
hostname n1
printf '127.0.0.1 localhost\n10.9.0.1 n1\n10.9.0.2 n2\n' > /run/hosts
mount --bind /run/hosts /etc/hosts
ip netns add n2
ip link add eth0 type veth peer name eth0 netns n2
ip address add 10.9.0.1/24 dev eth0
ip -n n2 address add 10.9.0.2/24 dev eth0
for link in lo eth0; do ip link set $link up; ip -n n2 link set $link up; done
export SLURM_CONF=/run/slurm.conf TIERCE_TIMEOUT=30
cat > $SLURM_CONF <<END
ClusterName=test
SlurmctldHost=n1
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool-%n
SlurmdPidFile=/run/slurmd-%n.pid
AuthInfo=cred_expire=5
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=n[1-2] CPUs=4
PartitionName=all Nodes=n[1-2] Default=YES
END
slurmctld -D & daemons=$!
slurmd -D -N n1 & daemons="$daemons $!"
nsenter --net=/run/netns/n2 unshare --uts sh -c 'hostname n2; exec slurmd -D -N n2' & daemons="$daemons $!"
trap 'kill $daemons' EXIT
for _ in $(seq 100); do [ "$(sinfo -h -t idle -o %D 2>/dev/null)" = 2 ] && break; sleep 0.2; done

timeout 60 srun -N 2 -n 3 "$@"
timeout 60 salloc -w n1 -N 1 -n 3 COMMAND run -- "$@"
timeout 60 srun -N 2 -n 2 COMMAND run -- "$@" || true

printf 'n2\nn1\nn1\n' > /run/order
SLURM_HOSTFILE=/run/order timeout 60 srun -n 3 --distribution=arbitrary \
    sh -c 'echo task $SLURM_PROCID is on $SLURMD_NODENAME; exec "$@"' sh "$@"

# The job requeues itself once, and then starts its ranks.
cat > /run/batch <<'END'
#!/bin/sh
[ -n "$SLURM_RESTART_COUNT" ] || { scontrol requeue "$SLURM_JOB_ID"; sleep 60; }
srun "$@"
touch /run/done
END
sbatch -N 2 -n 3 --requeue -o /run/output /run/batch "$@"
for _ in $(seq 600); do [ -e /run/done ] && break; sleep 0.2; done
cat /run/output
