"""The shell scripts that run inside a guest.

A guest has three virtio ports: control, standard output and standard error. The serial console
is left to the kernel. The control port carries these lines, in this order:

    guest: ready      the devices are active
    host:  start      every guest is ready
    guest: exit N     the command ended; the guest stays up for its peer
    host:  stop       the guest writes END_OF_OUTPUT to both streams; may come before exit
"""

# The ports are independent, so only a mark in the stream itself proves that all of it arrived.
# No UTF-8 text has its first byte, so text is never held back as a possible start of it.
END_OF_OUTPUT = b"\xffsoftroce:end:5d1c7b0e94a3f268"

GUEST_TMP = "/run/tmp"
GUEST_OUT = "/run/out"

# Process 1, in the RAM disk. A failure ends it, which panics the kernel and so ends QEMU.
INIT = rf"""#!/busybox sh
set -e
/busybox mkdir -p /bin /proc /host
/busybox mount -t proc proc /proc
/busybox --install -s /bin
export PATH=/bin

# The host's modprobe has no modules for this kernel, and is slow to find that out.
echo >/proc/sys/kernel/modprobe
for module in $(cat /load-order); do
    case $module in
        dummy) insmod /dummy.ko numdummies=0 ;;
        *) insmod "/$module.ko" ;;
    esac
done

# Loose caching makes Python start several times faster.
share=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$share,ro,cache=loose" host /host
cd /host
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t devtmpfs devtmpfs dev
mount -t tmpfs -o mode=755 tmpfs run
mkdir -p dev/pts dev/shm run/softroce/bin .{GUEST_OUT}
mkdir -m 1777 .{GUEST_TMP} run/lock
mount -t devpts -o ptmxmode=666 devpts dev/pts
mount -t tmpfs tmpfs dev/shm
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr

# Not cached, so that the guests and the caller see each other's writes at once.
mount -t 9p -o "$share" out .{GUEST_OUT}

# An overlay, because a fresh tmpfs would hide a checkout that lies there.
for folder in tmp var/tmp; do
    [ -d $folder ] && [ ! -L $folder ] || continue
    layers=/host/run/softroce/layers/$folder
    mkdir -p $layers/work
    mkdir -m 1777 $layers/upper
    mount -t overlay -o lowerdir=/host/$folder,upperdir=$layers/upper,workdir=$layers/work \
        overlay $folder
done

cp /busybox run/softroce/bin/
cp /settings /supervise /command /hosts run/softroce/
if [ -f etc/hosts ] && [ ! -L etc/hosts ]; then
    mount -o bind run/softroce/hosts etc/hosts
fi
cd /
exec switch_root /host /run/softroce/bin/busybox sh /run/softroce/supervise
"""

# Still process 1, now among the host's files.
SUPERVISE = r"""
set -e
cd /run/softroce
. ./settings
/run/softroce/bin/busybox --install -s /run/softroce/bin
export PATH=/run/softroce/bin

(umask 077 && echo "$key" >"$key_file")
chmod 600 settings

hostname "$name"
ip link set lo up
nic=0
for address in $addresses; do
    # The interface is a macvlan over a hidden card that stays up. QEMU keeps the frames for a
    # card that is down, which would stall their sender and deliver them late.
    [ $nic != 0 ] || "$iproute2" netns add cards
    "$iproute2" link set eth$nic netns cards name card$nic mtu "$mtu" up
    "$iproute2" -netns cards link add eth$nic netns 1 link card$nic type macvlan mode passthru
    # ARP uses only this interface's own address, or one cable could stand in for another.
    echo 1 >/proc/sys/net/ipv4/conf/eth$nic/arp_ignore
    echo 2 >/proc/sys/net/ipv4/conf/eth$nic/arp_announce
    # Duplicate detection would keep the link-local address unusable for the first seconds.
    echo 0 >/proc/sys/net/ipv6/conf/eth$nic/accept_dad
    ip address add "$address/24" dev eth$nic
    ip link set eth$nic mtu "$mtu" up
    "$rdma" link add rxe$nic type rxe netdev eth$nic
    nic=$((nic + 1))
done
for port in /sys/class/infiniband/rxe*/ports/1; do
    until grep -q ACTIVE "$port/state"; do sleep 0.05; done
done
# An interface starts sending up to a second after its port is active.
while grep -q down /sys/class/net/eth*/operstate; do sleep 0.05; done
chmod 666 /dev/infiniband/*
ulimit -H -n 524288

until [ -e /dev/vport*p3 ]; do sleep 0.05; done
set -- /dev/vport*p[123]
exec 3<>"$1"
# A port opens only once, so the command gets pipes, with which /dev/stdout works.
mkfifo -m 666 stdout stderr
cat stdout >"$2" &
cat stderr >"$3" &
exec 4>stdout 5>stderr

echo ready >&3
read -r _ <&3
{
    read -r _ <&3
    printf %s "$end_of_output" >&4
    printf %s "$end_of_output" >&5
} &

# In the foreground, or it would ignore SIGINT. Through the host's shell, because busybox
# prefers its own programs to those on PATH.
status=0
(exec setsid env -i /bin/sh /run/softroce/command </dev/null >&4 2>&5 3>&- 4>&- 5>&-) || status=$?
echo "exit $status" >&3
while :; do sleep 3600 || :; done
"""
