# Becomes an sshd, after making its keys and an `ssh` that trusts it. The test fills in the folder and port.
set -eu
cd {folder}
for key in host user stranger; do ssh-keygen -q -t ed25519 -N '' -f $key; done
cat > sshd_config <<END
Port {port}
ListenAddress 127.0.0.1
ListenAddress 127.0.0.2
HostKey {folder}/host
AuthorizedKeysFile {folder}/user.pub
StrictModes no
PidFile none
UsePAM yes
END
cat > ssh_config <<END
Host stranger
    IdentityFile {folder}/stranger
Host * !stranger
    IdentityFile {folder}/user
Host wrong-port
    Port 1
Host gone-behind
    HostName 127.0.0.3
Host Alias wrong-port stranger behind*
    HostName 127.0.0.2
Host *behind*
    ProxyJump 127.0.0.1
Host *
    Port {port}
    IdentitiesOnly yes
    KexAlgorithms curve25519-sha256
    StrictHostKeyChecking no
    UserKnownHostsFile /dev/null
END
printf '#!/bin/sh\nexec /usr/bin/ssh -F {folder}/ssh_config "$@"\n' > ssh
chmod +x ssh
mkdir -p /run/sshd
exec /usr/sbin/sshd -D -e -f {folder}/sshd_config
