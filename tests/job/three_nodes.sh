# Runs "$@" as five ranks on three nodes joined by a bridge, from inside fresh namespaces.
set -eu
mount -t tmpfs none /run
ip link add switch up type bridge
for node in 1 2 3; do
    ip netns add "n$node"
    ip link add "port$node" up master switch type veth peer name eth0 netns "n$node"
    ip -n "n$node" address add "10.9.0.$node/24" dev eth0
    for link in lo eth0; do ip -n "n$node" link set "$link" up; done
done

ranks=""
for rank in 0 1 2 3 4; do
    RANK=$rank WORLD_SIZE=5 MASTER_ADDR=10.9.0.1 TIERCE_TIMEOUT=90 TIERCE_PEER_TIMEOUT=3 \
        ip netns exec "n$((rank / 2 + 1))" "$@" &
    ranks="$ranks $!"
done
for rank in $ranks; do wait "$rank"; done
