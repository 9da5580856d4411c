# Starts Slurm on one node, inside fresh namespaces. Runs "$@" under srun, and then in an allocation.
set -eu
hostname localhost
ip link set lo up
# Without an address besides loopback, names do not resolve for Slurm.
ip link add spare type veth && ip address add 10.9.0.1/24 dev spare && ip link set spare up
mount -t tmpfs none /run
export SLURM_CONF=/run/slurm.conf
cat > $SLURM_CONF <<END
ClusterName=test
SlurmctldHost=localhost
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
NodeName=localhost CPUs=4
PartitionName=all Nodes=localhost Default=YES
END
slurmctld -D & controller=$!
slurmd -D & node=$!
trap 'kill $controller $node' EXIT
for _ in $(seq 100); do sinfo -h 2>/dev/null | grep -q idle && break; sleep 0.2; done
timeout 30 srun -n 3 "$@"
timeout 30 salloc -n 3 TIERCE run -- "$@"
