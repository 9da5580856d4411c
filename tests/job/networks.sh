# Runs "$@" as four ranks on two nodes, from inside fresh namespaces. The nodes share two networks:
# `mgmt` has the default route, and `fast` has addresses of every kind. The first node also has thirty
# addresses that lead nowhere from the second, and the name `many` has those before a good one.
set -eu
mount -t tmpfs none /run
for node in 1 2; do ip netns add n$node; done
for link in mgmt fast; do ip link add $link netns n1 type veth peer name $link netns n2; done
for node in 1 2; do
    ip -n n$node -batch - <<END
link set fast addrgenmode none
address add 10.9.0.$node/24 dev mgmt
address add 10.9.1.$node/24 dev fast
address add 169.254.0.$node/16 dev fast
address add fd00::$node/64 dev fast nodad
address add fe80::$node/64 dev fast nodad
link set lo up
link set mgmt up
link set fast up
route add default dev mgmt
END
done
ip -n n1 link add spare index 900 type veth
seq -f 'address add 10.9.5.%g/32 dev spare' 101 130 | ip -n n1 -batch -
ip -n n2 route add 10.9.5.0/24 via 10.9.0.99
ip -n n2 neighbour add 10.9.0.99 lladdr 02:00:00:00:00:99 dev mgmt
{ seq -f '10.9.5.%g many' 1 30; echo 10.9.1.1 many; } > /run/hosts
mount --bind /run/hosts /etc/hosts
export RESOLV_MULTI=on TIERCE_TIMEOUT=25

if [ -n "${BESIDE-}" ]; then
    RANK=0 WORLD_SIZE=2 TIERCE_PORT=$BESIDE ip netns exec n1 "$@" &
    until ip netns exec n1 ss -ltn | grep -q ":$BESIDE "; do sleep 0.01; done
fi
ranks=""
for rank in 3 2 1 0; do
    place="RANK=$rank WORLD_SIZE=4"
    [ -z "${SLURM_STEP_ID-}" ] || place=SLURM_PROCID=$rank
    ip netns exec n$((1 + rank / 2)) env $place "$@" &
    ranks="$ranks $!"
done
for rank in $ranks; do wait "$rank"; done
