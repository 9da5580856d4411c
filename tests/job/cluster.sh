# Runs "$@" as four ranks on two nodes, from inside fresh user, network, mount and UTS namespaces.
# The nodes share a host name, a docker0 address and a tiny /dev/shm. On the first, rank 0's name
# resolves to 127.0.1.1, as Debian has it.
set -eu
hostname trainer
mount -t tmpfs -o size=4k none /dev/shm
mount -t tmpfs none /run
ip netns add a
ip netns add b
ip link add eth0 netns a type veth peer name eth0 netns b

ranks=""
start() { # the node, its address, what rank 0's name resolves to there, its first rank
    node=$1 first=$4
    ip -n "$node" link add docker0 index 900 type veth peer name container0
    ip -n "$node" address add 172.17.0.1/16 dev docker0
    ip -n "$node" address add "$2/24" dev eth0
    for link in lo docker0 eth0; do ip -n "$node" link set "$link" up; done
    echo "$3 trainer" > "/run/hosts.$node"
    shift 4
    for rank in "$first" $((first + 1)); do
        RANK=$rank WORLD_SIZE=4 MASTER_ADDR=trainer TIERCE_TIMEOUT=60 ip netns exec "$node" \
            sh -c 'mount --bind "$0" /etc/hosts && exec "$@"' "/run/hosts.$node" "$@" &
        ranks="$ranks $!"
    done
}
start a 10.9.0.1 127.0.1.1 0 "$@"
start b 10.9.0.2 10.9.0.1 2 "$@"
for rank in $ranks; do wait "$rank"; done
